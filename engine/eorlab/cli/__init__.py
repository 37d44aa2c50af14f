"""Thin commands over the engine. Each defers its imports until it is called, so that `--help` is fast."""
