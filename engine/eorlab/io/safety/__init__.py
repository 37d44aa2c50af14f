"""Checks and locks that precede reading or writing a file."""
