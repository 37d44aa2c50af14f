"""Noisy spectra, in which each bin is drawn either as a detection or as an upper limit."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# Detection threshold in σ, and the offset of an upper limit above its estimate.
from eorlab.statistics.power import LIMIT_SIGMAS
from eorlab_dashboard.plots.style import DELTA2, GUIDE, K, hv

UPPER_LIMIT = f"{LIMIT_SIGMAS:g}σ upper limit"
ERROR = hv.Dimension("error", label="1σ error", unit="mK²")
ESTIMATE = hv.Dimension("estimate", label="Estimate below the limit", unit="mK²")


def is_detected(estimates: ArrayLike, errors: ArrayLike) -> np.ndarray:
    return np.asarray(estimates) > LIMIT_SIGMAS * np.asarray(errors)


def compute_upper_limits(estimates: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return `estimates` + 2σ. Negative estimates are clipped to zero, since power is non-negative."""
    return estimates.clip(0) + LIMIT_SIGMAS * errors


def plot_error_bars(k: np.ndarray, delta2: np.ndarray, errors: np.ndarray, **style: Any) -> hv.ErrorBars:
    """Return error bars that exported tables omit, since the points already include `errors`."""
    bars = hv.ErrorBars((k, delta2, errors), K, [DELTA2, ERROR], group=GUIDE)
    return bars.opts(lower_head=None, upper_head=None, **style)


def plot_upper_limits(k: np.ndarray, delta2: np.ndarray, errors: np.ndarray, label: str, colour: str) -> hv.Scatter:
    """Return a marker at the upper limit of each bin in which `delta2` is finite."""
    rows = np.column_stack([k, compute_upper_limits(delta2, errors), errors, delta2])[np.isfinite(delta2)]
    markers = hv.Scatter(rows, K, [DELTA2, ERROR, ESTIMATE], label=label)
    return markers.opts(color=colour, marker="inverted_triangle", size=9, tools=["hover"])
