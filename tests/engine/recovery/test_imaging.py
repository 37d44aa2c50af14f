"""Recovery from dirty images in FITS files, made by an independent imager."""

from functools import cache

import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from astropy.wcs import WCS
from scipy import fft

import eorlab
from dirty_images import Imager, compute_tracks
from eorlab.recovery import ancillary
from eorlab.recovery.bands import compute_model_noise_variance, split_into_bands
from eorlab.recovery.data import build_measurement
from eorlab.recovery.scores import compute_correlation
from eorlab.recovery.signal_model import compute_fiducial_power

pytestmark = pytest.mark.slow

FREQUENCIES_MHZ = 160 + 0.2 * np.arange(32)
CELL_MPC, DEPTH_MPC = 4.0, 3.45
EDGES = np.array([0.2, 0.27, 0.36, 0.48])
ANCILLARY_NAMES = ("noise", "psf", "primary_beam")


@cache
def create_imager(weighting):
    return Imager(compute_tracks("aastar", 4, 4), FREQUENCIES_MHZ, CELL_MPC, 48, weighting, 32)


@cache
def sample_signal():
    axes = (2 * np.pi * fft.fftfreq(size, step) for size, step in ((32, DEPTH_MPC), (48, CELL_MPC), (48, CELL_MPC)))
    gain = np.sqrt(compute_fiducial_power(np.linalg.norm(np.meshgrid(*axes, indexing="ij"), axis=0)))
    white_noise = np.random.default_rng(0).standard_normal((32, 48, 48))
    return 12 + fft.ifftn(fft.fftn(white_noise) * gain).real / np.sqrt(CELL_MPC**2 * DEPTH_MPC)


def make_cubes(weighting="natural", foreground_k=3, has_signal=True, pixels=32, seed=0):
    return create_imager(weighting).make_cubes(has_signal * sample_signal(), foreground_k, 28, pixels, seed, 5e-4)


def recover_cubes(directory, cubes, names=ANCILLARY_NAMES, cards=None, **options):
    paths = create_imager("natural").write_cubes(directory, cubes, **cards or {})
    options = {name: paths[name] for name in names} | {"bins": EDGES, "spectra_only": True} | options
    return eorlab.recover(paths["image"], **options)


def compute_true_power(cubes):
    truth, beam = cubes["truth"], cubes["primary_beam"]
    apparent = (truth - truth.mean((1, 2), keepdims=True)) * beam / np.sqrt(np.mean(beam**2))
    box = eorlab.Lightcone.from_box(np.moveaxis(apparent, 0, 2), CELL_MPC, 7.7, depth_mpc=DEPTH_MPC)
    return eorlab.spherical_power(box, EDGES).power.values


@pytest.fixture(scope="module")
def cubes():
    return make_cubes()


@pytest.fixture(scope="module")
def result(cubes, tmp_path_factory):
    return recover_cubes(tmp_path_factory.mktemp("image"), cubes, spectra_only=False)


def test_power_and_map_match_truth_under_primary_beam(result, cubes, tmp_path):
    assert result.detected and result.foregrounds and result.null_test_passed.all()
    expected = compute_true_power(cubes)
    assert (abs(result.power - expected) < 2 * result.power_error).all()
    others = [recover_cubes(tmp_path, make_cubes(seed=seed)).power[0] for seed in (1, 2, 3)]
    assert np.mean([result.power[0], *others]) == pytest.approx(expected[0], rel=0.2)
    np.testing.assert_allclose(result.delta2, result.power * result.k**3 / (2 * np.pi**2))
    is_mapped, truth = result.map_weight.values > 0.8, np.moveaxis(cubes["truth"][::-1], 0, 2)
    assert compute_correlation(result.signal.values[is_mapped], truth[is_mapped] - truth[is_mapped].mean(0)) > 0.3


def test_covariance_and_windows_are_consistent_with_errors(result):
    np.testing.assert_allclose(result.power_covariance.values.diagonal(), result.power_error**2)
    assert np.linalg.eigvalsh(result.power_covariance).min() > 0
    np.testing.assert_allclose(result.window.values @ result.power.values, result.power, rtol=0.1)
    assert (result.window.values.argmax(1) == np.arange(3)).all()


def test_flux_scale_is_independent_of_header_beam(result, cubes, tmp_path):
    actual = recover_cubes(tmp_path, cubes, cards={"BMAJ": 0.3, "BMIN": 0.2})
    np.testing.assert_allclose(actual.power, result.power, rtol=0.1)


