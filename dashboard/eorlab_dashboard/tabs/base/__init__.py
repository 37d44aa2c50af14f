"""The base class, shared state and layout of the tabs."""
