"""Split a measurement into bands of channels and rings in k⊥. The linear algebra is done per band and ring."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from eorlab.errors import EorlabError
from eorlab.fourier import compute_k_perp, compute_mode_multiplicities
from eorlab.lightcone import Lightcone
from eorlab.recovery.data import CHANNEL_DIFFERENCES, MIN_UNFLAGGED_CHANNELS, PER_CHANNEL_FIELDS, Measurement
from eorlab.recovery.signal_model import DelayBasis, compute_fiducial_power
from eorlab.statistics.binning import REDSHIFT_BIN_MPC
from eorlab.telescope.noise import compute_sky_wavenumbers

# A longer lightcone is split into overlapping bands, so that the cost is linear in its length.
MAX_BAND_LENGTH_MPC = 400.0
MAX_BAND_CHANNELS = 320
# The margin on each side of a band, as a fraction of its length.
OVERLAP_FRACTION = 0.15
# Foregrounds and signal cannot be separated in fewer channels, so this overrides `MAX_BAND_LENGTH_MPC`.
MIN_BAND_CHANNELS = 12
RING_RATIO = 1.12  # outer over inner k⊥ of a ring
# A mode is excluded if its mean noise variance exceeds this multiple of the fiducial signal variance.
MAX_NOISE_TO_SIGNAL = 1e3
# A mode is excluded if its noise variance in any channel exceeds this multiple of its mean.
MAX_NOISE_NONUNIFORMITY = 5.0
# The leakage spectrum is extrapolated as a constant below this k∥, in fundamental modes, where it is not measured.
MIN_LEAKAGE_MODE = 4


@dataclass(frozen=True, eq=False)
class Ring:
    """The usable sky modes near one k⊥, over the unflagged channels of a band.

    `k` is the mean k⊥ in 1/Mpc, and `mode_count` counts the modes of the full Fourier plane, usable or not.
    `mode_indices` are the flat indices of the usable modes, and `relative_noise_variance` is their noise variance
    divided by `noise_variance`. `covariance` is their weighted sample covariance between channels, and `noise_variance`
    is the noise contribution to its diagonal, both in mK². `effective_count` is the effective number of independent
    real vectors in that sample. `leakage_power` is the predicted leakage of the PSF at each delay, in mK² Mpc³.
    """

    k: float
    mode_count: int
    mode_indices: np.ndarray
    relative_noise_variance: np.ndarray
    covariance: np.ndarray
    noise_variance: np.ndarray
    effective_count: float
    leakage_power: np.ndarray | None = None


class Band:
    """A range of `channels` of `measurement`.

    `block_edges` are the redshift bin edges, in channels from the start of the band. The channels outside them are
    margins that overlap the neighbouring bands.
    """

    def __init__(self, measurement: Measurement, channels: slice, block_edges: np.ndarray) -> None:
        lightcone = measurement.lightcone
        self.measurement, self.channels, self.block_edges = measurement, channels, block_edges
        self.unflagged = ~lightcone.flagged[channels]
        self.channel_indices = np.arange(lightcone.shape[2])[channels][self.unflagged]
        self.redshifts, self.distances_mpc = lightcone.redshifts[channels], lightcone.distances_mpc[channels]
        self.cell_mpc, self.depth_mpc = lightcone.cell_size_mpc, float(np.diff(self.distances_mpc).mean())
        self.delays = DelayBasis(self.distances_mpc, self.depth_mpc, self.cell_mpc)
        k_perp = compute_sky_wavenumbers(lightcone)
        multiplicities = np.broadcast_to(compute_mode_multiplicities(lightcone.shape[1]), k_perp.shape).ravel()
        k_perp = k_perp.ravel()
        labels = _label_rings(k_perp[1:])
        self.independent_fraction = measurement.window.independent_fraction if measurement.window else 1.0
        groups = (np.flatnonzero(labels == label) + 1 for label in np.unique(labels))
        self.rings = [self._build_ring(mode_indices, k_perp, multiplicities) for mode_indices in groups]
        self.sampled_rings = [ring for ring in self.rings if ring.effective_count]

    def get_modes(self, mode_indices: np.ndarray, modes: np.ndarray | None = None) -> np.ndarray:
        """Return `modes`, by default the data, at the flat `mode_indices`, with shape (mode, unflagged channel)."""
        return self._select_rows(self.measurement.modes if modes is None else modes, mode_indices)

    @cached_property
    def ring_couplings(self) -> tuple[np.ndarray, np.ndarray]:
        """The coupling between `rings` of the signal, and of the noise. See `SkyWindow.compute_mode_couplings`."""
        if (window := self.measurement.window) is None:
            return np.eye(len(self.rings)), np.eye(len(self.rings))
        labels = _label_rings(compute_k_perp(window.taper.shape, self.cell_mpc).ravel()[1:])
        masks = np.pad(labels == np.unique(labels)[:, None], [(0, 0), (1, 0)]).reshape(-1, *window.taper.shape)
        return window.compute_mode_couplings(masks.astype(float))

    def release_modes(self) -> None:
        """Free the arrays over sky modes. The rings hold all that the spectra need."""
        empty: Any = np.empty((0, 0, 0))
        self.measurement = replace(
            self.measurement,
            **{name: empty for name in PER_CHANNEL_FIELDS if getattr(self.measurement, name) is not None},
        )

    def subtract_from_noise(self, variances: Sequence[float]) -> Band:
        """Return a copy in which the mean noise variance of each sampled ring is lower by `variances`, in mK²."""
        band = copy(self)
        band.sampled_rings = [
            replace(ring, noise_variance=ring.noise_variance * (1 - variance / ring.noise_variance.mean()))
            for ring, variance in zip(self.sampled_rings, variances, strict=True)
        ]
        sampled_rings = iter(band.sampled_rings)
        band.rings = [next(sampled_rings) if ring.effective_count else ring for ring in self.rings]
        return band

    def select_unflagged(self, covariance: np.ndarray) -> np.ndarray:
        return covariance if self.unflagged.all() else covariance[np.ix_(self.unflagged, self.unflagged)]

    def _select_rows(self, values: np.ndarray, mode_indices: np.ndarray) -> np.ndarray:
        return values.reshape(-1, values.shape[2])[np.ix_(mode_indices, self.channel_indices)]

    def _build_ring(self, mode_indices: np.ndarray, k_perp: np.ndarray, multiplicities: np.ndarray) -> Ring:
        k, mode_count = (
            float(np.average(k_perp[mode_indices], weights=multiplicities[mode_indices])),
            int(multiplicities[mode_indices].sum()),
        )
        signal_variance = float(compute_fiducial_power(k)) / (self.cell_mpc**2 * self.depth_mpc)
        variance = self._select_rows(self.measurement.variance, mode_indices).astype(float)
        # One unsampled channel would leak a mode's foreground into every k∥, so the mode is excluded entirely.
        usable = (
            variance.mean(1) < MAX_NOISE_TO_SIGNAL * signal_variance
            if len(self.channel_indices) >= MIN_UNFLAGGED_CHANNELS
            else []
        )
        mode_indices, variance = mode_indices[usable], variance[usable]
        if len(mode_indices):
            is_uniform = self._has_uniform_noise(variance)
            mode_indices, variance = mode_indices[is_uniform], variance[is_uniform]
        if not len(mode_indices):
            return Ring(k, mode_count, mode_indices, np.empty(0), np.empty((0, 0)), np.empty(0), 0.0)
        mean_variances = variance.mean(1)
        if self.measurement.noise_source == CHANNEL_DIFFERENCES:  # weights from the data's own noise would bias it
            mean_variances = np.full_like(mean_variances, mean_variances.mean())
        weights = multiplicities[mode_indices] / (signal_variance + mean_variances) ** 2
        weights /= weights.sum()
        rows = self.get_modes(mode_indices) * np.sqrt(weights)[:, None]
        rows = np.vstack([rows.real, rows.imag])
        noise_variance = weights @ variance
        if self.measurement.is_noise_estimated:
            noise_variance = self._estimate_noise_variance(
                variance, weights, 2 * mean_variances / (signal_variance + mean_variances)
            )
        weighted_variances = weights * (signal_variance + mean_variances)
        effective_count = float(
            weighted_variances.sum() ** 2 / np.sum(weighted_variances**2 / multiplicities[mode_indices])
        )
        return Ring(
            k,
            mode_count,
            mode_indices,
            mean_variances / noise_variance.mean(),
            rows.T @ rows,
            noise_variance,
            effective_count * self.independent_fraction,
            self._measure_leakage_power(mode_indices, weights),
        )

    def _measure_leakage_power(self, mode_indices: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
        if self.measurement.leakage_modes is None:
            return None
        taper = np.hanning(len(self.unflagged) + 2)[1:-1][self.unflagged]
        k_par = self.delays.k.clip(
            min(MIN_LEAKAGE_MODE * 2 * np.pi / np.ptp(self.distances_mpc), self.delays.k[-1] / 2)
        )
        kernel = (
            np.exp(1j * np.outer(self.distances_mpc[self.unflagged], k_par)) * taper[:, None] / np.linalg.norm(taper)
        )
        rows = self.get_modes(mode_indices, self.measurement.leakage_modes) * np.sqrt(weights)[:, None]
        covariance = (rows.conj().T @ rows).real
        return np.asarray(np.sum(kernel.conj() * (covariance @ kernel), 0).real * self.cell_mpc**2 * self.depth_mpc)

    def _has_uniform_noise(self, variance: np.ndarray) -> np.ndarray:
        relative_variance = variance / variance.mean(1, keepdims=True)
        if self.measurement.is_noise_estimated:  # ⟨|n|⁴⟩ / ⟨|n|²⟩² = 2 for complex Gaussian modes
            return np.mean(relative_variance**2, 1) < MAX_NOISE_NONUNIFORMITY
        return (relative_variance / np.median(relative_variance, 0)).max(1) < MAX_NOISE_NONUNIFORMITY

    def _estimate_noise_variance(
        self, noise_power: np.ndarray, weights: np.ndarray, weight_slopes: np.ndarray
    ) -> np.ndarray:
        """Estimate a ring's noise variance per channel from one realisation's `noise_power`, shape (mode, channel)."""
        channel_count = noise_power.shape[1]
        # `weights` favour modes with low realised noise. Correct that bias, assuming gamma-distributed powers.
        sample_counts = 2 * channel_count / np.mean((noise_power / noise_power.mean(1, keepdims=True)) ** 2, 1).clip(2)
        debiased_variance = (weights * sample_counts / (sample_counts - weight_slopes).clip(1)) @ noise_power
        gains, coordinates = self.measurement.channel_gains[self.channel_indices], np.linspace(-1, 1, channel_count)
        slope = (
            np.polyfit(coordinates, np.log(debiased_variance / gains), 1)[0] * len(noise_power) / (len(noise_power) + 4)
        )
        profile = gains * np.exp(slope * coordinates)
        return profile * np.mean(debiased_variance / profile)


def _label_rings(k_perp: np.ndarray) -> np.ndarray:
    return np.asarray(np.floor(np.log(k_perp / k_perp.min() * 1.01) / np.log(RING_RATIO)))


def split_into_bands(measurement: Measurement) -> list[Band]:
    lightcone = measurement.lightcone
    channel_count, edges = lightcone.shape[2], compute_redshift_bin_edges(lightcone)
    band_count = int(np.ceil(max(lightcone.sides_mpc[2] / MAX_BAND_LENGTH_MPC, channel_count / MAX_BAND_CHANNELS)))
    band_count = int(np.ceil(band_count * (1 + OVERLAP_FRACTION))) if band_count > 1 else 1
    band_count = max(1, min(band_count, len(edges) - 1, channel_count // MIN_BAND_CHANNELS))
    margin, bands = round(OVERLAP_FRACTION * channel_count / band_count), []
    for first, last in pairwise(np.rint(np.linspace(0, len(edges) - 1, band_count + 1)).astype(int)):
        start, stop = max(edges[first] - margin, 0), min(edges[last] + margin, channel_count)
        bands.append(Band(measurement, slice(start, stop), edges[first : last + 1] - start))
    if not any(band.sampled_rings for band in bands):
        raise EorlabError(
            f"No sky mode of {lightcone.name} is sampled in every channel with a noise power below "
            f"{MAX_NOISE_TO_SIGNAL:g} times the fiducial signal power. Check that the cube is in mK (`unit`), or "
            "increase the integration time."
        )
    return bands


def compute_blend_weights(bands: Sequence[Band]) -> list[np.ndarray]:
    """Return the weights of each band's channels. They taper where `bands` overlap, and sum to 1 in each channel."""
    total, ramps = np.zeros(bands[0].measurement.lightcone.shape[2], np.float32), []
    for band in bands:
        indices = np.arange(len(band.unflagged), dtype=np.float32)
        ramps.append(np.minimum(indices + 1, indices[::-1] + 1) ** 2)
        total[band.channels] += ramps[-1]
    return [ramp / total[band.channels] for band, ramp in zip(bands, ramps, strict=True)]


def compute_model_noise_variance(bands: Sequence[Band]) -> np.ndarray:
    """Return the rings' model of the noise variance per sky mode and channel; infinite for modes that no band uses."""
    variance = np.full_like(bands[0].measurement.variance, np.inf, order="C")
    for band in bands:
        for ring in band.sampled_rings:
            rows = variance.reshape(-1, variance.shape[2])
            rows[np.ix_(ring.mode_indices, band.channel_indices)] = np.outer(
                ring.relative_noise_variance, ring.noise_variance
            )
    return variance


def compute_redshift_bin_edges(lightcone: Lightcone) -> np.ndarray:
    """Return the first channel index of each redshift bin, followed by the channel count."""
    channel_count = lightcone.shape[2]
    bin_count = int(np.clip(lightcone.sides_mpc[2] // REDSHIFT_BIN_MPC, 2, min(64, channel_count // 4)))
    return np.rint(np.linspace(0, channel_count, bin_count + 1)).astype(int)
