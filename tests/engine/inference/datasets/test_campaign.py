import json
import re
import runpy
import shutil
import subprocess
import time

import numpy as np
import psutil
import pytest
import xarray as xr

import eorlab
from eorlab.inference.datasets.campaign import CAMPAIGN, Campaign, iter_campaign
from eorlab.inference.datasets.simulations import Simulations, create_simulation_settings
from eorlab.inference.datasets.user_lightcones import OwnLightcones
from eorlab.inference.emulator.emulator import EMULATOR, Emulator
from eorlab.inference.emulator.measured_vector import measure_signal
from eorlab.inference.emulator.training import iter_training
from eorlab.inference.forecast import FORECAST, forecast
from eorlab.inference.posterior.chain_summary import CHAIN, load_posterior
from eorlab.inference.settings import DesignSettings, SummarySettings, TrainSettings
from eorlab.io.results import load_results, save_results
from eorlab.io.storage import StoredFormat
from eorlab.runtime.steps import finish
from eorlab.simulation.settings import GridSettings
from lightcones import EORLAB_EXECUTABLE
from paths import REPOSITORY_ROOT, TEST_DATA_DIRECTORY
from small_campaign import GRID, SUMMARY, get_campaign_directory, get_emulator_path, to_cli_options

pytestmark = pytest.mark.slow


