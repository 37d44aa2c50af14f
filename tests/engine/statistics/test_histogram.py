"""Histograms and ionised cells."""

import numpy as np
from scipy import stats

from eorlab import Lightcone
from eorlab.statistics.histogram import histogram, history
from lightcones import create_white_noise


def test_histogram_of_white_noise_is_normal():
    result = histogram(create_white_noise((64,) * 3), np.linspace(-2, 2, 21))
    np.testing.assert_allclose(result.density, stats.norm.pdf(result.temperature), rtol=0.05)


def test_cells_in_absorption_are_not_ionised():
    cube = np.zeros((4, 4, 3))
    cube[0, :, 1], cube[:3, :, 2] = -50, 20
    result = history(Lightcone.from_box(cube, 2.0, 8.0))
    assert list(result.ionised_cell_fraction) == [1, 0.75, 0.25]
    assert list(result.mean_temperature) == [0, -12.5, 15]
