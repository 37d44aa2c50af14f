"""Maximum-likelihood fit of non-negative kernel weights to a band's data, by Fisher scoring."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from eorlab.recovery.bands import Ring
from eorlab.recovery.foregrounds.kernels import KernelBasis, KernelType
from eorlab.runtime.blas import map_in_threads

# The fit stops when an iteration lowers the deviance, −2 ln L, by less than this.
CONVERGENCE_TOLERANCE = 2.0
MAX_ITERATIONS = 25
STEP_SIZES = (1.0, 0.9, 0.5, 0.15, 0.02)
# The diagonal jitter, as a fraction of the trace. It prevents rounding from making a covariance indefinite.
JITTER = 1e-14
# Regularisation: the Fisher matrix is summed in single precision, and neighbouring kernels are nearly collinear.
RIDGE = 1e-6
MIN_UNEXPLAINED_FRACTION = 0.02
# The Gaussian prior on the true leakage over the predicted one.
LEAKAGE_PRIOR_MEAN = 0.4
LEAKAGE_PRIOR_DEVIATION = 0.3


class KernelFit(NamedTuple):
    """The kernel `weights`, their `deviance` (−2 ln L), and the normal equations of the last iteration."""

    weights: np.ndarray
    deviance: float
    fisher: np.ndarray
    right_hand_side: np.ndarray


def compute_noisy_cholesky(covariance: np.ndarray, noise_variance: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of `covariance` + diag(`noise_variance`), with jitter."""
    total = covariance + np.diag(noise_variance + JITTER * np.trace(covariance))
    return linalg.cholesky(total, lower=True, check_finite=False)


def invert_cholesky(root: np.ndarray) -> np.ndarray:
    return linalg.lapack.dtrtri(root, lower=True)[0]