def run_and_kill_command(condition, *arguments):
    """Run the command `arguments`, and kill it and its workers once `condition()` is true."""
    process = subprocess.Popen(
        [EORLAB_EXECUTABLE, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while not condition():
        assert process.poll() is None, "the process exited before the condition was true"
        time.sleep(0.005)
    for child in (process, *psutil.Process(process.pid).children(recursive=True)):
        child.kill()
    process.wait()


def test_design_is_latin_hypercube_with_disjoint_mock_seeds():
    campaign = Campaign.load(get_campaign_directory())
    runs = campaign.runs
    design, mocks = runs.isel(run=~runs.mock), runs.isel(run=runs.mock)
    strata = (100 * campaign.setup.prior.to_unit_cube(np.unique(design.point, axis=0))).astype(int)
    np.testing.assert_array_equal(np.sort(strata, 0), np.tile(np.arange(100), (3, 1)).T)
    assert [len({*part.seed.values}) for part in (design, mocks, runs)] == [20, 200, 220]


@pytest.mark.parametrize("hours", [1000, 104])
def test_stored_terms_sum_to_observed_data_vector(hours):
    campaign = Campaign.load(get_campaign_directory())
    run, level = campaign.runs.isel(run=-1, array=0), 1000 / hours
    lightcone = eorlab.simulate(create_simulation_settings(GridSettings(**GRID), run.point.values), int(run.seed))
    measured = measure_signal(eorlab.observe(lightcone, seed=int(run.seed), hours=hours), campaign.setup)
    assert measured.noise.level == pytest.approx(level)
    expected = run.signal + level**0.5 * run.cross + level * run.noise
    np.testing.assert_allclose(measured.vector, expected, rtol=1e-3, atol=1e-5 * float(abs(expected).max()))


def test_killed_campaign_resumes_identically_and_rejects_changed_settings(run_cli, tmp_path):
    design = GRID | {"points": 10, "repeats": 2, "mock_seeds": 40}
    options = [*to_cli_options(design | SUMMARY), "--out", tmp_path / "a"]
    run_and_kill_command(lambda: any(tmp_path.glob("a/part-*")), "campaign", *options, "--workers", 1)
    assert "not finished" in run_cli("train", tmp_path / "a", "--out", tmp_path / "e.h5").err
    assert "differs in seed" in run_cli("campaign", *options, "--seed", 1).err
    source, summary = Simulations(DesignSettings(**design)), SummarySettings(**SUMMARY)
    resumed = iter_campaign(tmp_path / "a", source, summary, workers=0)
    assert next(resumed).done > 0
    xr.testing.assert_allclose(
        finish(resumed).runs, finish(iter_campaign(tmp_path / "b", source, summary, workers=0)).runs
    )
    assert {path.name for path in (tmp_path / "a").glob("[!.]*")} == {"plan.h5", "campaign.h5"}
    assert run_cli("campaign", *options).code == 0


def test_campaign_exceeding_memory_is_rejected_before_writing(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("EORLAB_MEMORY_GB", "64")
    result = run_cli("campaign", "--out", tmp_path / "c", "--points", 100_000, "--repeats", 1000)
    assert "A campaign of 100,012,000 lightcones needs about" in result.err
    assert (result.code, list(tmp_path.iterdir())) == (1, [])


def test_concurrent_campaign_in_locked_directory_is_rejected(tmp_path):
    source = Simulations(DesignSettings(**GRID, points=10, repeats=1, mock_seeds=12))
    first, second = (iter_campaign(tmp_path, source, SummarySettings(**SUMMARY), workers=0) for _ in range(2))
    next(first)
    with pytest.raises(eorlab.EorlabError, match="Another eorlab command"):
        next(second)
    assert finish(first).runs.sizes["run"] == source.runs


def test_documented_campaign_example_runs_as_script(tmp_path, monkeypatch, capsys):
    docs = (REPOSITORY_ROOT / "docs" / "emulators.md").read_text()
    (example,) = (block for block in re.findall(r"```python\n(.*?)```", docs, re.DOTALL) if "run_campaign" in block)
    reduced_example = example.replace("cells=32", "cells=16").replace("points=100", "points=20").replace("=100", "=20")
    reduced_example = reduced_example.replace("Simulations(design)", "Simulations(design), workers=0")
    (tmp_path / "example.py").write_text(reduced_example.replace('load("small.h5"))', 'load("small.h5"), steps=200)'))
    monkeypatch.chdir(tmp_path)
    runpy.run_path("example.py", run_name="__main__")
    assert "n_ion" in capsys.readouterr().out


def test_campaign_runs_on_external_scheduler(run_cli, tmp_path):
    from distributed import LocalCluster

    options = to_cli_options(GRID | SUMMARY | {"points": 10, "repeats": 1, "mock_seeds": 12})
    with LocalCluster(1, 1, False, host="127.0.0.1", protocol="tcp", dashboard_address="127.0.0.1:0") as cluster:
        result = run_cli("campaign", "--out", tmp_path, *options, "--scheduler", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks >= 3
    assert "106 lightcones, 96 of them mocks" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "not a campaign"),
        (("--n-ion-range", 20, 20), "range of n_ion is empty"),
        (("--m-min-range", 10, 30), "--m-min must be"),
        (("--lightcones", "."), "need a table"),
    ],
)
def test_invalid_campaign_does_not_modify_directory(run_cli, tmp_path, options, message):
    (tmp_path / "thesis.tex").write_text("mine")
    assert message in run_cli("campaign", "--out", tmp_path, *to_cli_options(GRID | SUMMARY), *options).err
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_loaded_emulator_predicts_mock_spectra():
    emulator, runs = Emulator.load(get_emulator_path()), Campaign.load(get_campaign_directory()).runs
    mocks = runs.isel(run=runs.mock)
    for model in emulator.statistics.values():
        assert [len(biases) for biases in model.network.biases[:-1]] == [25, 25]
        assert model.r2 > 0.98
        assert model.error < 0.03
        ratios = mocks.signal.values[:, model.positions] / model(mocks.point.values)
        np.testing.assert_allclose(ratios.mean(0), 1, atol=0.02)


def test_killed_training_resumes_to_identical_emulator(run_cli, tmp_path):
    options = get_campaign_directory(), "--out", tmp_path / "e.h5", "--statistics", "eps"
    run_and_kill_command((tmp_path / "e.h5.checkpoint").exists, "train", *options, "--epochs", 500)
    assert not (tmp_path / "e.h5").exists()
    assert "differs in epochs" in run_cli("train", *options, "--epochs", 400).err
    resumed = iter_training(
        Campaign.load(get_campaign_directory()), TrainSettings(epochs=500, statistics="eps"), options[2]
    )
    assert next(resumed).done > 25
    centre = np.array([[2e9, 23.0, 20.0]])
    np.testing.assert_allclose(finish(resumed)["eps"](centre), Emulator.load(get_emulator_path())["eps"](centre), 1e-3)
    assert not (tmp_path / "e.h5.checkpoint").exists()
    assert "already exists" in run_cli("train", *options).err


def test_killed_chain_resumes_to_identical_samples(run_cli, tmp_path):
    lightcone = eorlab.simulate(**GRID)
    eorlab.save(lightcone, tmp_path / "cone.h5")
    options = tmp_path / "cone.h5", "--emulator", get_emulator_path(), "--out", tmp_path / "chain.h5"
    run_and_kill_command((tmp_path / "chain.h5.checkpoint").exists, "infer", *options, "--steps", 100_000)
    assert not (tmp_path / "chain.h5").exists()
    assert "differs in seed" in run_cli("infer", *options, "--seed", 1).err
    assert run_cli("infer", *options, "--steps", 400).code == 0
    uninterrupted = eorlab.infer(lightcone, Emulator.load(get_emulator_path()), steps=400)
    xr.testing.assert_allclose(load_posterior(tmp_path / "chain.h5").samples, uninterrupted.samples)
    assert not (tmp_path / "chain.h5.checkpoint").exists()


def create_gaussian_lightcone(amplitude, slope, seed):
    """Return a Gaussian random field with power amplitude² (k / 0.5)^slope."""
    k = 2 * np.pi * np.sqrt(sum(axis**2 for axis in np.ix_(*[np.fft.fftfreq(16, 4.0)] * 3))).clip(1e-3)
    white_noise = np.fft.fftn(np.random.default_rng(seed).normal(size=k.shape))
    return eorlab.Lightcone.from_box(np.fft.ifftn(white_noise * amplitude * (k / 0.5) ** (slope / 2)).real, 4.0, 8.0)


@pytest.fixture(scope="module")
def lightcone_suite(tmp_path_factory):
    """The directory and table rows of 40 models with one seed and 30 realisations of another model."""
    directory, rng = tmp_path_factory.mktemp("suite"), np.random.default_rng(0)
    models = [(*np.round(rng.uniform((10, -2), (20, 0)), 2), 0) for _ in range(40)]
    rows = [
        (f"run{index}.h5", *model) for index, model in enumerate([*models, *((15.0, -1.0, n) for n in range(1, 31))])
    ]
    for name, *model in rows:
        eorlab.save(create_gaussian_lightcone(*model), directory / name)
    return directory, rows


def format_table(rows, header="file,amplitude [mK],slope,seed"):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def test_emulator_of_lightcone_suite_recovers_table_parameters(run_cli, lightcone_suite, tmp_path):
    directory, rows = lightcone_suite
    (tmp_path / "table.csv").write_text(format_table(rows))
    options = "--table", tmp_path / "table.csv", "--lightcones", directory, "--workers", 0, "--layouts", "none"
    assert run_cli("campaign", "--out", tmp_path / "c", *options, "--redshift-bins", 2).code == 0
    trained = run_cli("train", tmp_path / "c", "--out", tmp_path / "e.h5", "--epochs", 400, "--statistics", "eps")
    assert "R²" in trained.out
    eorlab.save(create_gaussian_lightcone(17, -0.6, 99), tmp_path / "new.h5")
    result = json.loads(
        run_cli("infer", tmp_path / "new.h5", "--emulator", tmp_path / "e.h5", "--steps", 500, "--json").out
    )
    for name, truth, max_width in (("amplitude", 17, 2), ("slope", -0.6, 0.6)):
        low, high = result[name]["interval_95"]
        assert low < truth < high < low + max_width
    assert "coverage_68" not in finish(forecast(Emulator.load(tmp_path / "e.h5")))
    (tmp_path / "table.csv").write_text(format_table(rows[1:]))
    assert "differs in table" in run_cli("campaign", "--out", tmp_path / "c", *options, "--redshift-bins", 2).err


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace(",", ";").replace(".", ",").replace(",h5", ".h5"),
        lambda text: "My 21cmFAST runs\n\n" + text.replace("\n", "\n\n"),
        lambda text: (
            "\ufeff"
            + text.replace("file,amplitude [mK],slope,seed", "File,Amplitude [mK],SLOPE,Seed").replace("\n", "\r\n")
        ),
        lambda text: "\n".join(
            f"{index or 'Run'}\t{line}\t{(index and 128) or 'cells'}"
            for index, line in enumerate(text.replace(",", "\t").split("\n"))
        ),
        lambda text: "\n".join([text.split("\n")[0], *text.split("\n")[:0:-1]]),
    ],
    ids=["semicolons", "title and blank rows", "Windows and other case", "counter and constant", "reversed rows"],
)
def test_table_format_variants_have_same_identity(lightcone_suite, tmp_path, reformat):
    directory, rows = lightcone_suite
    (tmp_path / "clean.csv").write_text(format_table(rows))
    (tmp_path / "saved.csv").write_text(reformat(format_table(rows)), "utf-8", newline="")
    assert (
        OwnLightcones(directory, tmp_path / "saved.csv").identity
        == OwnLightcones(directory, tmp_path / "clean.csv").identity
    )


