"""The maps of the signal and of the ionised probability."""

import pytest

import eorlab
from eorlab.recovery.scores import compute_correlation
from eorlab_assets import ASSETS
from independent_foregrounds import add_foregrounds, compute_wiener_map
from recovered_maps import OBSERVATION_SETTINGS, compute_map_correlation

pytestmark = pytest.mark.slow


def test_recover_correlation_exceeds_wiener_filter_on_21cmfast_lightcone():
    lightcone = eorlab.load(ASSETS / "bubbles.npz", downsample=2)
    values, observation = lightcone.brightness_temp - lightcone.brightness_temp.mean((0, 1)), eorlab.observe(lightcone)
    assert (
        compute_map_correlation(eorlab.recover(observation), lightcone)
        > compute_correlation(compute_wiener_map(observation, OBSERVATION_SETTINGS), values) + 0.02
    )
    foreground_observation = add_foregrounds(observation, 0)
    assert compute_map_correlation(eorlab.recover(foreground_observation), lightcone) > 1.25 * compute_correlation(
        compute_wiener_map(foreground_observation, OBSERVATION_SETTINGS, 4), values
    )


def test_ionised_probability_is_nan_for_wide_wedge(lightcone):
    result = eorlab.recover(add_foregrounds(eorlab.observe(lightcone, hours=3000), 0, slope=1.5, leak_mk=300))
    assert "ionised_probability is NaN" in result.warnings
    assert result.ionised_probability.isnull().all() and result.signal.std() > 0


def test_map_correlation_is_robust_to_flags_ripple_and_smoothing(
    lightcone, observation, foreground_observation, result
):
    baseline = compute_map_correlation(eorlab.recover(foreground_observation), lightcone)
    assert (
        compute_map_correlation(eorlab.recover(foreground_observation.with_flags([0, 9, 20, 21])), lightcone)
        > 0.8 * baseline
    )
    assert (
        compute_map_correlation(eorlab.recover(add_foregrounds(observation, 0, ripple=0.01)), lightcone)
        > 0.8 * baseline
    )
    smoothed = eorlab.recover(eorlab.observe(lightcone, resolution_arcmin=4, resolution_mhz=0.5))
    assert compute_correlation(smoothed.signal.values, result.signal.values) > 0.98


@pytest.mark.parametrize("log_lx", [38.3, 39.0, 40.5])
def test_bubbles_are_found_in_absorption_and_in_emission(log_lx):
    sky = eorlab.simulate(cells=40, side_mpc=120, z_min=7.5, z_max=7.95, n_ion=17, log_lx=log_lx, seed=3)
    probability, is_ionised = eorlab.recover(eorlab.observe(sky)).ionised_probability.values, sky.brightness_temp == 0
    assert compute_correlation(probability > 0.5, is_ionised) > 0.3
    assert probability.mean() == pytest.approx(is_ionised.mean(), abs=0.15)
