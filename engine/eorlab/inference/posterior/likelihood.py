"""The likelihood of a data vector, vectorised over parameter points."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from scipy import linalg, special

from eorlab.inference.posterior.null_distribution import ChiSquareNullDistribution
from eorlab.inference.prior import Prior

Model = Callable[[np.ndarray], np.ndarray]


class LogDensity(Protocol):
    """A callable from rows of unit coordinates of the free parameters to the log posterior, up to a constant."""

    prior: Prior
    parameters: int
    failures: int

    def __call__(self, unit_coordinates: np.ndarray) -> np.ndarray: ...


class Likelihood:
    """A `LogDensity` for `data`, with mean `model` and the given `covariance`.

    If `covariance` is estimated from a number of `mocks`, the likelihood is a Student-t with the coverage-matching
    exponent of Percival et al. (2022); otherwise it is Gaussian. `projection` compresses the data first. Points where
    `model` is not finite get −∞ and are counted in `failures`. `null_distribution` gives the p-value, `temperature`
    divides the result, and `noise_fraction` is the part of the variances due to noise.
    """

    null_distribution, temperature, noise_fraction = ChiSquareNullDistribution(), 1.0, 0.0

    def __init__(
        self,
        model: Model,
        prior: Prior,
        data: np.ndarray,
        covariance: np.ndarray,
        mocks: int | None = None,
        projection: np.ndarray | None = None,
    ) -> None:
        self.model, self.prior, self.data, self.covariance, self.mocks = model, prior, data, covariance, mocks
        projection = np.eye(len(data)) if projection is None else projection
        root = linalg.cholesky(projection.T @ covariance @ projection, lower=True)
        self._whitener = linalg.solve_triangular(root, projection.T, lower=True).T.copy()
        self.size, self.parameters, self.failures = projection.shape[1], int(prior.free.sum()), 0
        self.degrees_of_freedom = max(1, self.size - self.parameters)
        if mocks is not None:
            denominator_dof = mocks - self.size
            scatter = (denominator_dof - 2) / ((denominator_dof - 1) * (denominator_dof - 4)) * self.degrees_of_freedom
            self._exponent = self.parameters + 2 + (mocks - 1 + scatter) / (1 + scatter)

    def __call__(self, unit_coordinates: np.ndarray) -> np.ndarray:
        is_inside = (abs(unit_coordinates - 0.5) <= 0.5).all(1)
        log_probability = np.full(len(unit_coordinates), -np.inf)
        chi2 = self.compute_chi2(self.model(self.prior.from_unit_cube(unit_coordinates[is_inside])))
        if not np.isfinite(chi2.sum()):
            failed = ~np.isfinite(chi2)
            self.failures += int(failed.sum())
            chi2[failed] = np.inf
        if self.mocks is None:
            log_probability[is_inside] = -chi2 / 2
        else:
            log_probability[is_inside] = -self._exponent / 2 * np.log1p(chi2 / (self.mocks - 1))
        return log_probability / self.temperature

    def compute_chi2(self, spectra: np.ndarray) -> np.ndarray:
        whitened = self.compute_residuals(spectra)
        return np.einsum("...i,...i->...", whitened, whitened)

    def compute_residuals(self, spectra: np.ndarray) -> np.ndarray:
        """Return `spectra - data`, whitened to independent components of unit variance."""
        return (spectra - self.data) @ self._whitener

    def compute_p_value(self, chi2: float) -> float:
        """Return the probability of a minimum χ² of at least `chi2` under the null hypothesis."""
        if self.mocks is None:
            return float(special.chdtrc(self.degrees_of_freedom, chi2))
        return float(self.null_distribution.compute_p_value(chi2, self.degrees_of_freedom, self.mocks))
