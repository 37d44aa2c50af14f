"""Training datasets: statistics measured on many lightcones with known parameters."""
