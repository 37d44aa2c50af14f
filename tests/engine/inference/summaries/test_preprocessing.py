"""The mocks of the summaries."""

import numpy as np
import pytest

import eorlab
from eorlab.inference.summaries.preprocessing import SummaryPreprocessor


@pytest.mark.parametrize("changes", [{}, {"wedge_deg": 45}, {"resolution_arcmin": 4, "resolution_mhz": 0.5}])
def test_preprocessor_observation_matches_observe(changes):
    lightcone = eorlab.demo().between(8.5, 8.9)
    lightcone, observation_settings = (
        lightcone.replace(brightness_temp=lightcone.brightness_temp[:63, :80]),
        eorlab.ObserveSettings(**changes),
    )
    noise_free, noisy = (
        SummaryPreprocessor(lightcone, observation_settings, noise=False),
        SummaryPreprocessor(lightcone, observation_settings),
    )
    observed_cubes = noise_free.build_chunks(
        noise_free.compute_sky_modes(eorlab.observe(lightcone, observation_settings, noise=False).brightness_temp)
    ).cubes
    np.testing.assert_allclose(
        noise_free.build_chunks(
            noise_free.observe_modes(noise_free.compute_sky_modes(lightcone.brightness_temp), 0)
        ).cubes,
        observed_cubes,
        atol=0.01,
    )
    attenuated = lightcone.replace(brightness_temp=lightcone.brightness_temp / 1000)
    expected = [
        noisy.build_chunks(
            noisy.compute_sky_modes(eorlab.observe(attenuated, observation_settings, seed).brightness_temp)
        ).cubes
        for seed in range(8)
    ]
    actual = [
        noisy.build_chunks(noisy.observe_modes(noisy.compute_sky_modes(attenuated.brightness_temp), seed)).cubes
        for seed in range(8)
    ]
    assert np.var(actual) == pytest.approx(np.var(expected), rel=0.1)