class Likelihood:
    """Gaussian likelihood of a band's sampled rings, with covariance `fixed_covariances` + noise + weighted kernels."""

    def __init__(self, kernels: KernelBasis, fixed_covariances: Sequence[np.ndarray]) -> None:
        self.kernels, self._rings, self._fixed_covariances = kernels, kernels.band.sampled_rings, fixed_covariances
        self._ring_variances = [kernels.compute_variances(ring) for ring in self._rings]
        self._prior_precisions = (kernels.types == KernelType.LEAKAGE) / LEAKAGE_PRIOR_DEVIATION**2

    def compute_covariances(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return each ring's sum of kernels with `weights`, without the noise or the fixed covariance."""
        return [self._compute_ring_covariance(index, weights) for index in range(len(self._rings))]

    def compute_deviance(self, weights: np.ndarray) -> tuple[float, Sequence[np.ndarray]]:
        """Return −2 ln L at `weights`, and the whitening matrix of each ring."""

        def whiten_ring(index: int, ring: Ring) -> tuple[float, np.ndarray]:
            covariance = self._compute_ring_covariance(index, weights) + self._fixed_covariances[index]
            whitener = invert_cholesky(compute_noisy_cholesky(covariance, ring.noise_variance))
            quadratic_term = np.vdot(whitener @ ring.covariance, whitener)
            return ring.effective_count * (quadratic_term - 2 * np.log(whitener.diagonal()).sum()), whitener

        deviances, whiteners = zip(*map_in_threads(whiten_ring, count(), self._rings), strict=True)
        return float(self._prior_precisions @ (weights - LEAKAGE_PRIOR_MEAN) ** 2 + sum(deviances)), whiteners

    def build_normal_equations(
        self, weights: np.ndarray, whiteners: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Fisher matrix F and the right-hand side, score + F · `weights`, of the next scoring step."""
        fisher, score = np.diag(self._prior_precisions), self._prior_precisions * (LEAKAGE_PRIOR_MEAN - weights)
        kernel_indices, variances = zip(*self._ring_variances, strict=True)
        terms = map_in_threads(self._compute_ring_equations, self._rings, whiteners, variances)
        for indices, (ring_fisher, ring_score) in zip(kernel_indices, terms, strict=True):
            fisher[np.ix_(indices, indices)] += ring_fisher
            score[indices] += ring_score
        return fisher, score + fisher @ weights

    def maximise(self, weights: np.ndarray, penalties: np.ndarray) -> KernelFit:
        """Fit the kernel weights, starting from `weights`.

        An inactive kernel is activated only if it lowers the deviance by its entry in `penalties`. A NaN entry fixes
        that kernel's weight.
        """
        deviance, whiteners = self.compute_deviance(weights)
        for _ in range(MAX_ITERATIONS):
            fisher, right_hand_side = self.build_normal_equations(weights, whiteners)
            solution, previous_deviance = solve_active_set(fisher, right_hand_side, weights, penalties), deviance
            for step_size in STEP_SIZES:
                trial = weights + step_size * (solution - weights)
                if (trial_result := self.compute_deviance(trial))[0] < deviance:
                    weights, (deviance, whiteners) = trial, trial_result
                    break
            if previous_deviance - deviance < CONVERGENCE_TOLERANCE:
                break
        return KernelFit(weights, deviance, fisher, right_hand_side)

    def drop_redundant_kernels(self, fit: KernelFit, penalties: np.ndarray) -> KernelFit:
        """Remove from `fit` the kernels that lower the deviance by less than their `penalties`."""
        weights, deviance, fisher, right_hand_side = fit
        for kernel in np.argsort(weights**2 * fisher.diagonal()):
            if not (weights[kernel] and penalties[kernel]):
                continue
            is_active = (weights > 0) | (penalties == 0)
            best = _solve_nonnegative(fisher, right_hand_side, is_active)
            trial = _solve_nonnegative(fisher, right_hand_side, is_active & (np.arange(len(is_active)) != kernel))
            # The normal equations underestimate the effect of removing a bright kernel, so they only select candidates.
            if (
                right_hand_side @ (best - trial) < penalties[kernel]
                and (trial_deviance := self.compute_deviance(trial)[0]) < deviance + penalties[kernel]
            ):
                weights, deviance = trial, trial_deviance
        return KernelFit(weights, deviance, fisher, right_hand_side)

    def _compute_ring_covariance(self, index: int, weights: np.ndarray) -> np.ndarray:
        kernel_indices, variances = self._ring_variances[index]
        return self.kernels.compute_covariance(variances @ weights[kernel_indices])

    def _compute_ring_equations(
        self, ring: Ring, whitener: np.ndarray, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Fisher matrix and the score of the kernels that have `variances` in `ring`."""
        sum_quadratures, basis = self.kernels.sum_quadratures, (whitener @ self.kernels.basis).astype(np.float32)
        excess = (whitener @ ring.covariance @ whitener.T - np.eye(len(whitener))).astype(np.float32)
        overlaps = sum_quadratures(sum_quadratures(np.square(basis.T @ basis)).T).astype(float)
        weighted = ring.effective_count / 2 * variances
        return weighted.T @ overlaps @ variances, sum_quadratures(np.sum(excess @ basis * basis, 0)) @ weighted


def compute_weight_covariance(fit: KernelFit, is_free: np.ndarray) -> np.ndarray:
    """Return the covariance of the weights of `fit` where `is_free`, with the others fixed. It is 0 elsewhere."""
    is_free, covariance = is_free & (fit.fisher.diagonal() > 0), np.zeros_like(fit.fisher)
    scales, block = fit.fisher.diagonal()[is_free] ** -0.5, np.ix_(is_free, is_free)
    products = np.outer(scales, scales)
    covariance[block] = products * np.linalg.inv(fit.fisher[block] * products + RIDGE * np.eye(len(scales)))
    return covariance


def solve_active_set(
    fisher: np.ndarray, right_hand_side: np.ndarray, weights: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """Solve the normal equations, greedily activating kernels while the deviance gain exceeds their `penalties`."""
    fixed_weights = np.where(np.isnan(penalties), weights, 0)
    right_hand_side, is_selected = (
        right_hand_side - fisher @ fixed_weights,
        ~np.isnan(penalties) & ((weights > 0) | (penalties == 0)),
    )
    norms = np.sqrt(fisher.diagonal()).clip(1e-150)
    while True:
        solution = _solve_nonnegative(fisher, right_hand_side, is_selected)
        is_active, gradients = solution > 0, ((right_hand_side - fisher @ solution) / norms).clip(0)
        overlaps = fisher[is_active] / norms / norms[is_active, None]
        explained = np.linalg.solve(overlaps[:, is_active] + RIDGE * np.eye(is_active.sum()), overlaps)
        unexplained_fraction = (1 - np.sum(overlaps * explained, 0)).clip(MIN_UNEXPLAINED_FRACTION)
        gains = np.where(is_selected | np.isnan(penalties), 0, gradients**2 / unexplained_fraction - penalties)
        if gains.max() <= 0:
            return solution + fixed_weights
        is_selected[gains.argmax()] = True


def _solve_nonnegative(fisher: np.ndarray, right_hand_side: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Solve the normal equations by non-negative least squares, for the weights where `is_free` is true."""
    is_free, weights = is_free & (fisher.diagonal() > 0), np.zeros(len(is_free))
    if is_free.any():
        scales = fisher.diagonal()[is_free] ** -0.5
        root = np.linalg.cholesky(
            fisher[np.ix_(is_free, is_free)] * scales * scales[:, None] + RIDGE * np.eye(len(scales))
        )
        scaled_target = np.linalg.solve(root, right_hand_side[is_free] * scales)
        weights[is_free] = scales * optimize.nnls(root.T, scaled_target, maxiter=30 * len(scaled_target))[0]
    return weights
