"""A simulator of the kind that a user writes."""

import numpy as np

import eorlab


def simulate_binary_field(seed, filled):
    """Return a cube whose cells are 20 mK with probability `filled`. Its power is the same for 1 − `filled`."""
    cube = 20.0 * (np.random.default_rng(seed).random((16, 16, 16)) < filled)
    return eorlab.Lightcone.from_box(cube, 6.0, 8.0)
