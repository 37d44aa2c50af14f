"""Bubble sizes."""

import numpy as np

from eorlab import Lightcone
from eorlab.statistics.bubbles import bubble_sizes


def test_ray_lengths_in_cubic_bubble_are_uniform():
    cube = np.full((20, 20, 20), 20.0)
    cube[3:11, 5:13, 9:17] = 0
    result = bubble_sizes(Lightcone.from_box(cube, 2.0, 8.0), [2, 4, 8, 16, 32])
    np.testing.assert_allclose(result.beyond, [7 / 8, 3 / 4, 1 / 2, 0], atol=1e-5)
    np.testing.assert_allclose(result.distribution * np.log(2), [1 / 8, 1 / 4, 1 / 2, 0], atol=1e-5)


def test_ray_lengths_in_sphere_match_analytic_distribution():
    cube = 20.0 * (np.linalg.norm(np.indices((64,) * 3) - 31.5, axis=0) > 25)
    result = bubble_sizes(Lightcone.from_box(cube, 1.0, 8.0), np.linspace(1, 46, 10))
    diameters = result.size_low / 50
    np.testing.assert_allclose(result.beyond, 1 - 1.5 * diameters + 0.5 * diameters**3, atol=0.005)