@pytest.mark.parametrize(("weighting", "foreground_k"), [("natural", 100), ("briggs", 30), ("uniform", 3)])
def test_foregrounds_without_signal_are_not_detected(weighting, foreground_k, tmp_path):
    null = recover_cubes(tmp_path, make_cubes(weighting, foreground_k, has_signal=False, seed=1))
    assert null.foregrounds and not null.detected and null.significance < 3


def test_signal_under_bright_leakage_has_upper_limits_and_no_map(tmp_path):
    cubes = make_cubes("briggs", 100)
    actual = recover_cubes(tmp_path, cubes, spectra_only=False)
    assert not actual.detected and not actual.signal.any()
    assert (actual.power_upper_limit > compute_true_power(cubes)).all()


def test_excess_that_ignores_primary_beam_is_vetoed(tmp_path):
    imager, cubes = create_imager("natural"), make_cubes(has_signal=False, pixels=48)
    cubes["image"] += imager.make_cubes(sample_signal(), 0, 1e4, 48, 0, 0)["image"]
    cubes["primary_beam"] **= 3
    actual = recover_cubes(tmp_path, cubes)
    assert not actual.null_test_passed.sel(null_test="primary beam")
    assert not actual.detected and not actual.measured[0] and actual.power_upper_limit[0] > 0


def test_drifting_gain_of_each_mode_is_vetoed():
    sky = eorlab.Lightcone.from_box(np.zeros((48, 48, 32)), 4.0, 8.0)
    rng = np.random.default_rng(2)
    foreground = fft.rfft2(3e3 * rng.standard_normal((48, 48, 1)), axes=(0, 1))
    gains = 1 + 1e-2 * rng.standard_normal((48, 25, 32)).cumsum(2)
    actual = eorlab.recover(
        eorlab.observe(sky.replace(brightness_temp=fft.irfft2(foreground * gains, axes=(0, 1)))), spectra_only=True
    )
    assert not actual.detected and not actual.null_test_passed.sel(null_test="foreground correlation")


@pytest.mark.parametrize("gain_drift", [0.01, 0.03, 0.1])
def test_drifting_gain_of_each_baseline_is_not_detected(gain_drift, tmp_path):
    cubes = create_imager("natural").make_cubes(0, 3, 28, 32, 4, 5e-4, gain_drift)
    assert not recover_cubes(tmp_path, cubes).detected


def test_underestimated_noise_is_not_detected_as_signal(tmp_path):
    cubes = make_cubes(has_signal=False, seed=3)
    actual = recover_cubes(tmp_path, cubes | {"noise": 0.9 * cubes["noise"]})
    assert actual.significance < 3 and not actual.null_test_passed.sel(null_test="noise level")


def test_noise_from_channel_differences_gives_true_power(tmp_path_factory):
    residuals = []
    for cubes in (make_cubes(seed=seed) for seed in range(3)):
        actual = recover_cubes(tmp_path_factory.mktemp("image"), cubes, ("psf", "primary_beam"))
        assert actual.detected and actual.noise_from == "differences between channels"
        residuals.append((actual.power - compute_true_power(cubes)) / actual.power_error)
    assert np.sum(np.square(residuals)) < 16.9  # the 95th percentile of χ² with nine degrees of freedom


def test_stokes_v_and_station_diameter_match_cubes(result, cubes, tmp_path):
    paths = create_imager("natural").write_cubes(tmp_path, cubes)
    values, header = fits.getdata(paths["noise"], header=True)
    header.update(CTYPE4="STOKES", CRVAL4=4.0, CDELT4=1.0, CRPIX4=1.0)
    fits.writeto(tmp_path / "v.fits", values[None], header)
    diameter_m = 3.233 / np.pi * 299.792458 / FREQUENCIES_MHZ.mean() / (28 * create_imager("natural").pixel_rad)
    actual = recover_cubes(tmp_path, cubes, ["psf"], noise=tmp_path / "v.fits", primary_beam=diameter_m)
    assert actual.noise_from == "Stokes V"
    np.testing.assert_allclose(actual.power, result.power, rtol=0.03)


@pytest.mark.parametrize(
    ("names", "options", "pattern"),
    [
        (("noise", "psf"), {}, "attenuated by a primary beam"),
        (("noise", "primary_beam"), {"cards": {"BMAJ": 0.1}}, "Pass its PSF"),
        (("psf",), {"primary_beam": np.full((32, 32), 7.0)}, "power pattern"),
        (("psf",), {"primary_beam": -3}, "0 m or more"),
        (ANCILLARY_NAMES, {"bins": [0.3, 0.2]}, "`k_edges` must be"),
        (ANCILLARY_NAMES, {"band_width_mhz": 0.5}, "Increase `band_width_mhz`"),
    ],
)
def test_missing_or_invalid_input_is_rejected(cubes, names, options, pattern, tmp_path):
    with pytest.raises(eorlab.EorlabError, match=pattern):
        recover_cubes(tmp_path, cubes, names, **options)


