"""Measure how much of the detected power is leaked from the foregrounds by gain errors.

An error that differs between baselines and drifts along frequency can have the signal's spectrum. But its power in a
sky mode is proportional to the foreground's power in that mode, whereas the signal is independent of the foreground.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from eorlab.recovery.bands import Band
from eorlab.recovery.quadratic import BandPower, apply_quadratic_form
from eorlab.runtime.blas import use_single_blas_thread
from eorlab.telescope.operator import compute_sky_modes

# The apparent fraction that a non-Gaussian signal may give.
FRACTION_TOLERANCE = 0.05
# The share of a mode's power that the taper of a non-periodic image moves to each neighbour along an axis.
TAPER_SPREAD = 0.09


class GainErrorFit(NamedTuple):
    """The `fraction` of the fitted signal that follows the foreground power, and its `error`; NaN if there is none."""

    fraction: float
    error: float

    @property
    def sigmas(self) -> float:
        return float(np.maximum(self.fraction, 0) / self.error)

    @property
    def signal_fraction(self) -> float:
        """The fraction of the detected power that remains after the part of `fraction` beyond its error."""
        return float(np.clip(1 - np.nan_to_num(self.fraction - self.error), 0, 1))


@use_single_blas_thread()
def fit_gain_errors(powers: Sequence[BandPower]) -> GainErrorFit:
    """Regress each sky mode's detection statistic on its foreground power, within each ring of `powers`."""
    totals = sum((_compute_scores(power) for power in powers if power.model.has_foregrounds), np.zeros((3, 2)))
    scores, leakage_scores, information = totals
    if not information.all():
        return GainErrorFit(np.nan, np.nan)
    # The modelled leakage of the PSF follows the foreground power only in part.
    offsets = leakage_scores / information / 2
    fractions, errors = scores / information - offsets, np.sqrt(1 / information + offsets**2 + FRACTION_TOLERANCE**2)
    index = (fractions / errors).argmax()
    return GainErrorFit(float(fractions[index]), float(errors[index]))


def _compute_scores(power: BandPower) -> np.ndarray:
    """Return the fraction's score, the score of the PSF's leakage and the Fisher information, for each regressor."""
    band, model, totals = power.band, power.model, np.zeros((3, 2))
    foreground_powers = _measure_foreground_powers(band).reshape(2, -1)
    signals = compress(power.signal_covariances, (ring.effective_count for ring in band.rings))
    for index, ((ring, matrix), padded_signal) in enumerate(zip(power.iter_detection_matrices(), signals, strict=True)):
        if not matrix.any():
            continue
        signal, scales = band.select_unflagged(padded_signal), ring.relative_noise_variance
        noise = matrix * ring.noise_variance
        sky = matrix @ (signal + model.foregrounds[index] + model.excess_covariances[index])
        values = apply_quadratic_form(band.get_modes(ring.mode_indices), matrix) - np.trace(noise) * scales
        weights = 1 / np.polyval([np.vdot(noise, noise.T), 2 * np.vdot(noise, sky.T), np.vdot(sky, sky.T)], scales)
        regressors = foreground_powers[:, ring.mode_indices]
        contrasts = regressors / np.average(regressors, 1, weights, keepdims=True) - 1
        responses, leakage = (np.vdot(matrix, term) * contrasts for term in (signal, model.leakage_covariances[index]))
        totals += responses @ (weights * values), responses * leakage @ weights, responses**2 @ weights
    return totals


def _measure_foreground_powers(band: Band) -> np.ndarray:
    """Return the power of each sky mode of the mean image, both as calibrated and untapered, over (2, x, y).

    A gain error multiplies a visibility, or a cell of the imager's grid, before the taper mixes it with its neighbours.
    """
    measurement, channels = band.measurement, band.channel_indices
    image = measurement.lightcone.brightness_temp[..., channels].mean(2, keepdims=True, dtype=float)
    modes = measurement.modes[..., channels].mean(2), compute_sky_modes(image)[..., 0]
    powers = np.square(np.abs(modes)).clip(np.finfo(np.float32).tiny)
    if not measurement.is_periodic:
        kernel = TAPER_SPREAD, 1 - 2 * TAPER_SPREAD, TAPER_SPREAD
        powers = ndimage.convolve1d(ndimage.convolve1d(powers, kernel, 1, mode="wrap"), kernel, 2, mode="mirror")
    return np.asarray(powers)
