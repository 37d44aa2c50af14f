"""Quadratic estimator of the signal power in one band, with its error.

The data d of each ring are weighted as z = C⁻¹d, which suppresses the contaminated modes. A bin's estimate is the
product of z with z filtered to the bin's k∥, summed over a block of channels, minus the noise and foreground bias. It
is normalised by the response to the fitted signal. The error is the scatter about the power of this lightcone, and
excludes cosmic variance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from eorlab.fourier import compute_mode_multiplicities, compute_wavenumbers
from eorlab.recovery.bands import Ring
from eorlab.recovery.foregrounds.covariance_model import BandCovarianceModel
from eorlab.recovery.foregrounds.likelihood import compute_noisy_cholesky, invert_cholesky
from eorlab.recovery.signal_model import (
    ANISOTROPY_PRIOR,
    ANISOTROPY_SCATTER,
    compute_basis_spectra,
    compute_fiducial_power,
    compute_mu_squared,
)
from eorlab.runtime.blas import map_in_threads, use_single_blas_thread
from eorlab.statistics.foregrounds import MIN_FILTER_RESPONSE
from eorlab.statistics.power import build_fourier_kernel, find_bin_indices

# This fraction of the fiducial power is added to the fitted power, so that noise-only data have non-zero weights.
SIGNAL_FLOOR_FRACTION = 0.01
DETECTION_SIGMAS = 5.0
# At the wedge edge, power fitted as foreground may be signal. This fraction of it is added to the error, and also to
# the estimate if a signal is detected.
FOREGROUND_AMBIGUITY_FRACTION = 0.5
# The signal is non-Gaussian, so the power in contaminated modes may differ from the rest by this fraction.
UNMEASURED_MODE_SCATTER = 0.3
# The lower limit of the power envelope along a band, as a fraction of its mean.
MIN_ENVELOPE_FRACTION = 0.03
MAX_PERIODIC_K = 0.2  # 1/Mpc
# Detection uses only k∥ above the wedge edge times this factor, or above the edge plus `MAX_PERIODIC_K`.
WEDGE_MARGIN_FACTOR = 1.6
# The weights assume this multiple of the fitted excess, since its model error does not average down.
EXCESS_INFLATION = 2.0
# The edges in 1/Mpc of the shells in which the anisotropy is measured.
ANISOTROPY_EDGES = np.geomspace(0.1, 0.5, 6)
MAX_ANISOTROPY = 0.3  # a steeper slope may be residual foregrounds, so the rest of it is only added to the error
# Below this k⊥, in 1/Mpc, the steepest basis spectrum also fits the tail of the wedge, so it is ambiguous.
MAX_TAIL_K = 0.12


@dataclass(frozen=True, eq=False)
class FilteredRing:
    """A sampled ring's C⁻¹, and its covariances M as C⁻¹MC⁻¹, over all channels.

    `residual` is the data less the `noise`, the `foreground` and the fitted `excess`. `systematics` are the 1σ errors
    of the last.
    """

    inverse: np.ndarray
    residual: np.ndarray
    noise: np.ndarray
    foreground: np.ndarray
    excess: np.ndarray
    systematics: list[np.ndarray]
    measured: np.ndarray


class Amplitudes(NamedTuple):
    """Measured power divided by model power, its error and the subtracted excess, with shape (bin, block).

    The last block is the union of the others, and `covariance` is between its bins. For that block, `mu_squared` is
    the mean μ² of the measured modes, and `sample_error` is the error including cosmic variance.
    """

    value: np.ndarray
    error: np.ndarray
    leakage: np.ndarray
    covariance: np.ndarray
    mu_squared: np.ndarray
    sample_error: np.ndarray


class BinSums(NamedTuple):
    """Sums over rings, with shape (bin, block); `systematics` has a first axis for the model's errors.

    `estimate` is the weighted data less its bias, whose subtracted parts are `excess` and `foreground`. `response` is
    its expectation for the model's signal, and `target` that of the bin's true, unweighted power. The `mu2` sums weight
    those by μ². The variances and `cross_covariance` are those of the estimate and the true power.
    """

    systematics: np.ndarray
    estimate: np.ndarray
    excess: np.ndarray
    foreground: np.ndarray
    response: np.ndarray
    target: np.ndarray
    unmeasured_power: np.ndarray
    mu2_response: np.ndarray
    mu2_target: np.ndarray
    estimate_variance: np.ndarray
    signal_variance: np.ndarray
    noise_level_variance: np.ndarray
    target_variance: np.ndarray
    cross_covariance: np.ndarray


class BandPower:
    """The quadratic estimator for the band of `model`.

    `power` is the model power, with shape (ring, k∥), and `envelope` its relative amplitude in each block.
    `significance` is the detection significance in σ, and `systematic_fraction` the fraction of its variance that is
    model error. `anisotropy` is the fractional slope of the power in μ². `has_only_limits` is set if a null test fails.
    """

    @use_single_blas_thread()
    def __init__(self, model: BandCovarianceModel) -> None:
        self.model, self.band, band = model, model.band, model.band
        self.has_only_limits = False
        channel_count, edges = len(band.unflagged), band.block_edges
        self.k_par, self.multiplicities = (
            compute_wavenumbers(channel_count, band.depth_mpc, real=True),
            compute_mode_multiplicities(channel_count),
        )
        self._fourier_basis = build_fourier_kernel(band.distances_mpc).view(np.float32)
        self._voxel_volume = band.cell_mpc**2 * band.depth_mpc
        blocks = np.digitize(np.arange(channel_count), edges) == np.arange(1, len(edges))[:, None]
        self._blocks = np.vstack([blocks, blocks.any(0)]).astype(np.float32)

        def compute_floored_power(k_perp: float, k_par: np.ndarray) -> np.ndarray:
            return model.compute_signal_power(k_perp, k_par) + SIGNAL_FLOOR_FRACTION * compute_fiducial_power(
                np.hypot(k_perp, k_par)
            )

        self.signal_covariances = [
            band.delays.compute_covariance(compute_floored_power(ring.k, band.delays.k)).astype(np.float32)
            for ring in band.rings
        ]
        self._weights = [self._compute_spectrum(signal) for signal in self.signal_covariances]
        contaminants = zip(
            model.foregrounds, model.projection_covariances, model.excess_covariances, *model.systematics, strict=True
        )
        self._filtered_rings = [
            self._filter_ring(ring, signal, weights, *next(contaminants)) if ring.effective_count else None
            for ring, signal, weights in zip(band.rings, self.signal_covariances, self._weights, strict=True)
        ]
        self.significance, self.systematic_fraction, envelope = self._detect_signal()
        products: np.ndarray = envelope * envelope[:, None]
        scale: np.ndarray = np.sqrt(products)
        self.signal_covariances = [signal * scale for signal in self.signal_covariances]
        self.power = (
            np.array([self._compute_spectrum(signal) for signal in self.signal_covariances]) * self._voxel_volume
        )
        self.envelope = self._blocks @ envelope / self._blocks.sum(1) / envelope.mean()
        self._slope, self._slope_error = 0.0, float(np.hypot(ANISOTROPY_PRIOR, ANISOTROPY_SCATTER))
        self.anisotropy, self.anisotropy_error = self._measure_anisotropy()
        if self.significance >= DETECTION_SIGMAS:
            gain = 1 / (1 + (self.anisotropy_error / ANISOTROPY_PRIOR) ** 2)
            self._slope = float(np.clip(gain * self.anisotropy, -MAX_ANISOTROPY, MAX_ANISOTROPY))
            self._slope_error = float(
                np.linalg.norm(
                    [ANISOTROPY_PRIOR * np.sqrt(1 - gain), ANISOTROPY_SCATTER, gain * self.anisotropy - self._slope]
                )
            )

    def estimate_amplitudes(self, labels: np.ndarray, bin_count: int) -> Amplitudes:
        """Estimate the bin amplitudes. `labels`, shape (ring, k∥), are bin indices, ignored if ≥ `bin_count`."""
        window = self.band.measurement.window
        ring_sums = map_in_threads(partial(self._sum_ring, bin_count), count(), labels)
        sums = BinSums(*(np.sum(terms, 0) for terms in zip(*ring_sums, strict=True)))
        # A redshift bin needs more than half of its channels unflagged. The last block, their union, is exempt.
        has_data = np.r_[(self._blocks @ self.band.unflagged / self._blocks.sum(1))[:-1] > 0.5, True]
        response = np.where((sums.response > 0) & has_data, sums.response, np.nan)
        target = np.where(sums.target > 0, sums.target, np.nan)
        correlation, inflation = self._compute_bin_correlation(labels, bin_count)
        # `effective_count` counts the independent modes of the signal. The noise fills the image, and so has more.
        fraction, noise_factor = self.band.independent_fraction, self.band.independent_fraction * inflation[:, None]
        variance = (sums.estimate_variance - sums.signal_variance) * noise_factor / response**2
        variance += sums.signal_variance * (1 + (window.taper_scatter if window else 0)) / response**2
        variance += (sums.target_variance / target**2 - 2 * sums.cross_covariance / (response * target)) / fraction
        variance = variance.clip(0) + sums.noise_level_variance * noise_factor / response**2
        # The bin also holds modes that are not measured, whose μ² differs.
        mu2_offsets = sums.mu2_response / response - sums.mu2_target / target
        k = np.hypot([[ring.k] for ring in self.band.rings], self.k_par).ravel()
        # The slope fades beyond the shells in which it is measured.
        fades = np.bincount(labels.ravel(), (ANISOTROPY_EDGES[-1] / k).clip(max=1) ** 4, bin_count)[:bin_count]
        fades /= np.bincount(labels.ravel(), minlength=bin_count)[:bin_count].clip(1)
        correction = 1 / (1 + self._slope * fades[:, None] * mu2_offsets)
        variance += np.square(self._slope_error * mu2_offsets)
        variance += (UNMEASURED_MODE_SCATTER * sums.unmeasured_power / target) ** 2
        ambiguous_power = FOREGROUND_AMBIGUITY_FRACTION * sums.foreground
        shifts = np.array([ambiguous_power, *sums.systematics]) / response
        deviations = np.sqrt(variance[:, -1])
        covariance = correlation * np.outer(deviations, deviations) + shifts[..., -1].T @ shifts[..., -1]
        estimate = sums.estimate + ambiguous_power * (self.significance >= DETECTION_SIGMAS)
        return Amplitudes(
            estimate / response * correction,
            np.sqrt(variance + np.square(shifts).sum(0)) * correction,
            sums.excess / response * correction,
            covariance * np.outer(correction[:, -1], correction[:, -1]),
            (sums.mu2_response / response)[:, -1],
            np.sqrt(sums.estimate_variance / response**2 + np.square(shifts).sum(0))[:, -1],
        )

    def _sum_ring(self, bin_count: int, ring_index: int, labels: np.ndarray) -> BinSums:
        """Return the contribution of one ring, whose k∥ have the bin indices `labels`."""
        ring, filtered = self.band.rings[ring_index], self._filtered_rings[ring_index]
        signal, weights = self.signal_covariances[ring_index], self._weights[ring_index]
        mu_squared, shape = compute_mu_squared(ring.k, self.k_par), (bin_count, len(self._blocks))
        sums = BinSums(np.zeros((len(self.model.systematics), *shape)), *np.zeros((len(BinSums._fields) - 1, *shape)))
        if filtered:
            cross = filtered.inverse @ signal
            # C⁻¹ needs double precision to cancel the foregrounds, but its products with the signal do not.
            cross, filtered_signal = cross.astype(np.float32), (cross @ filtered.inverse).astype(np.float32)
            total = filtered_signal + filtered.noise + filtered.foreground + filtered.excess
            mode_responses = self._compute_spectrum(filtered_signal) * weights**2
        for index in np.unique(labels[labels < bin_count]):
            in_bin = labels == index
            bin_filter, mode_weights = self._build_filter(in_bin), in_bin * self.multiplicities * weights
            sums.target[index] = ring.mode_count * self._sum_by_block(bin_filter, signal)
            sums.mu2_target[index] = sums.target[index] * np.average(mu_squared, weights=mode_weights)
            sums.target_variance[index] = ring.mode_count * self._compute_covariance(signal, bin_filter, bin_filter)
            if not filtered:
                continue
            sums.unmeasured_power[index] = sums.target[index] * np.average(~filtered.measured, weights=mode_weights)
            if not (is_measured := in_bin & filtered.measured).any():
                continue
            mode_count, weighted_filter = ring.effective_count, self._build_filter(is_measured * weights**2)
            terms = filtered.residual, filtered.excess, filtered_signal, filtered.foreground, filtered.noise
            estimate, excess, response, foreground, noise, *systematics = (
                mode_count * self._sum_by_block(weighted_filter, term) for term in (*terms, *filtered.systematics)
            )
            sums.estimate[index], sums.excess[index] = estimate, excess
            sums.response[index], sums.foreground[index] = response, foreground
            sums.systematics[:, index] = np.reshape(systematics, (-1, shape[1]))
            response_weights = is_measured * self.multiplicities * mode_responses + 1e-300
            sums.mu2_response[index] = response * np.average(mu_squared, weights=response_weights)
            sums.noise_level_variance[index] = noise**2 * self._compute_noise_level_variance(ring)
            sums.estimate_variance[index] = mode_count * self._compute_covariance(
                total, weighted_filter, weighted_filter
            )
            sums.cross_covariance[index] = mode_count * self._compute_covariance(cross, weighted_filter, bin_filter)
            if self.band.measurement.window:
                covariance = self._compute_covariance(filtered_signal, weighted_filter, weighted_filter)
                sums.signal_variance[index] = mode_count * covariance
        return sums

    def _measure_anisotropy(self) -> tuple[float, float]:
        """Return the fractional slope of the power in μ² at constant k, and its error, which is infinite if unknown."""
        k_perp, shell_count = np.array([[ring.k] for ring in self.band.rings]), len(ANISOTROPY_EDGES) - 1
        shells = find_bin_indices(np.hypot(k_perp, self.k_par), ANISOTROPY_EDGES)
        amplitudes = self.estimate_amplitudes(
            2 * shells + (compute_mu_squared(k_perp, self.k_par) > 0.5), 2 * shell_count
        )
        values, errors, mu_squared = (
            array.reshape(-1, 2) for array in (amplitudes.value[:, -1], amplitudes.sample_error, amplitudes.mu_squared)
        )
        # Each shell has its own level, which is the weighted mean of its two halves.
        levels = np.sum(values / errors**2, 1) / np.sum(errors**-2.0, 1)
        responses, precisions = levels.clip(0) * np.diff(mu_squared)[:, 0], 1 / np.square(errors).sum(1)
        if not (information := np.nansum(precisions * responses**2)):
            return 0.0, np.inf
        return float(np.nansum(precisions * responses * np.diff(values)[:, 0]) / information), float(information**-0.5)

    def compute_window_fractions(self, labels: np.ndarray, bin_count: int) -> np.ndarray:
        """Return, over (bin, bin), how much of the first bin's response is to the model's power in the second."""
        responses = np.zeros((len(labels), bin_count, len(self.k_par)))
        for index, filtered, gains in self._iter_bin_gains(labels, bin_count):
            responses[index] = (
                self.band.rings[index].effective_count * gains @ self._compute_mode_products(filtered.inverse)
            )
        sources = np.tensordot(responses, self.band.ring_couplings[0], (0, 0)) * (self.power * self.multiplicities).T
        return np.asarray(sources.reshape(bin_count, -1) @ (labels.T.reshape(-1, 1) == np.arange(bin_count)))

    def iter_detection_matrices(self) -> Iterator[tuple[Ring, np.ndarray]]:
        """Yield each sampled ring with the matrix, over unflagged channels, of one mode's detection statistic."""
        for ring, filtered in zip(self.band.rings, self._filtered_rings, strict=True):
            if filtered:
                inverse = filtered.inverse[:, self.band.unflagged]
                matrix = inverse.T @ self._build_detection_filter(ring, filtered) @ inverse
                yield ring, (matrix + matrix.T) / 2  # bright foregrounds amplify the filter's float32 asymmetry

    def _iter_bin_gains(self, labels: np.ndarray, bin_count: int) -> Iterator[tuple[int, FilteredRing, np.ndarray]]:
        """Yield each sampled ring's index and the weight of its modes in each bin, with shape (bin, k∥)."""
        for index, filtered in enumerate(self._filtered_rings):
            if filtered:
                gains = filtered.measured * self._weights[index] ** 2 * self.multiplicities
                yield index, filtered, (labels[index] == np.arange(bin_count)[:, None]) * gains

    def _compute_bin_correlation(self, labels: np.ndarray, bin_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the correlation of the bins' statistical errors, and the taper's factor on each variance."""
        roots = np.zeros((bin_count, len(labels), len(self.k_par)))
        for index, filtered, gains in self._iter_bin_gains(labels, bin_count):
            signal = filtered.inverse @ self.signal_covariances[index] @ filtered.inverse
            total = signal + filtered.noise + filtered.foreground + filtered.excess
            values, vectors = np.linalg.eigh(self._compute_mode_products(total) - self._compute_mode_products(signal))
            root = vectors * np.sqrt(self.band.rings[index].effective_count * values.clip(0)) @ vectors.T
            roots[:, index] = gains @ root
        covariance = np.tensordot(roots, self.band.ring_couplings[1] @ roots, ((1, 2), (1, 2)))
        variances = covariance.diagonal().clip(1e-300)
        inflation = variances / np.square(roots).sum((1, 2)).clip(1e-300)
        return covariance / np.outer(np.sqrt(variances), np.sqrt(variances)), inflation

    def _filter_ring(
        self,
        ring: Ring,
        signal: np.ndarray,
        weights: np.ndarray,
        foreground: np.ndarray,
        removed: np.ndarray,
        excess: np.ndarray,
        *systematics: np.ndarray,
    ) -> FilteredRing:
        # Modes below `MAX_PERIODIC_K` are modelled as periodic, so that they do not mix where uncontaminated. Higher k∥
        # are non-periodic, so that the discontinuity between the ends of the band does not leak into them.
        unflagged, high_pass = self.band.unflagged, self._build_filter(self.k_par > MAX_PERIODIC_K)
        signal = self._build_filter(weights * (self.k_par <= MAX_PERIODIC_K)) + high_pass @ signal @ high_pass
        total = self.band.select_unflagged(signal) + foreground + removed + EXCESS_INFLATION * excess
        root = invert_cholesky(compute_noisy_cholesky(total, ring.noise_variance))
        inverse = np.zeros((len(unflagged), unflagged.sum()))
        inverse[unflagged] = root.T @ root
        padded_inverse, padded_excess = np.zeros((2, len(unflagged), len(unflagged)))
        padded_inverse[:, unflagged], padded_excess[np.ix_(unflagged, unflagged)] = inverse, excess
        variances = weights + ring.noise_variance.mean() + EXCESS_INFLATION * self._compute_spectrum(padded_excess)
        response = self._compute_spectrum(padded_inverse) * variances / unflagged.mean()
        biases = np.diag(ring.noise_variance), foreground, excess
        residual, noise, foreground, excess, *errors = (
            (inverse @ matrix @ inverse.T).astype(np.float32)
            for matrix in (ring.covariance - sum(biases), *biases, *systematics)
        )
        is_measured = response > MIN_FILTER_RESPONSE
        return FilteredRing(padded_inverse, residual, noise, foreground, excess, errors, is_measured)

    def _build_detection_filter(self, ring: Ring, filtered: FilteredRing) -> np.ndarray:
        # Foreground leakage just beyond the wedge could be detected as signal, so a margin is excluded.
        edge = self.k_par[filtered.measured.argmax()]
        beyond_margin = self.k_par >= min(WEDGE_MARGIN_FACTOR * edge, edge + MAX_PERIODIC_K)
        # The fitted spectrum would favour whichever modes have an excess, and so bias the null case.
        weights = compute_fiducial_power(np.hypot(ring.k, self.k_par)) / self._voxel_volume
        return self._build_filter((filtered.measured & beyond_margin) * weights)

    def _compute_tail_covariance(self, ring: Ring, filtered: FilteredRing) -> np.ndarray | float:
        """Return the filtered covariance of the part of the fitted signal in `ring` that may be a foreground's tail."""
        if ring.k > MAX_TAIL_K or not self.model.has_foregrounds:
            return 0.0
        power = (
            FOREGROUND_AMBIGUITY_FRACTION
            * self.model.weights[0]
            * compute_basis_spectra(ring.k, self.band.delays.k)[:, 0]
        )
        return np.asarray(filtered.inverse @ self.band.delays.compute_covariance(power) @ filtered.inverse)

    def _detect_signal(self) -> tuple[float, float, np.ndarray]:
        """Return `significance`, `systematic_fraction` and the relative signal power in each channel."""
        estimate, response = np.zeros((2, len(self.band.unflagged)))
        deviations, foreground, shifts = np.zeros(len(self.band.rings)), 0.0, np.zeros(len(self.model.systematics))
        for index, (ring, filtered) in enumerate(zip(self.band.rings, self._filtered_rings, strict=True)):
            if not filtered:
                continue
            mode_count, weighted_filter = ring.effective_count, self._build_detection_filter(ring, filtered)
            filtered_signal = filtered.inverse @ self.signal_covariances[index] @ filtered.inverse
            estimate += mode_count * np.sum(
                weighted_filter * (filtered.residual - self._compute_tail_covariance(ring, filtered)), 1
            )
            response += mode_count * np.sum(weighted_filter * filtered_signal, 1)
            noise_bias, foreground_bias, *errors = (
                mode_count * self._sum_by_block(weighted_filter, matrix)[-1]
                for matrix in (filtered.noise, filtered.foreground, *filtered.systematics)
            )
            null = filtered.noise + filtered.foreground + filtered.excess
            variance = mode_count * self._compute_covariance(null, weighted_filter, weighted_filter)[-1]
            deviations[index] = np.sqrt(max(variance, 0) + noise_bias**2 * self._compute_noise_level_variance(ring))
            foreground, shifts = foreground + foreground_bias, shifts + errors
        if not deviations.any():
            return 0.0, 0.0, np.ones(len(estimate), np.float32)
        variance = self.band.independent_fraction * deviations @ self.band.ring_couplings[1] @ deviations
        variance += (FOREGROUND_AMBIGUITY_FRACTION * foreground) ** 2 + shifts @ shifts
        significance = float(self._blocks[-1] @ estimate / np.sqrt(variance))
        basis = np.polynomial.legendre.legvander(np.linspace(-1, 1, len(estimate)), 2)
        # The ridge penalty scales as 1 / significance², so the envelope of a weak signal is nearly constant.
        regulariser = np.diag([0, 1, 1]) * response.sum() * 4 / max(significance, 0.1) ** 2
        envelope = basis @ np.linalg.solve(basis.T * response @ basis + regulariser, basis.T @ estimate)
        envelope = envelope.clip(MIN_ENVELOPE_FRACTION * max(envelope.mean(), 1)).astype(np.float32)
        return significance, float(shifts @ shifts / variance), envelope

    def _compute_noise_level_variance(self, ring: Ring) -> float:
        """Return the fractional variance of the noise level of `ring`; 0 unless it is estimated from a realisation."""
        return (
            2 / (ring.effective_count * self.band.unflagged.sum()) if self.band.measurement.is_noise_estimated else 0.0
        )

    def _build_filter(self, gains: np.ndarray) -> np.ndarray:
        """Return the line-of-sight filter matrix with the given `gains` at each k∥."""
        gains = np.repeat(gains * self.multiplicities, 2).astype(np.float32)
        basis = self._fourier_basis[:, gains > 0]
        return basis * gains[gains > 0] @ basis.T

    def _compute_spectrum(self, covariance: np.ndarray) -> np.ndarray:
        return np.sum(covariance @ self._fourier_basis * self._fourier_basis, 0, float).reshape(-1, 2).sum(1)

    def _compute_mode_products(self, matrix: np.ndarray) -> np.ndarray:
        """Return the squared modulus of `matrix` between each pair of k∥."""
        products = np.square(self._fourier_basis.T @ matrix @ self._fourier_basis, dtype=float)
        return np.asarray(products.reshape(len(self.k_par), 2, -1, 2).sum((1, 3)))

    def _sum_by_block(self, filter_matrix: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        return self._blocks @ np.sum(filter_matrix * covariance, 1, float)

    def _compute_covariance(self, cross: np.ndarray, first_filter: np.ndarray, second_filter: np.ndarray) -> np.ndarray:
        """Return, per block, the covariance of two filtered estimates from Gaussian vectors with covariance `cross`."""
        left, right = first_filter @ cross, cross @ second_filter
        return np.sum(self._blocks @ (cross * (left @ second_filter) + left * right) * self._blocks, 1, float)


def combine_significances(powers: Sequence[BandPower]) -> float:
    """Return the significance of the best of `powers`, or of their sum, in which the model errors add coherently."""
    significances, fractions = np.array([(power.significance, power.systematic_fraction) for power in powers]).T
    variance = np.sum(1 - fractions) + np.sqrt(fractions).sum() ** 2
    return float(max(significances.max(), significances.sum() / np.sqrt(variance)))


def apply_quadratic_form(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return d† `matrix` d for each of the complex `rows` d."""
    return np.asarray(np.sum(rows @ matrix * rows.conj(), 1).real)