@pytest.mark.parametrize(
    ("create_table", "message"),
    [
        (lambda rows: format_table(rows, "cube,amplitude,slope,seed"), "no column named file"),
        (lambda rows: format_table(rows, "file,amplitude,chain,seed"), "cannot be called 'chain'"),
        (lambda rows: format_table([*rows, ("gone.h5", 1, 1, 1)]), "Line 72 .* not a file"),
        (lambda rows: format_table([*rows, rows[0]]), "List each lightcone once"),
        (lambda rows: format_table([("run0.h5", "", 1, 1), *rows[1:]]), "Line 2 .* nothing under 'amplitude'"),
        (lambda rows: format_table(rows[:5]), "5 different sets"),
        (lambda rows: format_table(rows[:40]), "too few independent realisations"),
    ],
)
def test_invalid_table_raises_descriptive_error(lightcone_suite, tmp_path, create_table, message):
    (tmp_path / "table.csv").write_text(create_table(lightcone_suite[1]))
    with pytest.raises(eorlab.EorlabError, match=message):
        OwnLightcones(lightcone_suite[0], tmp_path / "table.csv")


def test_suite_with_flagged_first_channel_is_trimmed_and_fitted(lightcone_suite, tmp_path):
    def create_flagged_lightcone(*model):
        lightcone = create_gaussian_lightcone(*model)
        return lightcone.replace(brightness_temp=lightcone.brightness_temp * (np.arange(16) > 0))

    for name, *model in lightcone_suite[1]:
        eorlab.save(create_flagged_lightcone(*model), tmp_path / name)
    (tmp_path / "table.csv").write_text(format_table(lightcone_suite[1]))
    source, summary = OwnLightcones(tmp_path, tmp_path / "table.csv"), SummarySettings(layouts="none", redshift_bins=2)
    campaign = finish(iter_campaign(tmp_path / "c", source, summary, workers=0))
    emulator = finish(iter_training(campaign, TrainSettings(epochs=400, statistics="eps")))
    assert len(emulator.setup.redshifts) == 15
    posterior = eorlab.infer(create_flagged_lightcone(17, -0.6, 99), emulator, steps=300)
    np.testing.assert_allclose(posterior["median"], [17, -0.6], atol=0.5)
    with pytest.raises(eorlab.EorlabError, match="without gaps"):
        eorlab.infer(create_flagged_lightcone(17, -0.6, 99).with_flags([7]), emulator)


