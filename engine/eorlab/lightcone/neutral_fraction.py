"""Write and read the true neutral fraction in a lightcone's metadata."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def history_record(redshifts: ArrayLike, neutral_fraction: ArrayLike) -> dict[str, list[float]]:
    """Build the metadata entries that `Lightcone.neutral_fraction` interpolates to its channels.

    Parameters
    ----------
    redshifts
        In any order. They need not be those of the channels.
    neutral_fraction
        The volume-weighted mean at each redshift.

    Examples
    --------
    >>> from eorlab.lightcone.neutral_fraction import history_record
    >>> history_record([7, 8], [0.4, 0.6])
    {'neutral_fraction': [0.4, 0.6], 'neutral_fraction_redshifts': [7.0, 8.0]}
    """
    order = np.argsort(redshifts)
    return {
        "neutral_fraction": np.asarray(neutral_fraction, float)[order].round(4).tolist(),
        "neutral_fraction_redshifts": np.asarray(redshifts, float)[order].tolist(),
    }


def interpolate_neutral_fraction(metadata: Mapping[str, Any], channel_redshifts: np.ndarray) -> np.ndarray | None:
    """Interpolate the record in `metadata` to increasing `channel_redshifts`; None if no valid record covers them."""
    try:
        fractions = np.array(metadata["neutral_fraction"], float)
        redshifts = np.array(metadata.get("neutral_fraction_redshifts", channel_redshifts), float)
    except KeyError, TypeError, ValueError:  # The key is absent, or another program uses it.
        return None
    if fractions.ndim != 1 or not fractions.size or fractions.shape != redshifts.shape:
        return None
    margin = np.diff(channel_redshifts).max()
    is_covered = redshifts.min() - margin <= channel_redshifts[0] and channel_redshifts[-1] <= redshifts.max() + margin
    if not is_covered or not (abs(fractions - 0.5) <= 0.501).all():
        return None
    order = np.argsort(redshifts)
    return np.interp(channel_redshifts, redshifts[order], fractions[order])
