"""The quadratic estimator of the power, and its null case."""

import numpy as np
import pytest
from scipy import fft

import eorlab
from eorlab.recovery import bands
from eorlab.recovery.data import build_measurement
from eorlab.recovery.foregrounds.covariance_model import fit_band_model
from eorlab.recovery.power import compute_recovered_spectra
from eorlab.recovery.quadratic import BandPower
from eorlab.recovery.signal_model import compute_fiducial_power
from independent_foregrounds import add_foregrounds, compute_wavenumbers


def test_power_errors_cover_gaussian_signal_with_foregrounds(lightcone):
    pulls = []
    for seed in range(6):
        gain = np.sqrt(
            2
            * compute_fiducial_power(1.3 * np.hypot(*compute_wavenumbers(lightcone, 96)))
            / np.prod(lightcone.cell_sizes_mpc)
        )
        white_noise = np.random.default_rng(seed).standard_normal((32, 32, 96))
        cube = fft.irfftn(fft.rfftn(white_noise) * gain, white_noise.shape)[..., : lightcone.shape[2]]
        sky = lightcone.replace(brightness_temp=cube - cube.mean((0, 1)), metadata={})
        (band,) = bands.split_into_bands(build_measurement(add_foregrounds(eorlab.observe(sky, seed=seed), seed)))
        spectra = compute_recovered_spectra(sky, [BandPower(fit_band_model(band, eorlab.RecoverySettings()))], 10)
        pull = (
            spectra.cylindrical_power - eorlab.cylindrical_power(sky).power.values
        ) / spectra.cylindrical_power_error
        pulls += list(pull.values[spectra.cylindrical_measured.values])
    assert 0.6 < np.mean(np.abs(pulls) < 1) < 0.8 and abs(np.mean(pulls)) < 0.25


@pytest.mark.parametrize("foregrounds", [False, True])
def test_noise_only_observation_is_not_detected(lightcone, foregrounds):
    result = eorlab.recover(
        eorlab.observe(lightcone.replace(brightness_temp=np.zeros(lightcone.shape)), foregrounds=foregrounds)
    )
    assert not result.detected and result.significance < 3.5 and result.foregrounds == foregrounds
    assert not result.signal.any() and (result.ionised_probability == 0.5).all()
