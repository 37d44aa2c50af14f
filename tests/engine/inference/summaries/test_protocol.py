"""Summaries, from their definition to a fit."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import eorlab
from binary_simulator import simulate_binary_field
from eorlab.inference.summaries import kinds
from eorlab.inference.summaries.chunked_cube import ChunkedCube
from eorlab.inference.summaries.protocol import list_summary_names, measure_summaries

pytestmark = pytest.mark.slow


NEW_SUMMARY = """
import numpy as np

def measure(view):
    field, variance = view.standardised(0)
    return np.column_stack([np.log(variance), (field > 0).mean((1, 2, 3))])
"""


def test_white_noise_summaries_match_analytic_values():
    cubes = 3 * np.random.default_rng(0).standard_normal((2, 32, 32, 32), np.float32)
    actual = measure_summaries(list_summary_names(), ChunkedCube(cubes, (6.0, 6.0, 6.0)))
    assert np.exp(actual["power"]).mean() == pytest.approx(9, rel=0.05)
    np.testing.assert_allclose(
        actual["moments"][:, :4].mean(0), [np.log(9), 0, np.log(3.1), (2 / np.pi) ** 0.5], atol=0.04
    )
    np.testing.assert_allclose(
        actual["minkowski"][0, 1:8] * (32 / 31) ** 2, stats.norm.sf(np.linspace(-1.8, 1.8, 7)), atol=0.01
    )
    assert actual["scattering"][:, 9:18].mean() == pytest.approx(np.pi**0.5 / 2, abs=0.02)


def test_summary_plugin_works_in_campaign_train_infer_and_forecast(run_cli, tmp_path, monkeypatch):
    (tmp_path / "bright_share.py").write_text(NEW_SUMMARY)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    campaign, emulator = tmp_path / "campaign", tmp_path / "emulator.h5"
    design = (
        "--simulator",
        "binary_simulator:simulate_binary_field",
        "--range",
        "filled=0.05:0.95",
        "--points",
        150,
        "--workers",
        0,
    )
    assert (
        run_cli(
            "campaign", "--out", campaign, *design, "--summaries", "bright_share,moments", "--summary-hours", 1000
        ).code
        == 0
    )
    assert (
        run_cli("train", campaign, "--out", emulator, "--statistics", "moments+bright_share", "--epochs", 200).code == 0
    )
    eorlab.save(simulate_binary_field(1, 0.8), tmp_path / "cone.h5")
    options = "infer", tmp_path / "cone.h5", "--emulator", emulator, "--steps", 200, "--json"
    clean, noisy = (
        json.loads(run_cli(*options, *extra_options).out)["filled"] for extra_options in ((), ("--hours", 1000))
    )
    assert clean["median"] == pytest.approx(0.8, abs=0.08)
    assert noisy["interval_95"][0] < clean["interval_95"][0] < 0.8 < noisy["interval_95"][1]
    assert "--summary-hours" in run_cli(*options, "--hours", 10).err
    assert "has no power" in run_cli(*options, "--statistic", "power").err
    assert "bright_share + moments" in run_cli("forecast", "--emulator", emulator).out
    with pytest.raises(eorlab.EorlabError, match="outside the model"):
        eorlab.infer(
            simulate_binary_field(1, 0.8).replace(brightness_temp=simulate_binary_field(1, 0.8).brightness_temp / 1000),
            eorlab.Emulator.load(emulator),
        )


def test_derived_column_is_inferred_with_parameters(tmp_path):
    probabilities = np.linspace(0.1, 0.9, 60)
    for seed, filled in enumerate(probabilities):
        eorlab.save(simulate_binary_field(seed, filled), tmp_path / f"{seed}.h5")
    rows = {
        "file": [f"{seed}.h5" for seed in range(60)],
        "seed": range(60),
        "filled": probabilities,
        "dark": 1 - probabilities,
    }
    pd.DataFrame(rows).to_csv(tmp_path / "table.csv", index=False)
    source = eorlab.OwnLightcones(tmp_path, tmp_path / "table.csv", derived=["dark"])
    summary_settings = eorlab.SummarySettings(layouts="none", summaries="moments", bins=4, redshift_bins=1)
    campaign = eorlab.finish(eorlab.run_campaign(tmp_path / "campaign", source, summary_settings, workers=0))
    emulator = eorlab.finish(eorlab.train(campaign, eorlab.TrainSettings(statistics="moments", epochs=200)))
    posterior = eorlab.infer(simulate_binary_field(100, 0.3), emulator, steps=200, out=tmp_path / "chain.h5")
    assert posterior.parameter.values.tolist() == ["filled"]
    loaded = eorlab.load_posterior(tmp_path / "chain.h5")
    assert loaded.derived_median.sel(derived="dark") == pytest.approx(0.7, abs=0.08)


@pytest.mark.parametrize("name", list_summary_names())
def test_summary_of_a_chunk_does_not_depend_on_the_other_chunks(name):
    cubes = (np.random.default_rng(0).lognormal(size=(3, 16, 16, 12)) * [[[[1]]], [[[5]]], [[[0.1]]]]).astype("f4")
    together, alone = (measure_summaries([name], ChunkedCube(part, (6.0,) * 3))[name] for part in (cubes, cubes[1:2]))
    np.testing.assert_allclose(together[1:2], alone, 1e-4, 1e-5)
