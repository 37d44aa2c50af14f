"""Quantile maps and histogram matching."""

import numpy as np
import torch
from scipy import stats

from eorlab.synthesis.fields.quantiles import PublishedQuantileMap, QuantileMap, compute_normal_scores, match_histogram
from synthesis_fields import CPU


def test_quantile_map_of_lognormal_is_logarithm_and_round_trips():
    scores = np.random.default_rng(0).normal(size=200_000)
    quantile_map, probe = QuantileMap(np.sort(np.exp(scores)), CPU), torch.linspace(-2.5, 2.5, 30)
    torch.testing.assert_close(quantile_map.to_normal(probe.exp()), probe, atol=0.03, rtol=0)
    torch.testing.assert_close(quantile_map.from_normal(quantile_map.to_normal(probe.exp())), probe.exp())


def test_histogram_matching_and_published_map_agree_with_scipy_ranks():
    values = np.random.default_rng(0).lognormal(size=5000)
    expected = stats.norm.ppf((stats.rankdata(values) - 0.5) / len(values))
    np.testing.assert_allclose(match_histogram(values, compute_normal_scores(5000)), expected, atol=1e-3)
    inner = abs(expected) < 2.5
    np.testing.assert_allclose(
        PublishedQuantileMap(np.sort(values)).to_normal(values)[inner], expected[inner], atol=0.02
    )


def test_match_histogram_preserves_rank_order():
    assert match_histogram(np.array([0.3, -1, 0.1]), np.array([10, 20, 30])).tolist() == [30, 10, 20]
