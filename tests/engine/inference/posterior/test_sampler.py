"""MCMC and importance sampling, on likelihoods with known posteriors."""

import emcee
import numpy as np
import pytest
from scipy import stats

from eorlab.inference.posterior.chain_summary import get_post_burn_in_samples, summarise_spectrum_fit
from eorlab.inference.posterior.importance import compute_weighted_quantiles, draw_importance_samples
from eorlab.inference.posterior.likelihood import Likelihood
from eorlab.inference.posterior.sampler import iter_chain
from eorlab.inference.prior import Prior

PRIOR = Prior(("a", "b"), ("a", "b"), np.array([-10.0, -10.0]), np.array([10.0, 10.0]))


class LinearModel:
    """The model a + b x at 20 points with correlated errors, which has an analytic Gaussian posterior."""

    def __init__(self):
        x = np.linspace(0, 2, 20)
        self.design, self.truth = np.array([np.ones(20), x]), np.array([1.0, -2.0])
        self.covariance = 0.1 * 0.7 ** abs(np.subtract.outer(*[np.arange(20)] * 2))
        self.data = self.sample_data(np.random.default_rng(0))
        weighted = self.design @ np.linalg.inv(self.covariance)
        self.posterior_covariance = np.linalg.inv(weighted @ self.design.T)
        self.mean, self.errors = (
            self.posterior_covariance @ weighted @ self.data,
            np.sqrt(self.posterior_covariance.diagonal()),
        )

    def __call__(self, values):
        return values @ self.design

    def sample_data(self, rng, count=None):
        return rng.multivariate_normal(self(self.truth), self.covariance, count)


def sample_posterior(likelihood, walkers=32, steps=2500):
    *_, chain = iter_chain(likelihood, walkers, steps, seed=0)
    return summarise_spectrum_fit(chain, likelihood)


def test_mcmc_and_importance_sampling_match_analytic_gaussian_posterior():
    linear_model = LinearModel()
    likelihood = Likelihood(linear_model, PRIOR, linear_model.data, linear_model.covariance)
    posterior, expected = (
        sample_posterior(likelihood),
        linear_model.mean + np.outer(stats.norm.ppf([0.025, 0.16, 0.84, 0.975]), linear_model.errors),
    )
    actual = np.sort(np.hstack([posterior.interval_68, posterior.interval_95])).T
    assert (abs(actual - expected) < 0.12 * linear_model.errors).all()
    np.testing.assert_allclose(
        np.cov(get_post_burn_in_samples(posterior).values.reshape(-1, 2).T),
        linear_model.posterior_covariance,
        rtol=0.08,
    )
    assert posterior.converged
    assert posterior.warnings == []
    assert posterior.p_value == pytest.approx(
        stats.chi2.sf(likelihood.compute_chi2(linear_model(linear_model.mean)), 18), abs=0.01
    )
    samples = draw_importance_samples(likelihood, np.random.default_rng(0), effective_size=5000)
    actual = PRIOR.from_unit_cube(compute_weighted_quantiles(*samples, [0.025, 0.16, 0.84, 0.975]))
    assert (abs(actual - expected) < 0.12 * linear_model.errors).all()


def test_vectorised_stretch_move_matches_emcee_acceptance_fraction():
    linear_model = LinearModel()
    likelihood = Likelihood(linear_model, PRIOR, linear_model.data, linear_model.covariance)
    posterior = sample_posterior(likelihood, steps=600)
    reference_sampler = emcee.EnsembleSampler(32, 2, likelihood, vectorize=True)
    start = emcee.State(
        PRIOR.to_unit_cube(posterior.samples.values[:, -1]), random_state=np.random.RandomState(0).get_state()
    )
    reference_sampler.run_mcmc(start, 600)
    assert posterior.acceptance == pytest.approx(reference_sampler.acceptance_fraction.mean(), abs=0.015)


def test_student_t_has_nominal_coverage_where_gaussian_undercovers():
    linear_model, rng, coverage = LinearModel(), np.random.default_rng(1), {50: [], None: []}
    for _ in range(300):
        data, covariance = linear_model.sample_data(rng), np.cov(linear_model.sample_data(rng, 50).T)
        for mocks, covered in coverage.items():
            unit_coordinates, weights = draw_importance_samples(
                Likelihood(linear_model, PRIOR, data, covariance, mocks), rng, 200
            )
            covered.append(abs(weights @ (unit_coordinates < PRIOR.to_unit_cube(linear_model.truth)) - 0.5) < 0.34)
    assert np.mean(coverage[50]) == pytest.approx(0.68, abs=0.06)
    assert np.mean(coverage[None]) < 0.55


def test_nan_model_points_are_rejected_and_counted():
    linear_model = LinearModel()

    def evaluate_with_nans(values):
        return np.where(values[:, :1] > linear_model.mean[0], np.nan, linear_model(values))

    likelihood = Likelihood(evaluate_with_nans, PRIOR, linear_model.data, linear_model.covariance)
    assert likelihood(np.array([[0.99, 0.99]])) == -np.inf
    posterior = sample_posterior(likelihood, steps=300)
    assert posterior.samples.sel(parameter="a").max() <= linear_model.mean[0]
    assert posterior.failures > 100
    assert f"not finite at {posterior.failures} " in " ".join(posterior.warnings)


def test_posterior_at_prior_edge_is_flagged():
    linear_model = LinearModel()
    prior = PRIOR.restrict(ranges={"A": (linear_model.mean[0] + linear_model.errors[0], 3)})
    posterior = sample_posterior(Likelihood(linear_model, prior, linear_model.data, linear_model.covariance), steps=500)
    assert posterior.at_prior_edge.values.tolist() == [[True, False], [False, False]]
    assert "a is pressed against the lower end" in " ".join(posterior.warnings)
