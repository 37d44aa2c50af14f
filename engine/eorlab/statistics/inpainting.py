"""Inpainting of a MAPS that has flagged channels, with its uncertainty.

Each sky mode is modelled as a Gaussian process along the line of sight, fitted to the unflagged channels. Conditional
on those, the flagged values have the Wiener-filter mean and a covariance Σ. The expected MAPS of the unflagged cube is
the MAPS of that mean, plus Σ.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg, ndimage, sparse

from eorlab.statistics.foregrounds import MAX_SMOOTH_LEAKAGE

# Maximum number of preceding channels from which a channel is predicted.
MAX_AUTOREGRESSION_ORDER = 4
# e-folding lengths, in channels, of the weights in the local fits of the correlation shape and of the variance.
SHAPE_DECAY_CHANNELS = 16
VARIANCE_DECAY_CHANNELS = 4
# Number of alternating fitting and inpainting steps when a wedge is filtered.
ITERATION_COUNT = 4
# A redshift bin with at least this fraction of flagged channels is not measured.
MAX_FLAGGED_FRACTION = 0.5
# Relative scatter of the power in a gap about that in adjacent channels, fully correlated between modes.
GAP_POWER_SCATTER = 0.1
# The wedge filter spreads a gap along the band. Inpainted power above LOCAL_POWER_FACTOR × flagged fraction × power
# is attributed to gaps in other redshift bins, and has the larger relative scatter LEAKED_POWER_SCATTER.
LEAKED_POWER_SCATTER = 0.35
LOCAL_POWER_FACTOR = 3
# A bin is masked if the flags cause a larger relative scatter than this. A 10% error is then 4σ.
MAX_RELATIVE_SCATTER = 0.025
# Keeps the fit finite where the power is zero. Relative to the mean power.
_POWER_FLOOR = 1e-7


class InpaintedMaps(NamedTuple):
    """The expected MAPS and its Σ term, both with shape (annulus, channel, channel)."""

    maps: np.ndarray
    covariance: np.ndarray


def inpaint_maps(maps: np.ndarray, flagged: np.ndarray, projectors: np.ndarray | None = None) -> InpaintedMaps:
    """Return the expected MAPS of the cube without flags.

    `maps` has shape (annulus, channel, channel), and comes from modes with every contribution of the `flagged` channels
    removed. `projectors` is each annulus's wedge filter, if any, built as if no channel were flagged.

    Examples
    --------
    >>> from eorlab.statistics.inpainting import inpaint_maps
    >>> flagged = np.arange(9) == 7
    >>> float(inpaint_maps(np.diag(3.0 * ~flagged)[None], flagged).maps[0, 7, 7].round(3))
    3.0
    """
    inpainted = InpaintedMaps(np.zeros_like(maps), np.zeros_like(maps))
    for index in np.flatnonzero(maps.any((1, 2))):
        annulus = maps[index].astype(float)
        inpainted.maps[index], inpainted.covariance[index] = (
            _inpaint_channels(annulus, flagged)
            if projectors is None
            else _inpaint_clean_modes(annulus, flagged, projectors[index].astype(float))
        )
    return inpainted


def estimate_inpainting_error(
    inpainted_power: np.ndarray, power: np.ndarray, flagged_fraction: np.ndarray
) -> np.ndarray:
    """Estimate the error of `inpainted_power`, the part of `power` due to Σ, given each bin's `flagged_fraction`.

    Examples
    --------
    >>> from eorlab.statistics.inpainting import estimate_inpainting_error
    >>> estimate_inpainting_error(np.array(5.0), np.array(100.0), np.array(0.05)).item()
    0.5
    """
    leaked_power = (abs(inpainted_power) - LOCAL_POWER_FACTOR * flagged_fraction * abs(power)).clip(0)
    return np.hypot(GAP_POWER_SCATTER * inpainted_power, LEAKED_POWER_SCATTER * leaked_power)


def project_out_flags(projector: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """Restrict the wedge filter `projector` so that its output is independent of the `flagged` channels.

    Examples
    --------
    >>> from eorlab.statistics.inpainting import project_out_flags
    >>> project_out_flags(np.eye(3), np.array([False, True, False])).diagonal().tolist()
    [1.0, 0.0, 1.0]
    """
    flagged_basis = _compute_flagged_basis(projector, flagged)
    return projector - flagged_basis @ flagged_basis.T


def _compute_flagged_basis(projector: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span the image of the `flagged` channels under `projector`."""
    basis, singular_values, _ = linalg.svd(projector[:, flagged].astype(float), full_matrices=False)
    return basis[:, singular_values > MAX_SMOOTH_LEAKAGE]


def _compute_local_mean(values: np.ndarray, weights: np.ndarray, decay_length: float) -> np.ndarray:
    """Average `values` along axis 0, with `weights` times an exponential kernel of `decay_length` entries."""
    kernel = linalg.toeplitz(np.exp(-(np.arange(len(weights)) / decay_length).clip(max=100))) * weights
    return np.tensordot(kernel / kernel.sum(1, keepdims=True), values, 1)


