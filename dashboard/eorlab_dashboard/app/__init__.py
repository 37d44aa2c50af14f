"""The top-level app: header, view links, lessons, status bar and workspace browser."""
