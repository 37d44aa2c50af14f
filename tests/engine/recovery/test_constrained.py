"""Constrained realisations."""

import numpy as np
import pytest

import eorlab
from eorlab.recovery.scores import compute_correlation


def test_separate_matches_ionised_fraction_and_recovered_map(observation, lightcone, result):
    (cube,) = eorlab.separate(observation)
    assert eorlab.ionised_cells(cube).mean() == pytest.approx(eorlab.ionised_cells(lightcone).mean(), abs=0.06)
    assert compute_correlation(cube.brightness_temp - cube.brightness_temp.mean((0, 1)), result.signal.values) > 0.6
    assert "bubble_sizes" in eorlab.validate(lightcone, [cube], twins=0)


def test_realisation_of_cold_gas_is_in_absorption():
    sky = eorlab.simulate(cells=24, side_mpc=72, z_max=7.77, n_ion=15, log_lx=38.3)
    realisation = next(eorlab.separate(eorlab.observe(sky))).brightness_temp
    assert np.mean(realisation < 0) == pytest.approx(np.mean(sky.brightness_temp < 0), abs=0.2)
    assert compute_correlation(realisation, sky.brightness_temp) > 0.3
