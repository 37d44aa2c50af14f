"""Calibration with ancillary cubes."""

import numpy as np
from scipy import ndimage

import eorlab
from eorlab.recovery.scores import compute_correlation
from recovered_maps import OBSERVATION_SETTINGS


def test_data_splits_with_psf_match_recorded_noise_result(lightcone, result):
    def smooth_sky(cube):
        return ndimage.gaussian_filter(cube, (1, 1, 0), mode="wrap")

    signal = eorlab.observe(lightcone, noise=False).brightness_temp
    noise, difference = (eorlab.noise_cube(lightcone, OBSERVATION_SETTINGS, seed) for seed in (0, 1))
    first, second = (smooth_sky(signal + noise + sign * difference) for sign in (1, -1))
    point_source = np.zeros(lightcone.shape)
    point_source[16, 16] = 7
    unrecorded = lightcone.replace(brightness_temp=first, metadata={})
    split_result = eorlab.recover(unrecorded, other_half=second, psf=smooth_sky(point_source))
    assert compute_correlation(split_result.signal.values, result.signal.values) > 0.98
    assert (abs(split_result.power - result.power) < split_result.power_error)[result.measured.values].all()
