"""Infer the neutral fraction history of any lightcone, from mocks simulated with its grid and observation."""
