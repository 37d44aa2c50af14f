"""The pretrained emulator."""

import json

import numpy as np
import pytest
from scipy import stats

from eorlab.inference.emulator.emulator import PRETRAINED_EMULATOR_PATH, shipped_emulator
from eorlab.inference.forecast import forecast, load_precomputed_forecast
from eorlab.inference.settings import ForecastSettings
from eorlab.inference.summaries.protocol import SPECTRA
from eorlab.runtime.steps import finish

pytestmark = pytest.mark.slow


def test_pretrained_emulator_meets_accuracy_targets_and_matches_simulator():
    emulator = shipped_emulator()
    assert PRETRAINED_EMULATOR_PATH.stat().st_size < 10e6
    assert list(emulator.statistics) == list(SPECTRA)
    for name in ("eps", "sps", "cps"):
        assert emulator[name].r2 > 0.99
        assert emulator[name].error < 0.015
    published = load_precomputed_forecast()
    assert json.loads(published.settings)["emulator"] == emulator.fingerprint
    calibrated = published.sel(likelihood="calibrated", statistic=["eps", "sps", "cps"])
    assert published.sizes["mock"] >= 200
    assert (abs(calibrated.coverage_68.mean("parameter") - 68) <= 7).all()
    assert (calibrated.coverage_95.mean("parameter") >= 91).all()
    assert (calibrated.coverage_68 >= 57).all()
    # If this fails, the simulator, the telescope or an estimator has changed, and the assets must be regenerated.
    recomputed = finish(forecast(settings=ForecastSettings(mocks=2), workers=0))
    np.testing.assert_allclose(recomputed["rank"], published["rank"][:2], atol=0.1)
    recomputed_p_values = recomputed.p_value.sel(likelihood="calibrated")
    np.testing.assert_allclose(recomputed_p_values, published.p_value.sel(likelihood="calibrated")[:2], atol=0.05)
    for model in emulator.statistics.values():
        for p_values in model.calibration.p_value.values:
            assert stats.kstest(p_values, "uniform").pvalue > 0.05
        assert np.mean(model.calibration.p_value < 1e-3) <= 0.005
