"""Comparison of an ensemble of realisations with its target."""
