"""The test for copies of the target."""

import copy
from itertools import product

import numpy as np
import pytest

from eorlab.validation.ensemble import Validation, validate
from eorlab.validation.surrogates import gaussian_twin
from lightcones import load_demo_cutout

pytestmark = pytest.mark.slow


def iter_symmetries(cube):
    for transposed, (x, y, z) in product((cube, cube.swapaxes(0, 1)), product((1, -1), repeat=3)):
        if transposed.shape == cube.shape:
            yield transposed[::x, ::y, ::z]


@pytest.mark.parametrize("shape", [(24, 24, 20), (21, 26, 19)])
def test_every_rotation_and_reflection_of_target_has_full_correlation(shape):
    target = load_demo_cutout(shape)
    baseline = Validation(target)
    for cube in iter_symmetries(np.roll(target.brightness_temp, (3, 7, 2), (0, 1, 2))):
        validation = copy.copy(baseline)
        validation.add(target.replace(brightness_temp=cube))
        row = validation.results()["scorecard"].sel(score="likeness_to_target")
        assert (float(row.error), row.verdict) == (pytest.approx(100, rel=1e-4), "over")


def test_max_correlation_matches_direct_computation_and_twins_meet_goal(target):
    k = 2 * np.pi * np.fft.fftfreq(32, target.cell_size_mpc)
    high_pass_mask = np.hypot(k[:, None], k)[..., None] > 0.3 * target.cosmology.h
    twins = [gaussian_twin(target, seed) for seed in range(6)]
    target_modes = np.fft.fftn(target.brightness_temp) * high_pass_mask
    expected = max(
        abs(np.fft.ifftn(target_modes * twin_modes.conj(), norm="forward")).max()
        / np.linalg.norm(target_modes)
        / np.linalg.norm(twin_modes)
        for twin in twins
        for twin_modes in (np.fft.fftn(cube) * high_pass_mask for cube in iter_symmetries(twin.brightness_temp))
    )
    row = validate(target, twins, twins=0)["scorecard"].sel(score="likeness_to_target")
    assert float(row.error) == pytest.approx(100 * expected, rel=1e-3)
    assert 5 < row.error < row.goal < 1.5 * row.error
