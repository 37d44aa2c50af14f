"""`eorlab synth`."""

import numpy as np
import pytest

import eorlab


@pytest.mark.parametrize(
    ("cube", "message"),
    [
        (np.full((16, 16, 16), 3.0), "is constant"),
        (np.ones((16, 16, 1)) * np.arange(16), "is constant"),
        (np.random.default_rng(0).normal(size=(8, 8, 32)), "too small for the wavelets"),
        (np.where(np.eye(16)[..., None] * np.eye(16)[3], np.nan, 1.0), "16 voxels that are NaN, in channel 3"),
    ],
)
def test_synth_reports_invalid_cube_and_writes_no_output(cube, message, run_cli, tmp_path):
    eorlab.save(eorlab.Lightcone.from_box(cube, 2.0, 8.0), tmp_path / "bad.h5")
    result = run_cli("synth", tmp_path / "bad.h5", "--out", tmp_path / "out")
    assert result.code == 1
    assert message in result.err
    assert not (tmp_path / "out").exists()
