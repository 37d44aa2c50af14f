"""Forecasts and their coverage."""

import pytest

from eorlab.inference.forecast import FORECAST
from eorlab.io.results import load_results
from small_campaign import get_emulator_path

pytestmark = pytest.mark.slow


def test_small_campaign_forecast_has_nominal_coverage(run_cli, tmp_path):
    options = "--emulator", get_emulator_path(), "--mocks", 60, "--workers", 0, "--out", tmp_path / "forecast.h5"
    assert "diagonal likelihood" in run_cli("forecast", *options).out
    result = load_results(tmp_path / "forecast.h5", FORECAST)["forecast"].to_dataset()
    calibrated = result.sel(likelihood="calibrated")
    assert 61 <= calibrated.coverage_68.mean() <= 75
    assert calibrated.coverage_95.mean() >= 91
    assert (abs(calibrated.coverage_68.mean("parameter") - 68) < 15).all()
    assert (
        calibrated.width.sel(case="104 h", parameter="n_ion") > calibrated.width.sel(case="no noise", parameter="n_ion")
    ).all()
