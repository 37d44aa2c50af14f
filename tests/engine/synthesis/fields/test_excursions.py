"""Differentiable Minkowski functionals."""

import pytest
import torch

from eorlab.synthesis.fields.excursions import ExcursionSets
from synthesis_fields import CPU


def test_excursion_sets_return_area_perimeter_and_euler_number():
    cube = torch.full((8, 8, 8), 0.0)
    cube[2, 1:6, 1:4], cube[2, 3, 2] = 0.9, 0  # a plate of 5 × 3 with a hole in it
    cube[5, 5, 5] = 0.6
    above_0, above_1 = ExcursionSets(cube.shape, [True] * 3, CPU)(cube).T[[20, 10]].tolist()
    # Slicing along y cuts the plate into 4 components, and along x into 6. Each boundary face counts 1/2.
    assert above_1 == [14, (16 + 4) / 2, 14, 0, 4 + 6]
    assert above_0 == [15, (16 + 4 + 4) / 2, 15, 1, 4 + 6 + 2]


def test_perimeter_excludes_non_periodic_boundary():
    cube = torch.zeros(8, 8, 8)
    cube[4:] = 0.9  # the only downward step is at the periodic boundary
    periodic, non_periodic = (
        ExcursionSets(cube.shape, [is_periodic, True, True], CPU)(cube)[2, 20] for is_periodic in (True, False)
    )
    assert (periodic, non_periodic) == (64, 0)


def test_excursion_set_gradient_matches_finite_difference():
    cube = torch.rand(6, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    functionals, direction = (
        ExcursionSets(cube.shape, [False, True, True], CPU),
        torch.linspace(-1, 1, 5 * 41).view(5, 41),
    )
    (gradient,) = torch.autograd.grad((functionals(cube) * direction).sum(), cube)
    step = 1e-4 * cube.detach().sin()
    difference = ((functionals(cube + step) - functionals(cube - step)) * direction).sum() / 2
    assert difference.item() == pytest.approx((gradient * step).sum().item(), rel=0.02)
