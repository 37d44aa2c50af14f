"""`Synthesis`: seeds, steps, settings and memory."""

import gc
from itertools import islice

import numpy as np
import psutil
import pytest
import torch

import eorlab
from lightcones import create_white_noise, load_demo_cutout
from small_syntheses import SMALL_SHAPE, create_run, synthesise_cube

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("preset", ["default", "preview", "paper"])
def test_cube_depends_on_seed_and_not_on_global_rng(preset):
    lightcone = load_demo_cutout(SMALL_SHAPE)
    torch.manual_seed(1)
    first = synthesise_cube(lightcone, preset=preset, seed=5)
    torch.manual_seed(2)
    assert np.array_equal(first, synthesise_cube(lightcone, preset=preset, seed=5))
    assert not np.array_equal(first, synthesise_cube(lightcone, preset=preset, seed=6))
    assert first.shape == SMALL_SHAPE


def test_shared_fit_matches_independent_fit():
    lightcone = load_demo_cutout(SMALL_SHAPE)
    fitted_run = create_run(lightcone)
    assert {step.stage for step in fitted_run.fit()} == {"learning"}
    run = fitted_run.with_seed(4)
    assert "learning" not in {step.stage for step in run.steps()}
    assert np.array_equal(run.result().brightness_temp, synthesise_cube(lightcone, seed=4))


def test_with_seed_skips_memory_check(monkeypatch):
    run = create_run(load_demo_cutout(SMALL_SHAPE))
    monkeypatch.setenv("EORLAB_MEMORY_GB", "0")
    assert run.with_seed(3).settings.seed == 3


def test_steps_report_only_losses_as_terms():
    steps = list(create_run(load_demo_cutout(SMALL_SHAPE), preset="preview", iterations=5).steps())
    assert all(step.loss == sum(step.terms.values()) for step in steps)
    assert {step.stage for step in steps if step.terms} == {"outlining", "learning"}


def test_result_raises_before_final_step():
    run = create_run(load_demo_cutout(SMALL_SHAPE))
    assert [step.done for step in islice(run.steps(), 2)] == [1, 2]
    with pytest.raises(eorlab.EorlabError, match="step 2 of 10"):
        run.result()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "best"}, "one of default, preview, paper"),
        ({"seed": -1}, "`seed` must be a whole number at least 0"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"iteration": 5}, "no setting 'iteration'"),
    ],
)
def test_invalid_setting_error_names_setting(settings, message):
    with pytest.raises(eorlab.EorlabError, match=message):
        eorlab.synthesise(create_white_noise(SMALL_SHAPE), **settings)


def test_cube_over_memory_budget_is_rejected_with_estimate(monkeypatch):
    lightcone = create_white_noise((64, 64, 64))
    monkeypatch.setenv("EORLAB_MEMORY_GB", "0.05")
    with pytest.raises(eorlab.EorlabError, match=r"needs about 0\.\d+ GB and 0.05 GB is available. Crop"):
        create_run(lightcone)


def test_memory_does_not_grow_over_twenty_syntheses():
    lightcone, rss_bytes = load_demo_cutout((24, 24, 24)), []
    for seed in range(20):
        synthesise_cube(lightcone, seed=seed, iterations=5)
        gc.collect()
        rss_bytes.append(psutil.Process().memory_info().rss)
    assert rss_bytes[-1] - rss_bytes[4] < 30e6
