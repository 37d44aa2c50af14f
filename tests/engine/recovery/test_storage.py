"""Stored results of `recover`."""

import pytest

import eorlab
from paths import TEST_DATA_DIRECTORY


def test_stored_recovery_version_1_loads():
    stored = eorlab.load_results(TEST_DATA_DIRECTORY / "recovery-1.h5")
    assert stored["signal"].shape == (16, 16, 16) and float(stored["power"][1]) == pytest.approx(37446.9, rel=1e-5)
