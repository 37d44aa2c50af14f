"""The statistics of each cube and of its octants."""

import numpy as np
import pytest

import eorlab
from eorlab.validation.ensemble import Validation, validate
from lightcones import create_white_noise


def test_scatter_of_independent_lightcones_matches_cosmic_variance():
    target, *lightcones = (create_white_noise((48,) * 3, seed) for seed in range(13))
    results = validate(target, lightcones, twins=0)
    spectra = results["power_3d"].sel(taper="none")
    np.testing.assert_allclose(spectra["mean"], spectra.realisations.mean("realisation"))
    np.testing.assert_allclose(spectra.scatter, spectra.realisations.std("realisation", ddof=1))
    assert float(spectra.target[-2]) == pytest.approx(8 * float(spectra.k[-2]) ** 3 / (2 * np.pi**2), rel=0.03)
    scorecard = results["scorecard"]
    np.testing.assert_allclose(scorecard.scatter_ratio.sel(score=["histogram", "power_cylindrical"]), 1, atol=0.25)
    assert (scorecard.error.sel(score=["likeness_to_target", "likeness_to_sibling"]) < 2).all()


def test_octant_scatter_equals_std_over_octants(target):
    expected = (target.brightness_temp == 0).reshape(2, 16, 2, 16, 2, 20).mean((1, 3, 5)).std(ddof=1)
    actual = Validation(target).results()["ionised_cell_fraction"].octant_scatter
    assert float(actual) == pytest.approx(expected, rel=1e-3)


def test_bubble_statistics_are_invariant_to_channel_mean_subtraction(target):
    centred = target.replace(brightness_temp=target.brightness_temp - target.brightness_temp.mean((0, 1)))
    actual, expected = (Validation(lightcone).results() for lightcone in (centred, target))
    for name in ("ionised_cell_fraction", "bubble_sizes"):
        np.testing.assert_allclose(actual[name].target, expected[name].target, atol=0.01)


def test_fully_ionised_octant_channel_gives_finite_results(target):
    cube = target.brightness_temp.copy()
    cube[:16, :16, 10] = 0
    results = Validation(target.replace(brightness_temp=cube)).results()
    assert np.isfinite(results["mean_history"].target).all()


@pytest.mark.parametrize("cube", [np.zeros((8, 8, 8)), np.arange(12.0).reshape(2, 2, 3)], ids=["constant", "tiny"])
def test_degenerate_cubes_validate_without_warnings(cube, recwarn):
    lightcone = eorlab.Lightcone.from_box(cube, 2.0, 8.0)
    assert validate(lightcone, [lightcone], twins=1)["scorecard"].error.sel(score="histogram") == 0
    assert not recwarn
