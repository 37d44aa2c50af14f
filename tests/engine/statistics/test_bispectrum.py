"""The bispectrum."""

from itertools import product

import numpy as np
import pytest

from eorlab import Lightcone
from eorlab.statistics.bispectrum import bispectrum
from lightcones import load_demo_cutout


def test_bispectrum_matches_direct_sum_over_triangles():
    lightcone, edges = load_demo_cutout((10, 8, 12)), [0.3, 0.6, 0.95]
    lightcone = Lightcone.from_box(lightcone.brightness_temp, 2.0, 8.0)
    modes = np.fft.fftn(lightcone.brightness_temp.astype(float), norm="forward")
    shell = {
        n: np.searchsorted(edges, np.linalg.norm(2 * np.pi * np.array(n) / lightcone.sides_mpc))
        for n in product(range(-3, 4), repeat=3)
    }
    result = bispectrum(lightcone, edges)
    for triangle, shell_index, third_shell_index in (("equilateral", 1, 1), ("equilateral", 2, 2), ("squeezed", 2, 1)):
        members = [n for n in shell if shell[n] == shell_index]
        closed = [(p, q, tuple(-np.add(p, q))) for p, q in product(members, members)]
        products = [modes[p] * modes[q] * modes[r] for p, q, r in closed if shell.get(r) == third_shell_index]
        actual = result.sel(triangle=triangle).isel(k=shell_index - 1)
        assert actual.triangles == len(products)
        assert float(actual.bispectrum) == pytest.approx(
            np.prod(lightcone.sides_mpc) ** 2 * np.mean(products).real, rel=1e-3
        )


def test_white_noise_bispectrum_equals_third_moment_times_cell_volume_squared():
    cube = np.random.default_rng(0).exponential(size=(96,) * 3)
    result = bispectrum(Lightcone.from_box(cube, 2.0, 8.0), [0.4, 0.6, 0.78])
    np.testing.assert_allclose(result.bispectrum, 2 * 8**2, rtol=0.15)
