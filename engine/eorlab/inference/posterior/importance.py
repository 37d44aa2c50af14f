"""Adaptive importance sampling, which approximates a posterior in a few thousand evaluations.

It initialises the MCMC walkers, and is fast enough for the thousands of posteriors of a coverage test.
"""

import numpy as np
import scipy  # loads its slow stats module on first use
from scipy import special

from eorlab.errors import EorlabError
from eorlab.inference.posterior.likelihood import LogDensity

BATCH_SIZE = 512
MAX_ROUNDS = 60
PROPOSAL_DOF = 4  # degrees of freedom of the Student-t proposals


def draw_importance_samples(
    likelihood: LogDensity, rng: np.random.Generator, effective_size: int = 400
) -> tuple[np.ndarray, np.ndarray]:
    """Return unit coordinates and normalised weights with an effective sample size of about `effective_size`.

    Each round samples a Student-t fitted to the current samples, and reweights all against the mixture of proposals.
    """
    dimensions = likelihood.parameters
    unit_coordinates = rng.random((2 * BATCH_SIZE, dimensions))
    log_probability, density = likelihood(unit_coordinates), np.full(len(unit_coordinates), 2.0)
    if not np.isfinite(log_probability).any():
        raise EorlabError("The model is not finite anywhere in the prior. Train the emulator again.")
    proposals: list[_StudentT] = []
    for _ in range(MAX_ROUNDS):
        log_weights = log_probability - np.log(density)
        if compute_effective_size(special.softmax(log_weights)) >= effective_size:
            break
        # Temper the weights while the effective sample size is small, so that the proposal does not collapse.
        while compute_effective_size(special.softmax(log_weights)) < min(
            8 * dimensions, np.isfinite(log_weights).sum() / 2
        ):
            log_weights = 0.6 * log_weights
        proposals.append(_StudentT(unit_coordinates, special.softmax(log_weights)))
        samples = proposals[-1].draw_batch(rng)
        density = np.r_[
            density + proposals[-1].compute_density(unit_coordinates),
            2 + sum(proposal.compute_density(samples) for proposal in proposals),
        ]
        unit_coordinates, log_probability = (
            np.r_[unit_coordinates, samples],
            np.r_[log_probability, likelihood(samples)],
        )
    return unit_coordinates, special.softmax(log_probability - np.log(density))


def compute_weighted_quantiles(unit_coordinates: np.ndarray, weights: np.ndarray, levels: list[float]) -> np.ndarray:
    """Return the quantiles at `levels`, over (level, parameter)."""
    return np.quantile(unit_coordinates, levels, axis=0, weights=weights, method="inverted_cdf")


class _StudentT:
    def __init__(self, unit_coordinates: np.ndarray, weights: np.ndarray) -> None:
        self._mean, dimensions = weights @ unit_coordinates, unit_coordinates.shape[1]
        offsets = unit_coordinates - self._mean
        shape = offsets.T * weights @ offsets + 1e-14 * np.eye(dimensions)
        # SciPy's test for a singular matrix is relative to the largest eigenvalue, so the axes are standardised.
        self._scales = np.sqrt(shape.diagonal())
        self._distribution = scipy.stats.multivariate_t(
            shape=shape / np.outer(self._scales, self._scales) + 1e-9 * np.eye(dimensions), df=PROPOSAL_DOF
        )

    def draw_batch(self, rng: np.random.Generator) -> np.ndarray:
        """Draw `BATCH_SIZE` samples and return those inside the unit cube."""
        samples = self._mean + self._scales * self._distribution.rvs(BATCH_SIZE, rng).reshape(BATCH_SIZE, -1)
        return np.asarray(samples[(abs(samples - 0.5) <= 0.5).all(1)])

    def compute_density(self, unit_coordinates: np.ndarray) -> np.ndarray:
        standardised = (unit_coordinates - self._mean) / self._scales
        return np.asarray(np.reshape(self._distribution.pdf(standardised), -1) / self._scales.prod())


def compute_effective_size(weights: np.ndarray) -> float:
    """Return the effective sample size of the normalised `weights`."""
    return 1 / float(weights @ weights)
