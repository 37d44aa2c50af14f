"""Binning of the (k⊥, k∥) plane. An estimator is linear in the MAPS and is built once per grid."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse, special

from eorlab.statistics.maps import Annuli
from eorlab.statistics.power import divide_or_nan, find_bin_indices
from eorlab.statistics.transforms import LagTransform, RedshiftChunk, SliceTransform, WedgeFilter
from eorlab.statistics.weights import compute_inverse_variance_weights

# A bin is resolved if its characteristic wavenumber times the longest lag is at least this phase, in radians.
MIN_RESOLVED_PHASE = np.pi
# Shorter windows truncate the correlation function inside the bubbles, causing ringing of over 10% at every k.
MIN_WINDOW_MPC = 26.0
# Multipoles are fitted only above this coverage of μ, which is 1 for a full shell and 0 for a single μ.
MIN_MU_COVERAGE = 0.02
# An annulus that contributes less than this fraction of a bin's noise variance is omitted from the bin's error.
MIN_VARIANCE_FRACTION = 1e-3


@dataclass(frozen=True)
class BinMembership:
    """The mode count and mean k⊥ of each (bin, annulus, k∥).

    `output_indices` selects the requested bins. The other bins hold the remaining modes, which a fit must also model.
    """

    modes: np.ndarray
    k_perp: np.ndarray
    output_indices: np.ndarray
    resolution: np.ndarray | None = None  # wavenumber that the lags must resolve; None for the mean k


@dataclass(frozen=True)
class SphericalBins:
    edges: np.ndarray

    def __call__(self, annuli: Annuli, chunk: RedshiftChunk) -> BinMembership:
        k_perp_limits = np.sqrt((np.r_[0, self.edges, np.inf][:, None] ** 2 - chunk.k_par**2).clip(0))
        mode_offsets = np.searchsorted(annuli.all_k_perp, k_perp_limits)[:, None].clip(
            annuli.bounds[:-1, None], annuli.bounds[1:, None]
        )
        modes = np.diff(mode_offsets, axis=0)
        k_perp = np.diff(np.r_[0, np.cumsum(annuli.all_k_perp)][mode_offsets], axis=0) / np.maximum(modes, 1)
        return BinMembership(modes, k_perp, np.arange(1, len(self.edges)))


@dataclass(frozen=True)
class CylindricalBins:
    perp_edges: np.ndarray
    par_edges: np.ndarray

    def __call__(self, annuli: Annuli, chunk: RedshiftChunk) -> BinMembership:
        row_count, column_count = len(self.perp_edges) - 1, len(self.par_edges) + 1
        perp_modes = (find_bin_indices(annuli.k_perp, self.perp_edges) == np.arange(row_count)[:, None]) * annuli.modes
        par_mask = np.searchsorted(self.par_edges, chunk.k_par, "right") == np.arange(column_count)[:, None]
        modes = (perp_modes[:, None, :, None] * par_mask[:, None, :]).reshape(row_count * column_count, len(annuli), -1)
        # The spectrum is smooth in k∥ on the scale of k⊥, so a bin narrower than the window can still be resolved.
        mean_perp = divide_or_nan(perp_modes @ annuli.k_perp, perp_modes.sum(1))
        resolution = np.hypot(mean_perp[:, None], par_mask.sum(1) * chunk.k_par[1]).ravel()
        output_indices = np.arange(row_count * column_count).reshape(row_count, column_count)[:, 1:-1].ravel()
        return BinMembership(modes, annuli.k_perp[:, None], output_indices, resolution)


class QuadraticEstimator:
    """Linear map from a MAPS to (redshift, order, bin). Order 0 is the power; with `multipoles`, 1 and 2 are P₂ and P₄.

    `modes`, `k` and `reported` describe the bins. Estimates are NaN where `reported` is False. Given `noise`, the
    diagonal of the noise MAPS with shape (annulus, channel), each estimate and its `k` are inverse-variance weighted.
    """

    def __init__(
        self,
        annuli: Annuli,
        transform: SliceTransform | LagTransform,
        bins: SphericalBins | CylindricalBins,
        wedge: WedgeFilter | None = None,
        multipoles: bool = False,
        noise: np.ndarray | None = None,
    ) -> None:
        self.transform, self._annuli = transform, annuli
        white_noise_planes = transform(wedge.projectors) if wedge else [None] * len(transform.chunks)
        self._chunk_estimators = []
        for chunk, channels, transmitted_power in zip(
            transform.chunks, transform.slices, white_noise_planes, strict=True
        ):
            multiplicities = chunk.multiplicities * (
                wedge.compute_clean_mask(chunk) if wedge else np.ones((len(annuli), 1), int)
            )
            response = np.ones(multiplicities.shape)
            if wedge and transmitted_power is not None:
                # Power near the wedge's edge leaks into the filtered region. White noise calibrates that loss.
                response = np.where(multiplicities > 0, transmitted_power / chunk.depth_mpc, 1)
                multiplicities = multiplicities * (response >= wedge.min_response)
                if chunk.leakage is not None:  # the fit already corrects for the lag window's leakage
                    response /= np.where(multiplicities > 0, multiplicities @ chunk.leakage, 1)
            noise_power = None if noise is None else noise[:, channels].mean(1) * chunk.depth_mpc
            membership = bins(annuli, chunk)
            self._chunk_estimators.append(
                _ChunkEstimator(annuli, chunk, membership, multiplicities, response, multipoles, noise_power)
            )
        self.modes, self.weights, self.k, self.reported = (
            np.array([getattr(chunk_estimator, name) for chunk_estimator in self._chunk_estimators])
            for name in ("modes", "weights", "k", "reported")
        )
        window_lengths = np.array([chunk.longest_lag_mpc for chunk in transform.chunks])
        self.reported[window_lengths < min(MIN_WINDOW_MPC, window_lengths.max() / 2)] = False

    def __call__(self, maps: np.ndarray) -> np.ndarray:
        """Estimate the binned power from `maps`, to which any wedge filter has already been applied."""
        values = [
            chunk_estimator(plane)
            for chunk_estimator, plane in zip(self._chunk_estimators, self.transform(maps), strict=True)
        ]
        return np.where(self.reported, values, np.nan)

    def compute_errors(self, signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Compute the standard deviation of the power over Gaussian noise for a fixed sky, with shape (redshift, bin).

        `signal` is the noise-subtracted MAPS. `noise` is the noise MAPS, or its diagonal if it is diagonal.
        """
        annuli, variances = self._annuli, np.zeros((2, *self.k.shape))
        noise_levels = noise.mean(1) if noise.ndim == 2 else noise.diagonal(0, 1, 2).mean(1)
        for index, chunk_estimator in enumerate(self._chunk_estimators):
            gains = (
                chunk_estimator.compute_gains().reshape(self.k.shape[1], len(annuli), -1)
                * self.reported[index, 0, :, None, None]
            )
            # Each annulus's contribution to the noise × noise and noise × signal terms of the variance.
            variance_terms = np.square(gains).sum(2) * np.array(
                [[noise_levels**2 * annuli.noise_scatter], [noise_levels * annuli.cross_scatter]]
            )
            is_significant = (variance_terms > MIN_VARIANCE_FRACTION * variance_terms.sum(2, keepdims=True)).any(0)
            for annulus in np.flatnonzero(is_significant.any(0)):
                rows = is_significant[:, annulus]
                traces = self.transform.compute_variance_traces(
                    index, gains[rows, annulus], noise[annulus], signal[annulus]
                )
                variances[:, index, rows] += traces * [
                    [2 * annuli.noise_scatter[annulus]],
                    [4 * annuli.cross_scatter[annulus]],
                ]
        return np.where(self.reported[:, 0], np.sqrt(variances.clip(0).sum(0)), np.nan)


