"""A station's sensitivity."""

import numpy as np

from eorlab.telescope.sensitivity import compute_station_area_m2


def test_station_area_falls_as_frequency_squared_above_110_mhz():
    np.testing.assert_allclose(compute_station_area_m2([100, 110, 220]) / (np.pi * 400), [1, 1, 0.25])
