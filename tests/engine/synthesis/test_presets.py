"""The allocation of steps to stages."""

import pytest

from eorlab.synthesis.presets import allocate_steps


@pytest.mark.parametrize("total", [5, 6, 17, 400, 9999])
@pytest.mark.parametrize("preset", ["default", "preview", "paper"])
def test_allocate_steps_assigns_at_least_one_step_per_stage(preset, total):
    steps = allocate_steps(preset, total)
    assert sum(steps.values()) == total
    assert min(steps.values()) >= 1