def _inpaint_channels(maps: np.ndarray, flagged: np.ndarray) -> InpaintedMaps:
    """Inpaint `maps` with a non-stationary autoregressive model, fitted to windows with no `flagged` channel."""
    channel_count, flagged_indices = len(flagged), np.flatnonzero(flagged)
    # The highest order at which over 30% of the windows are unflagged.
    order = max(
        m
        for m in range(MAX_AUTOREGRESSION_ORDER + 1)
        if not m or (~sliding_window_view(flagged, m + 1).any(1)).mean() > 0.3
    )
    windows = sliding_window_view(np.arange(channel_count), order + 1)
    is_unflagged = ~flagged[windows].any(1)
    blocks = maps[windows[:, :, None], windows[:, None]] + _POWER_FLOOR * maps.diagonal().mean() * np.eye(order + 1)
    power = _compute_local_mean(blocks.trace(0, 1, 2), is_unflagged, VARIANCE_DECAY_CHANNELS)[:, None, None]
    shapes = _compute_local_mean(blocks / power, is_unflagged, SHAPE_DECAY_CHANNELS)
    filters = np.linalg.inv(shapes)[:, -1]
    innovation_variance = np.einsum("ti,tij,tj->t", filters, blocks, filters)
    local_variance = _compute_local_mean(innovation_variance, is_unflagged, VARIANCE_DECAY_CHANNELS)
    rows = np.repeat(np.arange(len(windows)), order + 1)
    whitener = sparse.csr_array(((filters / np.sqrt(local_variance)[:, None]).ravel(), (rows, windows.ravel())))
    precision = (whitener.T @ whitener).toarray()
    precision[:order, :order] += np.linalg.inv((shapes * power)[0, :order, :order])

    covariance = np.linalg.inv(precision[np.ix_(flagged_indices, flagged_indices)])
    wiener_filter = -covariance @ (precision[flagged_indices] * ~flagged)
    maps[flagged_indices] = wiener_filter @ maps
    maps[:, flagged_indices] = maps @ wiener_filter.T
    gap_covariance = np.zeros_like(maps)
    gap_covariance[np.ix_(flagged_indices, flagged_indices)] = covariance
    return InpaintedMaps(maps + gap_covariance, gap_covariance)


def _inpaint_clean_modes(maps: np.ndarray, flagged: np.ndarray, projector: np.ndarray) -> InpaintedMaps:
    """Inpaint `maps` with one k∥ spectrum and a variance that varies by channel, using no modes inside the wedge."""
    flagged_basis, inpainted = _compute_flagged_basis(projector, flagged), maps
    active_projector = projector - flagged_basis @ flagged_basis.T
    weights = active_projector.diagonal().clip(1e-9)
    for _ in range(ITERATION_COUNT):
        response = _compute_smoothed_spectrum(active_projector)
        spectrum = _compute_smoothed_spectrum(inpainted).clip(0) / response.clip(1e-9)
        gains = (response > 0.01) / np.sqrt(spectrum + _POWER_FLOOR * spectrum[response > 0.01].max(initial=1e-20))
        whitener = fft.irfft(fft.rfft(projector) * gains, len(maps)).T
        innovation_variance = ((whitener @ inpainted) * whitener).sum(1) / active_projector.diagonal().clip(1e-9)
        local_variance = _compute_local_mean(innovation_variance, weights, 2 * VARIANCE_DECAY_CHANNELS).clip(
            _POWER_FLOOR
        )
        # The filter spreads each channel's variance along the band. The variance of its null space has no effect.
        white_covariance = projector * local_variance @ projector + local_variance.mean() * (
            np.eye(len(maps)) - projector
        )
        precision = np.linalg.solve(white_covariance, projector @ (whitener @ flagged_basis)).T @ whitener
        covariance = linalg.pinvh(precision @ flagged_basis)
        wiener_filter = -covariance @ precision
        cross = flagged_basis @ (wiener_filter @ maps)
        gap_covariance = flagged_basis @ covariance @ flagged_basis.T
        inpainted, active_projector = (
            maps + cross + cross.T + (cross @ wiener_filter.T) @ flagged_basis.T + gap_covariance,
            projector,
        )
    return InpaintedMaps(inpainted, gap_covariance)


def _compute_smoothed_spectrum(maps: np.ndarray) -> np.ndarray:
    """Return the smoothed power at each k∥ ≥ 0 of the whole band, from one annulus's `maps`."""
    channel_indices = np.arange(len(maps))
    autocorrelation = maps[channel_indices[:, None], (channel_indices[:, None] + channel_indices) % len(maps)].mean(0)
    return ndimage.gaussian_filter1d(fft.rfft(autocorrelation).real, max(1.5, len(maps) / 100), mode="mirror")