def test_operator_reproduces_calibrated_modes(tmp_path):
    paths = create_imager("natural").write_cubes(tmp_path, make_cubes(foreground_k=0))
    image, loaded = ancillary.load_observation(paths["image"], **{name: paths[name] for name in ANCILLARY_NAMES})
    measurement = build_measurement(image, **loaded)
    variance = compute_model_noise_variance(split_into_bands(measurement))
    truth_modes = fft.rfft2(eorlab.load(paths["truth"]).brightness_temp, axes=(0, 1), norm="ortho")
    modes = measurement.build_operator(np.ones_like(variance)).apply_to_modes(truth_modes)
    expected, actual = (values[variance < abs(modes) ** 2] for values in (modes, measurement.modes))
    assert np.vdot(expected, actual).real / np.vdot(expected, expected).real == pytest.approx(1, abs=0.1)


def test_bands_match_separate_recoveries_in_either_unit(cubes, tmp_path):
    little_h = eorlab.Cosmology().h
    banded = recover_cubes(tmp_path, cubes, band_width_mhz=3.2, bins=EDGES / little_h, k_unit="h/Mpc")
    paths = {name: tmp_path / f"{name}.fits" for name in ANCILLARY_NAMES}
    upper_band = eorlab.load(tmp_path / "image.fits", beam_arcmin=5, z_range=(7, 1420.405752 / 163.1 - 1))
    expected = eorlab.recover(upper_band, **paths, bins=EDGES, spectra_only=True)
    np.testing.assert_allclose(banded.band_frequency_low, [163.2, 160])
    np.testing.assert_allclose(banded.band_power[0], expected.power, rtol=0.02)
    np.testing.assert_allclose(banded.power, banded.band_power.mean("band"))


def test_low_pass_reading_preserves_power(monkeypatch, tmp_path):
    cubes = make_cubes(pixels=48)
    expected = recover_cubes(tmp_path, cubes, bins=[0.1, 0.25])
    monkeypatch.setattr(ancillary, "MAX_UNFILTERED_PIXELS", 32)
    monkeypatch.setattr(ancillary, "FILTERED_CELL_MPC", 2.1 * CELL_MPC)
    assert ancillary.load_observation(tmp_path / "image.fits", psf=tmp_path / "psf.fits")[0].shape == (24, 24, 32)
    np.testing.assert_allclose(recover_cubes(tmp_path, cubes, bins=[0.1, 0.25]).power, expected.power, rtol=0.12)


def test_commands_crop_around_psf_peak_and_write_maps_with_input_wcs(run_cli, tmp_path):
    paths = create_imager("natural").write_cubes(tmp_path, make_cubes(pixels=48))
    options = [item for name in ANCILLARY_NAMES for item in (f"--{name.replace('_', '-')}", paths[name])]
    options += ["--crop", 32, 32, "--crop-origin", 7, 9, "--bins", 6]
    outputs = ["--out", tmp_path / "found.h5", "--maps", tmp_path / "maps.fits"]
    assert run_cli("recover", paths["image"], *options, *outputs).code == 0
    assert run_cli("stats", paths["image"], *options, "--out", tmp_path / "stats.h5").code == 0
    found = xr.load_dataset(tmp_path / "found.h5")
    assert found.detected
    np.testing.assert_allclose(eorlab.load_results(tmp_path / "stats.h5")["power_3d"].power, found.power)
    expected_corner = WCS(fits.getheader(paths["image"])).wcs_pix2world([[7, 9, 0]], 0)
    for extension in (0, "IONISED_PROBABILITY"):
        corner = WCS(fits.getheader(tmp_path / "maps.fits", extension)).wcs_pix2world([[0, 0, 0]], 0)
        np.testing.assert_allclose(corner, expected_corner, rtol=1e-9)
    probability = eorlab.load(tmp_path / "maps.fits", field="ionised_probability")
    np.testing.assert_array_equal(eorlab.ionised_cells(probability), found.ionised_probability > 0.5)
    unweighted = eorlab.bubble_sizes(found.drop_vars("map_weight"))
    np.testing.assert_allclose(eorlab.bubble_sizes(probability).beyond, unweighted.beyond, atol=1e-6)
