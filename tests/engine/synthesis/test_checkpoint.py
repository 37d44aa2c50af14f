"""Saving and resuming a synthesis."""

import numpy as np
import pytest

import eorlab
from lightcones import create_white_noise, load_demo_cutout
from small_syntheses import SMALL_SHAPE, create_run, synthesise_cube


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_checkpoint_after_any_step_resumes_to_identical_cube(preset, tmp_path):
    lightcone, path = load_demo_cutout(SMALL_SHAPE), tmp_path / "run.checkpoint"
    run = create_run(lightcone, preset=preset, seed=3)
    while not run.finished:
        next(run.steps())
        assert np.isfinite(run.snapshot()).all()
        run.save_checkpoint(path, overwrite=True)
        run = eorlab.Synthesis.resume(lightcone, path, "cpu")
    assert np.array_equal(run.result().brightness_temp, synthesise_cube(lightcone, preset=preset, seed=3))


def test_invalid_checkpoints_are_rejected(tmp_path):
    lightcone, path = load_demo_cutout(SMALL_SHAPE), tmp_path / "run.npz"
    create_run(lightcone).save_checkpoint(path)
    with pytest.raises(eorlab.EorlabError, match="already exists"):
        create_run(lightcone).save_checkpoint(path)
    with pytest.raises(eorlab.EorlabError, match="another target"):
        eorlab.Synthesis.resume(create_white_noise(SMALL_SHAPE), path)
    np.savez(
        tmp_path / "newer.npz",
        header=str(np.load(path)["header"]).replace('"format_version": 4', '"format_version": 5'),
    )
    with pytest.raises(eorlab.EorlabError, match="Upgrade eorlab"):
        eorlab.Synthesis.resume(lightcone, tmp_path / "newer.npz")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(eorlab.EorlabError, match="damaged"):
        eorlab.Synthesis.resume(lightcone, path)
