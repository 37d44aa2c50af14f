"""The commands that plot or serve."""
