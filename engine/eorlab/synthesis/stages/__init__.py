"""The stages from noise to a realisation, one per module."""
