"""A small array and an empty sky for the tests of the telescope."""

import numpy as np

from eorlab import Lightcone
from eorlab.telescope.settings import ObserveSettings

SMALL_ARRAY = np.random.default_rng(0).uniform(-150, 150, (24, 3)).round(2) * [1, 1, 0]


SMALL_ARRAY_SETTINGS = ObserveSettings(layout=SMALL_ARRAY)


def make_zero_lightcone(shape=(32, 32, 16), cell_mpc=9.0):
    return Lightcone.from_box(np.zeros(shape), cell_mpc, 8.0, depth_mpc=2.0)
