"""Functions that convert engine results to HoloViews objects."""
