"""The loss terms of the synthesis."""

import numpy as np
import pytest
import torch

from eorlab.synthesis import losses
from eorlab.synthesis.fields.field import Field
from eorlab.synthesis.losses import Objective


def test_local_power_resolves_line_of_sight_variation():
    noise = torch.randn(96, 16, 16, generator=torch.Generator().manual_seed(0))
    evolving = noise * torch.linspace(2, 1, 96)[:, None, None]
    statistic = losses.build_local_power_statistic({"brightness": Field(evolving)}, ["brightness"], 1, 16)
    expected, scaled, flipped = (
        statistic({"brightness": Field(cube)}) for cube in (evolving, 3 * evolving, evolving.flip(0))
    )
    np.testing.assert_allclose(scaled, 3 * expected, rtol=1e-3, atol=1e-4)
    ratios = flipped.sum(1) / expected.sum(1)
    assert ratios[0] < 0.65 < 1.55 < ratios[-1]


def test_fourier_feature_gradient_matches_finite_difference():
    cube, direction = torch.randn(2, 8, 6, 6, generator=torch.Generator().manual_seed(0))
    statistic = losses.build_fourier_feature_statistic({"level": Field(cube)}, ["level"], 4)

    def compute_loss(values):
        return statistic({"level": Field(values)}).double().exp().sum()

    (gradient,) = torch.autograd.grad(compute_loss(cube.requires_grad_()), cube)
    difference = (compute_loss(cube + 1e-3 * direction) - compute_loss(cube - 1e-3 * direction)) / 2e-3
    assert difference.item() == pytest.approx((gradient * direction).sum().item(), rel=0.01)


def test_cauchy_loss_gradient_decreases_for_large_residual():
    def compute_gradient(residual, cauchy_scale):
        values = torch.tensor([residual], requires_grad=True)
        terms = {"term": (1, lambda fields: fields["field"].values)}
        objective = Objective({"field": Field(torch.zeros(1))}, terms, cauchy_scale)
        return torch.autograd.grad(objective({"field": Field(values)})["term"], values)[0].item()

    assert [compute_gradient(0.001, 0.05), compute_gradient(0.001, 0)] == pytest.approx([0.002, 0.002], rel=1e-3)
    assert compute_gradient(1.0, 0.05) < 0.1 * compute_gradient(0.05, 0.05)
