"""`eorlab validate`."""

import json

import pytest

import eorlab
from eorlab.io.results import load_results
from eorlab.validation.ensemble import VALIDATION_FORMAT

pytestmark = pytest.mark.slow


def test_validate_command_rejects_input_file_as_output(run_cli, data_directory):
    for output_name in ("target.h5", "out/realisation-001.h5"):
        result = run_cli(
            "validate",
            data_directory / "target.h5",
            data_directory / "out",
            "--out",
            data_directory / output_name,
            "--overwrite",
        )
        assert "is an input" in result.err
        assert eorlab.load(data_directory / output_name).shape == (32, 32, 40)


def test_validate_command_prints_and_saves_scorecard(run_cli, data_directory):
    arguments = ("validate", data_directory / "target.h5", data_directory / "out", "--twins", 1)
    result = run_cli(*arguments, "--out", data_directory / "card.csv")
    assert "The mean of 2 realisations meets" in result.out
    assert "error [%]" in (data_directory / "card.csv").read_text()
    scores = json.loads(
        run_cli(*arguments, "--json", "--overlay", data_directory, "--out", data_directory / "all.h5").out
    )["scores"]
    saved = load_results(data_directory / "all.h5", VALIDATION_FORMAT)
    assert scores["m1_xy"]["error"] == saved["scorecard"].error.sel(score="m1_xy") > 5
    assert (scores["m1_xy"]["passed"], scores["bispectrum"]["passed"]) == (False, None)
    assert list(saved["m1"].other_name.values) == ["target.h5"]
    assert "already exists" in run_cli(*arguments, "--out", data_directory / "all.h5").err


def test_validate_command_names_empty_or_missing_directory(run_cli, data_directory):
    (data_directory / "empty").mkdir()
    for name in ("empty", "missing"):
        result = run_cli("validate", data_directory / "target.h5", data_directory / name)
        assert result.code == 1
        assert name in result.err
