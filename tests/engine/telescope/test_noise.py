"""Thermal noise."""

import numpy as np
import pytest
from astropy import constants
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft

import eorlab
from eorlab import Lightcone
from eorlab.cosmology import compute_wavelength
from eorlab.telescope.coverage import count_baselines
from eorlab.telescope.noise import noise_cube, noise_variance
from eorlab.telescope.observation import observe
from eorlab.telescope.settings import ObserveSettings
from eorlab.telescope.summary import noise_spectrum
from small_arrays import SMALL_ARRAY_SETTINGS, make_zero_lightcone


def test_natural_image_noise_obeys_the_radiometer_equation():
    lightcone = make_zero_lightcone()
    settings = SMALL_ARRAY_SETTINGS.replace(min_baselines=1e-6)
    weights = 1 / noise_variance(lightcone, settings)[..., 8].astype(float)
    total = 2 * weights.sum() - weights[:, 0].sum() - weights[:, -1].sum()
    pixel_sr, frequency = (9.0 / lightcone.distances_mpc[8]) ** 2, lightcone.frequencies_mhz[8]
    boltzmann = constants.k_B.value * 1e26
    actual_jy = total**-0.5 * 32 * 1e-3 * pixel_sr * 2 * boltzmann / compute_wavelength(lightcone.redshifts)[8] ** 2
    sefd = 2 * boltzmann * (100 + 60 * (300 / frequency) ** 2.55) / (np.pi * 400 * (110 / frequency) ** 2)
    bandwidth_hz = 1e6 * 2.0 / lightcone.cosmology.mpc_per_mhz(8.0)
    correlations = 24 * 23 - count_baselines(lightcone, settings)[0, 0, 8]
    assert actual_jy == pytest.approx(sefd / np.sqrt(2 * correlations * bandwidth_hz * 3.6e6), rel=0.002)


@given(st.integers(3, 12), st.integers(3, 12))
def test_noise_cube_mode_power_matches_noise_variance(nx, ny):
    lightcone = Lightcone.from_box(np.zeros((nx, ny, 1500)), 40.0, 8.0, depth_mpc=0.01)
    variance = noise_variance(lightcone, SMALL_ARRAY_SETTINGS)
    power = abs(fft.rfft2(noise_cube(lightcone, SMALL_ARRAY_SETTINGS, 1), axes=(0, 1), norm="ortho")) ** 2
    sampled = np.isfinite(variance).all(2)
    np.testing.assert_allclose((power / variance).mean(2)[sampled], 1, atol=0.16)
    assert power[np.isinf(variance)].max() < 1e-9 * power.max()


def test_observed_noise_matches_analytic_spectrum():
    lightcone, edges = make_zero_lightcone((48, 48, 256), cell_mpc=12.0), np.geomspace(0.08, 1.5, 6)
    settings = ObserveSettings(min_baselines=0.5)
    expected = noise_spectrum(lightcone, settings, edges)
    spectra = [
        eorlab.spherical_power(observe(lightcone, settings, seed), edges, subtract_noise=False) for seed in range(6)
    ]
    measured = np.mean([spectrum.delta2 * spectrum.modes / expected.modes for spectrum in spectra], axis=0)
    np.testing.assert_allclose(measured, expected.noise, rtol=0.05)


def test_noise_scales_with_hours_and_is_determined_by_seed():
    lightcone = make_zero_lightcone()
    noise = noise_cube(lightcone, SMALL_ARRAY_SETTINGS, 3)
    np.testing.assert_allclose(
        noise_cube(lightcone, SMALL_ARRAY_SETTINGS.replace(hours=10), 3), 10 * noise, atol=1e-4 * noise.std()
    )
    np.testing.assert_array_equal(observe(lightcone, SMALL_ARRAY_SETTINGS, 3).brightness_temp, noise)
    assert abs(np.corrcoef(noise.ravel(), noise_cube(lightcone, SMALL_ARRAY_SETTINGS, 4).ravel())[0, 1]) < 0.1
