"""Every persistent file format of version 0.2.0 loads with its original values.

`stored/write_0_2_0.py` wrote the examples with that version's code, commit dfc1c11.
"""

import json
import pkgutil
import shutil
from importlib import import_module
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import eorlab
from eorlab.io.results import RESULT_VERSIONS, save_results
from eorlab.io.storage import StoredFormat
from eorlab.telescope.observation import recorded
from paths import TEST_DATA_DIRECTORY
from stored_inputs import write_suite

pytestmark = pytest.mark.slow

STORED_DIRECTORY = TEST_DATA_DIRECTORY / "0.2.0"
EXPECTED = json.loads((STORED_DIRECTORY / "expected.json").read_text())
# Every `StoredFormat` of that version except the synthesis checkpoint and the workspace, which are not HDF5.
RELEASED_FORMATS = {
    *("lightcone", "statistics", "validation", "campaign", "campaign part", "emulator", "training checkpoint"),
    *("chain", "chain checkpoint", "forecast"),
}
RESULT_PATHS = [
    path
    for path in sorted([*STORED_DIRECTORY.rglob("*.h5"), *STORED_DIRECTORY.glob("*.checkpoint")])
    if not path.name.startswith(("lightcone", "observation", "realisation"))
]


@pytest.fixture
def stored_copy(tmp_path):
    """A writable copy of the examples, for tests that resume a run."""
    return shutil.copytree(STORED_DIRECTORY, tmp_path / "stored")


@pytest.fixture(scope="module")
def lightcone():
    return eorlab.load(STORED_DIRECTORY / "lightcone.h5")


def test_every_released_format_has_stored_example():
    format_versions = set()
    for path in filter(h5py.is_hdf5, STORED_DIRECTORY.rglob("*.*")):
        with h5py.File(path) as file:
            format_versions.add((file.attrs["eorlab_format"], file.attrs["eorlab_version"]))
    assert format_versions == {(kind, "0.2.0") for kind in RELEASED_FORMATS}
    assert list(STORED_DIRECTORY.parent.rglob("checkpoint*"))
    assert list(STORED_DIRECTORY.parent.rglob("workspace*.zip"))


@pytest.mark.parametrize("suffix", ["h5", "npz", "fits", "fits.gz"])
def test_stored_lightcone_loads(suffix, lightcone):
    actual = eorlab.load(STORED_DIRECTORY / f"lightcone.{suffix}")
    assert lightcone.fingerprint == EXPECTED["lightcone"]
    np.testing.assert_array_equal(actual.brightness_temp, lightcone.brightness_temp)
    np.testing.assert_allclose(actual.redshifts, lightcone.redshifts, rtol=1e-12)
    assert (actual.cell_size_mpc, actual.cosmology) == (143.35 / 16, lightcone.cosmology)
    assert actual.metadata["simulation"]["seed"] == 1


def test_stored_observation_retains_settings(lightcone):
    observed = eorlab.load(STORED_DIRECTORY / "observation.h5")
    assert (observed.fingerprint, recorded(observed).hours) == (EXPECTED["observation"], 500)
    reobserved = eorlab.observe(lightcone, recorded(observed), seed=2)
    np.testing.assert_allclose(reobserved.brightness_temp, observed.brightness_temp, atol=1e-3)


def test_stored_statistics_and_exports_match(lightcone):
    power = eorlab.load_results(STORED_DIRECTORY / "statistics.h5")["eps"].power
    np.testing.assert_allclose(power, eorlab.evolving_power(lightcone, 5).power, rtol=1e-4)
    with np.load(STORED_DIRECTORY / "statistics.npz") as arrays:
        np.testing.assert_array_equal(arrays["eps/power"], power)
    table = pd.read_csv(STORED_DIRECTORY / "statistics.csv").query("result == 'eps'")
    np.testing.assert_allclose(table["power [mK^2 Mpc^3]"][: power.size], power.values.ravel(), rtol=1e-5)


def test_stored_ensemble_can_be_extended(stored_copy, lightcone):
    settings = eorlab.SynthesisSettings(preset="paper", iterations=5, threads=1)
    steps = eorlab.synthesise_ensemble(lightcone, stored_copy / "realisations", 3, settings)
    assert [step.written.name for step in steps if step.written] == ["realisation-002.h5"]
    fingerprints = [
        eorlab.load(stored_copy / "realisations" / f"realisation-00{index}.h5").fingerprint for index in (0, 1)
    ]
    assert fingerprints == EXPECTED["realisations"]