def test_grid_mismatch_error_names_lightcone(lightcone_suite, tmp_path):
    directory = shutil.copytree(lightcone_suite[0], tmp_path / "cones")
    eorlab.save(eorlab.simulate(**GRID), directory / "run1.h5", overwrite=True)
    (directory / "table.csv").write_text(format_table(lightcone_suite[1]))
    with pytest.raises(eorlab.EorlabError, match=r"run1\.h5 has 16 × 16 × 16 cells of 8\.959 Mpc"):
        finish(iter_campaign(tmp_path / "c", OwnLightcones(directory, directory / "table.csv"), workers=0))


def test_version_1_campaign_emulator_and_chain_load():
    campaign, emulator = (
        Campaign.load(TEST_DATA_DIRECTORY / "campaign-1.h5"),
        Emulator.load(TEST_DATA_DIRECTORY / "emulator-1.h5"),
    )
    assert campaign.setup.prior.names == emulator.setup.prior.names == ("m_min", "n_ion", "r_mfp")
    design = campaign.runs.isel(run=0)
    predicted = emulator["eps"](design.point.values[None])[0]
    np.testing.assert_allclose(predicted, design.signal[emulator["eps"].positions], rtol=1.5)
    assert emulator.grid is None
    with pytest.raises(eorlab.EorlabError, match="different models of eorlab's simulator"):
        eorlab.infer(eorlab.simulate(**GRID), emulator)
    assert finish(iter_training(campaign, TrainSettings(epochs=200, statistics="eps")))["eps"].r2 > 0.5
    chain = load_posterior(TEST_DATA_DIRECTORY / "chain-1.h5")
    assert chain.samples.shape == (8, 20, 3)
    assert ((chain.prior_low < chain["median"]) & (chain["median"] < chain.prior_high)).all()


@pytest.mark.parametrize(
    ("file_format", "read"),
    [
        (CAMPAIGN, Campaign.load),
        (EMULATOR, Emulator.load),
        (CHAIN, load_posterior),
        (FORECAST, lambda p: load_results(p, FORECAST)),
    ],
)
def test_newer_wrong_kind_and_truncated_files_are_rejected(tmp_path, file_format, read):
    save_results(tmp_path / "newer.h5", {}, StoredFormat(file_format.kind, file_format.version + 1))
    (tmp_path / "cut.h5").write_bytes((TEST_DATA_DIRECTORY / "chain-1.h5").read_bytes()[:3000])
    for path, message in (
        (tmp_path / "newer.h5", "Upgrade"),
        (TEST_DATA_DIRECTORY / "lightcone-1.h5", "Give an"),
        (tmp_path / "cut.h5", "truncated"),
    ):
        with pytest.raises(eorlab.EorlabError, match=message):
            read(path)
