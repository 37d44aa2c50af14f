"""The autoregressive model of a cell given the cells sampled before it."""