def test_stored_validation_and_forecast_load():
    scorecard = eorlab.load_results(STORED_DIRECTORY / "validation.h5")["scorecard"]
    np.testing.assert_array_equal(scorecard.error, EXPECTED["validation"])
    widths = eorlab.load_results(STORED_DIRECTORY / "forecast.h5")["forecast"]["width"]
    np.testing.assert_array_equal(widths.values.ravel(), EXPECTED["widths"])


def test_stored_campaign_and_emulator_load():
    campaign, emulator = (
        eorlab.Campaign.load(STORED_DIRECTORY / "campaign"),
        eorlab.Emulator.load(STORED_DIRECTORY / "emulator.h5"),
    )
    assert campaign.fingerprint == EXPECTED["campaign"]
    np.testing.assert_allclose(emulator["eps"](campaign.runs.point.values[:1])[0], EXPECTED["prediction"], rtol=1e-4)


def test_unfinished_campaign_resumes(stored_copy, tmp_path):
    write_suite(tmp_path)
    source = eorlab.OwnLightcones(tmp_path, tmp_path / "table.csv")
    settings = eorlab.SummarySettings(bins=4, redshift_bins=2, layouts="none")
    steps = eorlab.run_campaign(stored_copy / "unfinished-campaign", source, settings, workers=0)
    assert next(steps).done > 0
    np.testing.assert_allclose(eorlab.finish(steps).runs.signal.values.sum(1), EXPECTED["own_signal"], rtol=1e-4)


def test_training_accepts_stored_checkpoint_and_restarts(stored_copy):
    settings, output_path = eorlab.TrainSettings(epochs=400, statistics="eps"), stored_copy / "unfinished-emulator.h5"
    assert eorlab.load_results(f"{output_path}.checkpoint")["descent"].attrs["epoch"] == 25
    assert (
        eorlab.finish(eorlab.train(eorlab.Campaign.load(STORED_DIRECTORY / "campaign"), settings, output_path))[
            "eps"
        ].r2
        > 0.5
    )
    assert not Path(f"{output_path}.checkpoint").exists()


def test_stored_chain_loads_and_unfinished_chain_resumes(stored_copy, lightcone):
    chain, output_path = eorlab.load_posterior(STORED_DIRECTORY / "chain.h5"), stored_copy / "unfinished-chain.h5"
    np.testing.assert_array_equal(chain["median"], EXPECTED["median"])
    completed_steps = len(eorlab.load_results(f"{output_path}.checkpoint")["chain"].shares)
    resumed = eorlab.infer(
        lightcone, eorlab.Emulator.load(STORED_DIRECTORY / "emulator.h5"), out=output_path, walkers=8, steps=120
    )
    assert "no calibration" in resumed.warnings[-1]
    assert 0 < completed_steps < resumed.sizes["draw"] == 120
    np.testing.assert_allclose(resumed.samples[:, :completed_steps], chain.samples[:, :completed_steps], rtol=1e-5)


@pytest.mark.parametrize("path", RESULT_PATHS, ids=lambda path: str(path.relative_to(STORED_DIRECTORY)))
def test_load_results_accepts_stored_version_and_rejects_newer(path, tmp_path):
    kind = eorlab.load_results(path).attrs["eorlab_format"]
    save_results(tmp_path / "newer.h5", {}, StoredFormat(kind, RESULT_VERSIONS[kind] + 1))
    with pytest.raises(eorlab.EorlabError, match=f"{kind} format version .* Upgrade"):
        eorlab.load_results(tmp_path / "newer.h5")


def test_load_results_rejects_unknown_format(tmp_path):
    save_results(tmp_path / "new.h5", {}, StoredFormat("horoscope", 1))
    with pytest.raises(eorlab.EorlabError, match="Upgrade"):
        eorlab.load_results(tmp_path / "new.h5")


def test_result_versions_cover_every_stored_format():
    modules = [import_module(module_info.name) for module_info in pkgutil.walk_packages(eorlab.__path__, "eorlab.")]
    formats = {value for module in modules for value in vars(module).values() if isinstance(value, StoredFormat)}
    assert {
        value.kind: value.version for value in formats if value.kind not in ("lightcone", "checkpoint")
    } == RESULT_VERSIONS
