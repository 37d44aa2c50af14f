"""Likelihoods, posterior samplers and chain summaries."""