class _ChunkEstimator:
    """Estimator for one redshift bin: projects the plane on Legendre polynomials and solves the normal equations."""

    def __init__(
        self,
        annuli: Annuli,
        chunk: RedshiftChunk,
        membership: BinMembership,
        multiplicities: np.ndarray,
        response: np.ndarray,
        multipoles: bool,
        noise_power: np.ndarray | None,
    ) -> None:
        bin_indices, annulus, column = np.nonzero(membership.modes * multiplicities)
        bin_count, flat_indices = len(membership.modes), annulus * len(chunk.k_par) + column
        modes = membership.modes[bin_indices, annulus, column] * multiplicities[annulus, column]
        k = np.hypot(
            np.broadcast_to(membership.k_perp, membership.modes.shape)[bin_indices, annulus, column],
            chunk.k_par[column],
        )
        mode_counts, weights = np.bincount(bin_indices, modes, bin_count), np.ones(len(modes))
        if noise_power is not None:
            # The signal is evaluated at the bin's mean k, so that it is the same for every mode in the bin.
            unweighted_mean_k = divide_or_nan(np.bincount(bin_indices, modes * k, bin_count), mode_counts)
            weights = compute_inverse_variance_weights(noise_power[annulus], unweighted_mean_k[bin_indices])
            weights /= (annuli.noise_scatter * annuli.modes)[annulus]
        self.weights = np.bincount(bin_indices, modes * weights, bin_count)[membership.output_indices]
        weights /= divide_or_nan(np.bincount(bin_indices, modes * weights, bin_count), mode_counts)[bin_indices]
        unweighted, modes = modes, modes * weights
        mean_k = divide_or_nan(np.bincount(bin_indices, modes * k, bin_count), mode_counts)
        reported = [
            (mean_k if membership.resolution is None else membership.resolution) * chunk.longest_lag_mpc
            >= MIN_RESOLVED_PHASE
        ]
        reported[0] &= mode_counts > 0

        legendre = special.eval_legendre(
            np.array([0, 2, 4][: 3 if multipoles else 1])[:, None], chunk.k_par[column] / k
        )
        order_count = len(legendre)
        products = [
            [np.bincount(bin_indices, modes * first * second, bin_count) for first in legendre] for second in legendre
        ]
        blocks: np.ndarray = np.transpose(products, (2, 0, 1))
        if multipoles:
            full_shell = np.sqrt([1, 5, 9])
            mu_coverage = np.linalg.eigvalsh(blocks * np.outer(full_shell, full_shell))[:, 0] / np.maximum(
                mode_counts, 1
            )
            has_multipoles = mu_coverage > MIN_MU_COVERAGE
            reported += [reported[0] & has_multipoles] * 2
            legendre[1:] *= has_multipoles[bin_indices]
            blocks[~has_multipoles] *= np.diag([1, 0, 0])

        def build_matrix(values: np.ndarray) -> sparse.csr_array:
            coordinates = (
                (bin_indices * order_count + np.arange(order_count)[:, None]).ravel(),
                np.tile(flat_indices, order_count),
            )
            return sparse.csr_array((values.ravel(), coordinates), (bin_count * order_count, multiplicities.size))

        self._projection = build_matrix(legendre * modes / response[annulus, column])
        if chunk.leakage is None:
            normal = linalg.block_diag(*blocks)
        else:
            fit, model = (
                build_matrix(legendre * n).toarray().reshape(bin_count * order_count, *multiplicities.shape)
                for n in (modes, unweighted)
            )
            normal = np.tensordot(fit @ chunk.leakage / annuli.modes[:, None], model, ((1, 2), (1, 2)))
        solution = _invert_normal_matrix(normal).reshape(bin_count, order_count, -1)
        # The power is the mean over modes, whether or not multipoles are fitted.
        solution[:, 0] = 0
        solution[:, 0, ::order_count] = _invert_normal_matrix(normal[::order_count, ::order_count])
        self._solution = solution[membership.output_indices].transpose(1, 0, 2)
        self.modes, self.k = mode_counts[membership.output_indices].astype(int), mean_k[membership.output_indices]
        self.reported = np.array(reported)[:, membership.output_indices]

    def __call__(self, plane: np.ndarray) -> np.ndarray:
        return self._solution @ (self._projection @ plane.ravel())

    def compute_gains(self) -> np.ndarray:
        """Return the derivative of each bin's power with respect to each element of the flattened plane."""
        return self._solution[0] @ self._projection


def _invert_normal_matrix(normal: np.ndarray) -> np.ndarray:
    """Return the pseudoinverse of `normal`, equilibrated because mode counts vary widely and bins may be empty."""
    scale = np.sqrt(np.where(normal.diagonal() > 0, normal.diagonal(), np.inf))
    scales = np.outer(scale, scale)
    return np.linalg.pinv(normal / scales, 1e-6) / scales
