import numpy as np
import pytest

import eorlab
from eorlab.inference.npe.estimator_fit import fit_posterior_estimator
from eorlab.inference.npe.mixture import MixturePosterior
from eorlab.inference.posterior.sampler import iter_chain
from eorlab.inference.prior import Prior

TARGETS = Prior(("a", "b", "c"), ("a", "b", "c"), np.array([0.0, 1, 0]), np.array([1.0, 100, 1]), ("b",))
PARAMETERS = TARGETS.select(slice(2))


def create_posterior(prior=PARAMETERS):
    correlated = np.array([[0.2, 0.15, 0], [0.15, 0.3, 0], [0, 0, 0.01]])
    means = np.array([[-1.0, -0.5, -1], [1.0, 0.3, 1]])
    return MixturePosterior(TARGETS, 2, np.array([0.3, 0.7]), means, np.array([correlated, 0.05 * np.eye(3)]), prior)


@pytest.mark.parametrize(
    ("fixed", "ranges"),
    [({}, {}), ({"b": 8}, {}), ({}, {"a": (0.3, 0.6), "b": (2, 9)}), ({}, {"b": (1, 1.5)})],
)
def test_direct_samples_match_quadrature_of_the_density(fixed, ranges):
    posterior = create_posterior(PARAMETERS.restrict(fixed, ranges))
    axes = np.meshgrid(*[(np.arange(200) + 0.5) / 200] * posterior.parameters)
    points = np.column_stack([axis.ravel() for axis in axes])
    weights, samples = np.exp(posterior(points)), posterior.sample(40_000, np.random.default_rng(0))
    for grid, column in zip(points.T, samples.T, strict=True):
        expected = np.histogram(grid, 10, (0, 1), weights=weights / weights.sum())[0]
        np.testing.assert_allclose(np.histogram(column, 10, (0, 1))[0] / len(column), expected, atol=0.012)


def test_derived_quantity_follows_the_peak_of_its_parameters():
    rows = np.repeat([[0.15, 0.3], [0.85, 0.6]], 500, 0)
    derived = create_posterior().sample_derived(rows, np.random.default_rng(0))
    np.testing.assert_allclose(np.median(derived.reshape(2, -1), 1), [0.152, 0.848], atol=0.01)


def test_closed_form_gives_one_chain_of_independent_draws():
    (chain,) = iter_chain(create_posterior(), walkers=4, steps=500, seed=0)
    column = chain.unit_coordinates[..., 0]
    assert chain.is_independent
    assert abs(np.corrcoef(column[1:].ravel(), column[:-1].ravel())[0, 1]) < 0.08
    np.testing.assert_allclose(chain.log_probability[7], create_posterior()(chain.unit_coordinates[7]))


def test_estimator_finds_both_signs_of_a_measured_magnitude():
    rng = np.random.default_rng(0)
    truths = rng.uniform(-1, 1, (2000, 1))
    features, prior = (
        (abs(truths) + 0.03 * rng.standard_normal((2000, 1)))[:, None],
        Prior(("a",), ("a",), -np.ones(1), np.ones(1)),
    )
    signs = (truths[:, 0] > 0).astype(int)
    estimator = eorlab.finish(fit_posterior_estimator(features, truths, prior, 1, np.arange(2000), 300, signs))
    samples = prior.from_unit_cube(estimator.predict_posterior(np.full((1, 1), 0.5)).sample(4000, rng))
    assert np.mean(samples > 0) == pytest.approx(0.5, abs=0.08)
    np.testing.assert_allclose(np.quantile(abs(samples), [0.16, 0.84]), [0.47, 0.53], atol=0.015)
    assert np.mean(abs(estimator.stored["rank"] - 0.5) < 0.34) == pytest.approx(0.68, abs=0.07)
