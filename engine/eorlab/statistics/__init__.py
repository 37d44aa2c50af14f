"""Summary statistics of a lightcone."""
