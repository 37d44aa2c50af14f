"""A fast semi-numerical model of reionisation."""
