"""Splitting a measurement into overlapping bands."""

import eorlab
from eorlab.recovery import bands
from eorlab.recovery.scores import compute_correlation


def test_multi_band_recovery_matches_single_band(observation, result, monkeypatch):
    monkeypatch.setattr(bands, "MAX_BAND_LENGTH_MPC", 100)
    multi_band = eorlab.recover(observation)
    assert compute_correlation(multi_band.signal.values, result.signal.values) > 0.93
    assert (abs(multi_band.power - result.power) < 3 * multi_band.power_error)[result.measured.values].all()
