"""The network's mixture density."""

import numpy as np
import pytest
import torch
from scipy import stats

from eorlab.synthesis.autoregressive.network import CellDistribution


def test_samples_and_likelihood_match_gaussian_mixture(monkeypatch):
    monkeypatch.setattr("eorlab.synthesis.autoregressive.network.SAMPLING_TEMPERATURE", 1)
    count = 20_000
    logits, means, stds = (
        torch.tensor(values)[None, :, None].expand(1, 2, count) for values in ([0.0, 1], [-2.0, 1], [0.5, 1])
    )
    distribution = CellDistribution(torch.full((1, count), 0.5), logits, means, stds.log(), torch.zeros(1, 1, count))
    neutral_mask, gaussianised = distribution.sample(
        0.3, torch.rand(3, count, generator=torch.Generator().manual_seed(0))
    )
    weight, components = 1 / (1 + np.e), (stats.norm(-2, 0.5), stats.norm(1, 1))
    assert neutral_mask.float().mean() == pytest.approx(1 / (1 + np.exp(-0.8)), abs=0.01)
    assert (
        stats.kstest(
            gaussianised[0], lambda x: weight * components[0].cdf(x) + (1 - weight) * components[1].cdf(x)
        ).pvalue
        > 0.01
    )
    density = weight * components[0].pdf(gaussianised) + (1 - weight) * components[1].pdf(gaussianised)
    expected = -np.log(density).mean() - np.log(2 * np.pi) / 2
    assert distribution.compute_negative_log_likelihoods(torch.ones(1, count), gaussianised)[1].item() == pytest.approx(
        expected, rel=1e-4
    )


def test_apply_tilt_multiplies_density_by_exponential():
    logits, means, stds = (torch.tensor(values)[None, :, None] for values in ([0.0, 1], [-1.0, 0.5], [0.4, 0.4]))
    distribution = CellDistribution(torch.zeros(1, 1), logits, means, stds.log(), torch.zeros(1, 1, 1))
    tilted = distribution.apply_tilt(torch.tensor([[0.3]]), to_brightness=lambda gaussianised: 2 * gaussianised)
    scores = torch.linspace(-2, 2, 9)[:, None, None]
    log_density_ratios = torch.stack(
        [
            distribution.compute_negative_log_likelihoods(torch.ones(1, 1), x)[1]
            - tilted.compute_negative_log_likelihoods(torch.ones(1, 1), x)[1]
            for x in scores
        ]
    )
    np.testing.assert_allclose(log_density_ratios.diff(), 0.3 * 2 * 0.5, atol=1e-5)
