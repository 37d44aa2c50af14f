"""Synthesis of new lightcones with the statistics of one target."""
