"""Neural posterior estimation, on a model with a known posterior."""

import numpy as np
import pytest

import eorlab
from eorlab.inference.npe.estimator_fit import fit_posterior_estimator
from eorlab.inference.npe.mixture import from_probit
from eorlab.inference.posterior.importance import compute_weighted_quantiles, draw_importance_samples
from eorlab.inference.prior import Prior


def test_estimator_recovers_analytic_posterior_and_detects_outlier():
    rng = np.random.default_rng(0)
    truths = rng.random(3000)
    features = (truths[:, None] + 0.1 * rng.standard_normal((3000, 4)))[:, None]
    targets = Prior(("a", "twice"), ("a", "twice"), np.zeros(2), np.array([1.0, 2.0]))
    estimator = eorlab.finish(
        fit_posterior_estimator(features, np.outer(truths, [1, 2]), targets, 1, np.arange(3000), steps=400)
    )
    density = estimator.predict_posterior(np.full((1, 4), 0.4))
    actual = compute_weighted_quantiles(*draw_importance_samples(density, rng, 4000), [0.16, 0.5, 0.84])
    np.testing.assert_allclose(actual[:, 0], [0.35, 0.4, 0.45], atol=0.012)
    assert density.sample_derived(np.full((500, 1), 0.45), rng).mean() == pytest.approx(0.9, abs=0.03)
    assert estimator.compute_goodness_of_fit(np.full((1, 4), 0.4))[1] > 0.5
    assert estimator.compute_goodness_of_fit(np.array([[0.0, 1, 0, 1]]))[1] < 1e-4


def test_compression_preserves_informative_feature_among_noise_features():
    rng = np.random.default_rng(0)
    truths = rng.random((1150, 1))
    noise_features = rng.standard_normal((1150, 15)).repeat(3, 1) + 0.3 * rng.standard_normal((1150, 45))
    features = np.hstack([truths + 0.03 * rng.standard_normal((1150, 1)), noise_features])[:, None]
    targets = Prior(("a",), ("a",), np.zeros(1), np.ones(1))
    estimator = eorlab.finish(
        fit_posterior_estimator(features[:150], truths[:150], targets, 1, np.arange(150), steps=200)
    )
    residuals = from_probit(estimator.compute_outputs(features[150:]).mean(0)[:, 0]) - truths[150:, 0]
    half_width = float(estimator.stored.width.median()) / 2
    assert residuals.std() < 0.06
    assert 0.55 < np.mean(abs(residuals) < half_width) < 0.85
