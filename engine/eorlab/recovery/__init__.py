"""Recover the signal map, the ionised probability and power spectra with errors from an observed lightcone."""
