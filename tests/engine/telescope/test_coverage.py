"""The uv coverage."""

import numpy as np
import pytest
from scipy import fft

from eorlab.cosmology import compute_wavelength
from eorlab.telescope.coverage import count_baselines
from eorlab.telescope.noise import noise_variance
from eorlab.telescope.settings import ObserveSettings
from eorlab.telescope.summary import uv_coverage
from small_arrays import SMALL_ARRAY, SMALL_ARRAY_SETTINGS, make_zero_lightcone


def test_east_west_baseline_has_elliptical_uv_track():
    lightcone = make_zero_lightcone((128, 128, 2), cell_mpc=8.0)
    settings = ObserveSettings(layout=[(0, 0), (900, 0)], hours_per_day=12, min_baselines=1e-4)
    coverage = uv_coverage(lightcone, settings, 0).baselines
    radius = np.hypot(coverage.u, coverage.v / np.sin(np.radians(30))) * compute_wavelength(lightcone.redshifts)[0]
    assert float(coverage.sum()) == pytest.approx(2, rel=0.01)
    assert float(abs(radius.where(coverage.notnull()) / 900 - 1).max()) < 0.03


def test_coverage_and_single_polarisation_noise_match_tools21cm():
    import tools21cm
    from astropy import units

    lightcone, latitude = make_zero_lightcone((32, 32, 3)), np.radians(SMALL_ARRAY_SETTINGS.latitude_deg)
    redshift, (east, north, _) = lightcone.redshifts[1], SMALL_ARRAY.T
    xyz = np.column_stack([-np.sin(latitude) * north, east, np.cos(latitude) * north]) * units.m
    common_options = {
        "subarray_type": xyz,
        "boxsize": 288 * tools21cm.z_to_cdist(redshift) / lightcone.distances_mpc[1],
        "int_time": 60,
    }
    expected = tools21cm.get_uv_map(32, redshift, verbose=False, **common_options)[0]
    actual = count_baselines(lightcone, SMALL_ARRAY_SETTINGS)[..., 1]
    # tools21cm halves its counts when it adds the mirrored baselines.
    assert abs(2 * expected[:, :17] - actual).sum() < 0.02 * actual.sum()

    depth_mhz = abs(np.gradient(lightcone.frequencies_mhz))[1]
    maps = [
        tools21cm.noise_map(32, redshift, depth_mhz, uv_map=expected, verbose=False, seed=seed, **common_options)
        for seed in range(150)
    ]
    maps = np.array(maps) / tools21cm.kelvin_jansky_conversion(32, redshift, common_options["boxsize"])
    # It also tapers the uv plane, off centre by half a cell, so the real part mixes the window at ±u.
    window = np.fft.fftshift(tools21cm.signal_window(32, "blackmanharris", ndim=2)) ** 2
    window = (window + np.roll(window[::-1, ::-1], 1, (0, 1)))[:, :17] / 2
    ratio = (abs(fft.rfft2(maps, norm="ortho")) ** 2).mean(0) / noise_variance(lightcone, SMALL_ARRAY_SETTINGS)[..., 1]
    dense = (actual > 1) & (ratio > 0)
    assert (ratio[dense] / window[dense]).mean() == pytest.approx(2, rel=0.05)
