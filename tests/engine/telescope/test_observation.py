"""`observe` and its record."""

import numpy as np
import pytest
from scipy import fft

import eorlab
from eorlab import EorlabError, Lightcone
from eorlab.telescope.noise import compute_sky_wavenumbers, noise_variance
from eorlab.telescope.observation import observe, recorded
from eorlab.telescope.sensitivity import compute_station_sensitivity
from lightcones import create_white_noise
from small_arrays import SMALL_ARRAY, SMALL_ARRAY_SETTINGS, make_zero_lightcone


def test_observe_zeroes_unsampled_modes():
    lightcone = create_white_noise((32, 32, 8), cell=9.0)
    observed, true = (
        fft.rfft2(cube.brightness_temp, axes=(0, 1))
        for cube in (observe(lightcone, SMALL_ARRAY_SETTINGS, noise=False), lightcone)
    )
    np.testing.assert_allclose(observed, true * np.isfinite(noise_variance(lightcone, SMALL_ARRAY_SETTINGS)), atol=1e-3)
    assert abs(observed[0, 0]).max() < 1e-3


def test_wedge_removal_preserves_only_window_modes():
    lightcone = create_white_noise(cell=9.0, depth=2.0)
    unfiltered, filtered, wedge = (
        observe(lightcone, SMALL_ARRAY_SETTINGS),
        observe(lightcone, SMALL_ARRAY_SETTINGS, wedge_deg=90),
        eorlab.Wedge(),
    )
    window = eorlab.spherical_power(unfiltered, wedge=wedge, subtract_noise=False)
    np.testing.assert_allclose(
        eorlab.spherical_power(filtered, wedge=wedge, subtract_noise=False).power, window.power, rtol=1e-3, atol=1e-6
    )
    k_par = 2 * np.pi * abs(fft.fftfreq(32, 2.0))
    k_perp = 2 * np.pi * np.hypot(*np.ix_(*[fft.fftfreq(32, 9.0)] * 2))
    outside_wedge = k_par >= wedge.edge(k_perp, 8.0, lightcone.cosmology)[..., None]
    in_window = (abs(fft.fftn(unfiltered.brightness_temp, norm="forward"))[outside_wedge] ** 2).sum()
    assert filtered.brightness_temp.var() == pytest.approx(in_window, rel=1e-3)
    assert in_window < 0.9 * unfiltered.brightness_temp.var()


def test_smoothing_has_requested_fwhm():
    cube = np.zeros((32, 32, 41))
    cube[..., 20] = np.cos(2 * np.pi * np.arange(32) / 16)[:, None]
    lightcone = Lightcone.from_box(cube, 9.0, 8.0, depth_mpc=2.0)
    profile = observe(
        lightcone, SMALL_ARRAY_SETTINGS, noise=False, resolution_arcmin=20, resolution_mhz=1
    ).brightness_temp[0, 0]
    fwhm_mpc, k = np.radians(20 / 60) * lightcone.distances_mpc[20], compute_sky_wavenumbers(lightcone)[2, 0]
    assert profile.sum() == pytest.approx(np.exp(-((k * fwhm_mpc) ** 2) / (16 * np.log(2))), rel=0.01)
    sigma_mhz = np.sqrt(np.average((lightcone.frequencies_mhz - lightcone.frequencies_mhz[20]) ** 2, weights=profile))
    assert 2.355 * sigma_mhz == pytest.approx(1, rel=0.01)


def test_record_reproduces_noise_after_table_files_are_deleted(run_cli, tmp_path):
    eorlab.save(make_zero_lightcone((32, 32, 64)), tmp_path / "cone.h5")
    np.savetxt(tmp_path / "layout.txt", SMALL_ARRAY)
    (tmp_path / "curve.csv").write_text("Frequency (MHz);SEFD (Jy)\n100;2761,298\n200;2761,298\n")
    tables = ("--layout", tmp_path / "layout.txt", "--sensitivity", tmp_path / "curve.csv")
    result = run_cli("observe", tmp_path / "cone.h5", "--out", tmp_path / "seen.h5", "--resolution-arcmin", 9, *tables)
    assert result.code == 0
    for table in tables[1::2]:
        table.unlink()
    observed = eorlab.load(tmp_path / "seen.h5")
    np.testing.assert_allclose(compute_station_sensitivity(observed.frequencies_mhz, recorded(observed)), 1)
    variance = noise_variance(observed, recorded(observed))
    power = abs(fft.rfft2(observed.brightness_temp, axes=(0, 1), norm="ortho")) ** 2
    assert (power / variance)[np.isfinite(variance)].mean() == pytest.approx(1, rel=0.05)
    assert recorded(make_zero_lightcone()) is None
    with pytest.raises(EorlabError, match="already an observation"):
        observe(observed)


def test_record_with_layout_path_is_rejected():
    observed = observe(make_zero_lightcone(), SMALL_ARRAY_SETTINGS)
    observed.metadata["observation"]["settings"]["layout"] = "stations.csv"
    with pytest.raises(EorlabError, match="damaged"):
        recorded(observed)


def test_record_is_valid_after_redshift_selection_but_not_regridding(tmp_path):
    eorlab.save(observe(make_zero_lightcone(), SMALL_ARRAY_SETTINGS, hours=5), tmp_path / "seen.h5")
    assert recorded(eorlab.load(tmp_path / "seen.h5", z_range=(8, 9))).hours == 5
    for change in ({"crop": (16, 16)}, {"downsample_los": 2}):
        with pytest.raises(EorlabError, match="no longer known"):
            recorded(eorlab.load(tmp_path / "seen.h5", **change))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"hours": 0}, "`hours` must be a number above 0"),
        ({"hours": -5}, "`hours` must be a number above 0"),
        ({"layout": "AA9"}, r"Give AA\*, AA4"),
        ({"declination_deg": 70}, "is below the horizon"),
        ({"layout": [(0, 0), (90_000, 0)]}, "No baseline"),
        ({"sensitivity": [(50, 1), (100, 2)]}, "covers 50 to 100 MHz"),
        ({"sensitivity": [(50, 1), (300, -2)]}, "positive"),
        ({"seed": -1}, "seed"),
    ],
)
def test_observe_rejects_invalid_settings(changes, pattern):
    with pytest.raises(EorlabError, match=pattern):
        observe(make_zero_lightcone(), SMALL_ARRAY_SETTINGS, **changes)
