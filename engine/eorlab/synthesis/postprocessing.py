"""Post-processing for smoothed targets. Cell-wise operations add noise on the scales that smoothing suppressed."""

import numpy as np
from scipy import ndimage
from torch import Tensor

from eorlab.synthesis.fields.bands import Bands, compute_fluctuation_spectrum
from eorlab.synthesis.fields.quantiles import match_histogram

# Cells below this amplitude, in standard deviations of the cube, are treated as the interiors of smoothed bubbles.
LOW_AMPLITUDE_THRESHOLD = 0.02
SMOOTHING_WIDTH = 1.5  # of the Gaussian that ranks those cells, in cells
# A bin is suppressed if its power per mode is below this fraction of the power of white noise.
SUPPRESSED_POWER_FRACTION = 0.02
SUPPRESSION_ITERATIONS = 3


def compute_excess_power(brightness: Tensor, bands: Bands, target_log_amplitudes: Tensor) -> Tensor:
    """Return the component of `brightness` that exceeds `target_log_amplitudes` in the suppressed bins of `bands`."""
    spectrum = compute_fluctuation_spectrum(brightness)
    is_suppressed = (
        2 * target_log_amplitudes
    ).exp() / bands.mode_counts < SUPPRESSED_POWER_FRACTION / brightness.numel()
    log_gains = (target_log_amplitudes - bands.compute_log_amplitudes(spectrum)).clamp(max=0) * is_suppressed
    return -bands.compute_filter_residual(spectrum, log_gains)


def suppress_excess_power(brightness: Tensor, bands: Bands, target_log_amplitudes: Tensor) -> Tensor:
    """Subtract the excess power from `brightness`. Low-amplitude cells change less, and zeros are preserved."""
    update_weights = (brightness.abs() / LOW_AMPLITUDE_THRESHOLD).clamp(max=1)
    for _ in range(SUPPRESSION_ITERATIONS):
        brightness = brightness - update_weights * compute_excess_power(brightness, bands, target_log_amplitudes)
    return brightness


def smooth_low_amplitude_cells(cube: np.ndarray, std: float) -> np.ndarray:
    """Reorder the low-amplitude values of `cube` in place by smoothed amplitude, so that its zeros are contiguous."""
    amplitudes = abs(cube)
    is_low, local_amplitudes = (
        amplitudes < LOW_AMPLITUDE_THRESHOLD * std,
        ndimage.gaussian_filter(amplitudes, SMOOTHING_WIDTH),
    )
    signs = np.sign(ndimage.gaussian_filter(cube, SMOOTHING_WIDTH))
    cube[is_low] = match_histogram(local_amplitudes[is_low], np.sort(amplitudes[is_low])) * signs[is_low]
    return cube
