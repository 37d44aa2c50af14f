"""`recover` on the periodic cubes that `observe` makes."""

import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import eorlab
from eorlab.recovery.scores import compare_with_truth, compute_correlation
from recovered_maps import OBSERVATION_SETTINGS


def test_recover_without_foregrounds_detects_signal_and_ionised_cells(result, lightcone):
    truth, probabilities = compare_with_truth(result, lightcone), result.ionised_probability.values
    assert (result.foregrounds, result.detected, result.warnings) == (0, 1, "")
    assert truth.matthews > 0.5 and truth.ionised.values[probabilities > 0.9].mean() > 0.85
    assert np.sum(result.signal.values * lightcone.brightness_temp) / np.sum(result.signal.values**2) == pytest.approx(
        1, 0.15
    )


@pytest.mark.parametrize(
    ("build_arguments", "pattern"),
    [
        (lambda observation: (observation.replace(metadata={}), {}), "no record of its noise"),
        (lambda observation: (observation, {"noise": np.ones((4, 4, 4))}), "one grid"),
        (lambda observation: (observation, {"other_half": observation}), "no noise in two halves"),
        (lambda observation: (observation, {"noise": observation, "other_half": observation}), "given twice"),
        (
            lambda observation: (observation, {"noise": ndimage.gaussian_filter1d(observation.brightness_temp, 2)}),
            "correlated",
        ),
        (lambda observation: (observation, {"noise": 1e3 * observation.brightness_temp}), "in mK"),
        (lambda observation: (observation.with_flags(range(3, observation.shape[2])), {}), "too small"),
        (lambda observation: (observation, {"cleaning": "pca", "components": 99}), "cannot remove 99"),
    ],
)
def test_recover_rejects_invalid_input(observation, build_arguments, pattern):
    lightcone, options = build_arguments(observation)
    with pytest.raises(eorlab.EorlabError, match=pattern):
        eorlab.recover(lightcone, **options)


def test_recover_command_matches_api_and_writes_report(lightcone, result, tmp_path, run_cli):
    eorlab.save(
        lightcone.replace(brightness_temp=eorlab.noise_cube(lightcone, OBSERVATION_SETTINGS, 1), metadata={}),
        tmp_path / "noise.h5",
    )
    eorlab.save(eorlab.observe(lightcone).replace(metadata={}), tmp_path / "<b>.h5")
    file_options = [
        "--noise",
        tmp_path / "noise.h5",
        "--out",
        tmp_path / "found.h5",
        "--report",
        tmp_path / "found.html",
    ]
    assert run_cli("recover", tmp_path / "<b>.h5", *file_options).code == 0
    with xr.open_dataset(tmp_path / "found.h5") as stored:
        assert compute_correlation(stored.signal.values, result.signal.values) > 0.98
    assert eorlab.load_results(tmp_path / "found.h5").attrs["noise_from"] == "a noise cube"
    assert "Recovery of &lt;b&gt;" in (tmp_path / "found.html").read_text()
