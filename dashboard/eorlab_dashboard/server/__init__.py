"""The web server, and the mapping of browsers to workspaces."""
