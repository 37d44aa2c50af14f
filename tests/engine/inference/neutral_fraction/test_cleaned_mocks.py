import json

import numpy as np
import pytest
from scipy import ndimage

import eorlab
from eorlab.inference.neutral_fraction.mocks import MockConfig
from eorlab.inference.neutral_fraction.source_prior import MEAN_NEUTRAL_FRACTION
from eorlab.recovery.bands import split_into_bands
from eorlab.recovery.data import build_measurement
from eorlab.recovery.foregrounds.filter import fit_default_models, fit_foreground_models
from independent_foregrounds import add_foregrounds

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lightcone():
    return eorlab.simulate(cells=18, side_mpc=108, z_min=6.8, z_max=7.1, channels=40, n_ion=16, seed=4)


@pytest.mark.parametrize("smoothing", [{}, {"resolution_arcmin": 3, "resolution_mhz": 0.15}])
def test_cleaned_mock_of_true_signal_matches_cleaned_data(lightcone, smoothing):
    observation = eorlab.observe(lightcone, hours=1e6, foregrounds=True, **smoothing)
    preprocessor = MockConfig(observation, foregrounds=fit_foreground_models(observation)).preprocessor
    data = preprocessor.build_chunks(preprocessor.compute_data_modes(observation)).cubes
    mock, second_cube = (
        preprocessor.build_chunks(
            preprocessor.observe_modes(preprocessor.compute_sky_modes(lightcone.brightness_temp), seed)
        ).cubes
        for seed in (1, 2)
    )
    assert np.corrcoef(data.ravel(), mock.ravel())[0, 1] > 0.95
    assert np.std(data - mock) == pytest.approx(np.std(second_cube - mock), rel=0.3)


def test_infer_covers_truth_with_unrecorded_foregrounds(lightcone, tmp_path, monkeypatch):
    monkeypatch.setenv("EORLAB_CACHE", str(tmp_path))
    observation = add_foregrounds(eorlab.observe(lightcone, hours=1e5), 0, slope=0.1)
    posterior = eorlab.infer(observation, mocks=192, steps=100, assume_heated=True).sel(parameter=MEAN_NEUTRAL_FRACTION)
    assert posterior.interval_95[0] < posterior.truth < posterior.interval_95[1]
    assert np.ptp(posterior.interval_68.values) < 0.45


@pytest.mark.parametrize("foregrounds", [False, True])
@pytest.mark.parametrize("ancillary_name", ["noise", "other_half"])
def test_mock_noise_matches_ancillary_cube(ancillary_name, foregrounds):
    lightcone = eorlab.simulate(cells=32, side_mpc=192, z_min=7, z_max=7.5, channels=48, seed=4).with_flags([0, 9])
    signal, first, second = (eorlab.observe(lightcone, seed=seed, noise=bool(seed), hours=300) for seed in range(3))
    contaminated = add_foregrounds(signal, 0, slope=0.1) if foregrounds else signal
    sky, noises = (
        contaminated.brightness_temp,
        [cube.brightness_temp - signal.brightness_temp for cube in (first, second)],
    )
    ancillary_cubes = {"noise": noises[1]} if ancillary_name == "noise" else {"other_half": sky + noises[1]}
    measurement = build_measurement(lightcone.replace(brightness_temp=sky + noises[0]), **ancillary_cubes).trimmed
    models = fit_default_models(split_into_bands(measurement))
    preprocessor = MockConfig(measurement.lightcone, foregrounds=models).preprocessor
    data = preprocessor.build_chunks(preprocessor.compute_data_modes(measurement.lightcone)).cubes
    true_modes = preprocessor.compute_sky_modes(lightcone.trimmed.unflagged_values())
    mock, second_cube = (
        preprocessor.build_chunks(preprocessor.observe_modes(true_modes, seed)).cubes for seed in (1, 2)
    )
    assert np.std(second_cube - mock) > 0.1 * np.std(mock)
    assert np.std(data - mock) == pytest.approx(np.std(second_cube - mock), rel=0.1)


def test_preprocessor_deconvolves_psf():
    lightcone = eorlab.simulate(cells=32, side_mpc=192, z_min=7, z_max=7.5, channels=48, seed=4)
    even, odd = (eorlab.observe(lightcone, seed=seed, hours=300).brightness_temp.astype(float) for seed in range(2))
    point = np.zeros(lightcone.shape)
    point[16, 16] = 1
    blurred, second_cube, psf = (ndimage.gaussian_filter(cube, (1, 1, 0), mode="wrap") for cube in (even, odd, point))

    def preprocess_cube(cube, **ancillary_cubes):
        measurement = build_measurement(lightcone.replace(brightness_temp=cube), **ancillary_cubes)
        preprocessor = MockConfig(
            measurement.lightcone, foregrounds=fit_default_models(split_into_bands(measurement))
        ).preprocessor
        return preprocessor.build_chunks(preprocessor.compute_data_modes(measurement.lightcone)).cubes

    reference = preprocess_cube(even, other_half=odd)
    assert np.std(preprocess_cube(blurred, other_half=second_cube, psf=psf) - reference) < 0.02 * reference.std()
    assert preprocess_cube(blurred, other_half=second_cube).std() < 0.8 * reference.std()


def test_infer_covers_truth_with_second_split_and_no_metadata(lightcone, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("even.fits", "odd.fits")):
        eorlab.export(eorlab.observe(lightcone, seed=seed, hours=1e4).replace(metadata={}), name)
    arguments = ("infer", "even.fits", "--other-half", "odd.fits")
    assert "history alone" in run_cli(*arguments, "--hours", 100).err
    assert "odd.fits" in run_cli(*arguments, "--out", "odd.fits", "--overwrite").err
    result = json.loads(run_cli(*arguments, "--mocks", 192, "--steps", 100, "--assume-heated", "--json").out)[
        MEAN_NEUTRAL_FRACTION
    ]
    assert result["interval_95"][0] < lightcone.neutral_fraction.mean() < result["interval_95"][1]
    assert np.ptp(result["interval_68"]) < 0.45


def test_infer_rejects_foregrounds_without_noise_or_with_emulator(lightcone):
    with pytest.raises(eorlab.EorlabError, match="cannot be cleaned"):
        eorlab.infer(eorlab.observe(lightcone, noise=False, foregrounds=True))
    with pytest.raises(eorlab.EorlabError, match="no emulator was trained"):
        eorlab.infer(eorlab.observe(lightcone, foregrounds=True), statistic="eps")
