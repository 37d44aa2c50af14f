"""The summary statistics that are measured on a lightcone for inference."""
