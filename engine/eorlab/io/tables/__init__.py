"""Read user-supplied text tables, and write CSV."""
