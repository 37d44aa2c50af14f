"""Restore the even spacing of channels whose redshifts or frequencies were listed with few decimals."""

import numpy as np

from eorlab.cosmology import Cosmology, compute_frequency, compute_redshift
from eorlab.lightcone.core import EVEN_SPACING_TOLERANCE

MIN_CHANNEL_COUNT = 8
MAX_DECIMALS = 6
# In units of the last decimal: rounding moves a value by up to 0.5, and the fitted line has an error of its own.
MAX_RESIDUAL = 0.6


def restore_even_spacing(redshifts: np.ndarray, cosmology: Cosmology, rest_frequency_mhz: float) -> np.ndarray | None:
    """Return the redshifts, even in distance or frequency, of which `redshifts` are a rounding, or else None.

    Rounding errors would otherwise count as uneven channels, which analyses resample or reject.
    """
    if len(redshifts) < MIN_CHANNEL_COUNT:
        return None
    frequencies = compute_frequency(redshifts, rest_frequency_mhz)
    candidates = (
        cosmology.redshift_at(_fit_line(cosmology.distance(redshifts))),
        compute_redshift(_fit_line(frequencies), rest_frequency_mhz),
    )
    best = min(candidates, key=lambda candidate: np.std(candidate - redshifts))
    for listed, fitted in ((redshifts, best), (frequencies, compute_frequency(best, rest_frequency_mhz))):
        precision, residual = _find_precision(listed), abs(listed - fitted).max()
        is_uneven = abs(listed - _fit_line(listed)).max() > 1e-3 * precision
        is_significant = residual > EVEN_SPACING_TOLERANCE * abs(np.diff(listed)).mean() / 2
        if is_uneven and is_significant and residual <= MAX_RESIDUAL * precision:
            return np.asarray(best)
    return None


def _fit_line(values: np.ndarray) -> np.ndarray:
    """Fit by least squares, and centre the residuals' range on zero."""
    indices = np.arange(len(values))
    line = np.polyval(np.polyfit(indices, values, 1), indices)
    return np.asarray(line + ((values - line).max() + (values - line).min()) / 2)


def _find_precision(values: np.ndarray) -> float:
    """Return the value of the last decimal place that `values` use, or 0 beyond `MAX_DECIMALS`."""
    decimals = (count for count in range(MAX_DECIMALS + 1) if np.allclose(values.round(count), values, 1e-12, 0))
    return next((10.0**-count for count in decimals), 0.0)
