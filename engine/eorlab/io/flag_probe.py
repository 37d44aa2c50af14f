"""Detect a file's flagged channels before filling or downsampling obscures them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from eorlab.lightcone import Lightcone
from eorlab.lightcone.diagnostics import compute_brightness_limit, compute_channel_peaks

MAX_SIGHT_LINES_PER_AXIS = 32
# When filling, flag a channel whose missing fraction exceeds the 10th percentile by this much: it is largely fill.
MAX_EXCESS_MISSING_FRACTION = 0.25


class FlagProbe:
    """A grid of sight lines through the cells in `ranges`, sampled slab by slab at the file's resolution."""

    def __init__(self, ranges: list[range]) -> None:
        x, y = (np.array(axis_range[:: -(-len(axis_range) // MAX_SIGHT_LINES_PER_AXIS)]) for axis_range in ranges[:2])
        self._indices = x, y, np.array(ranges[2])
        self._values = np.empty([len(indices) for indices in self._indices], np.float32)
        # Each channel's peak over all pixels in `ranges`.
        self.channel_peaks = np.zeros(len(ranges[2]), np.float32)

    def add_slab(self, slab: np.ndarray, ranges: list[range]) -> None:
        """Record the sight lines and channel peaks of `slab`, which contains the cells in `ranges`."""
        overlap = [
            slice(*np.searchsorted(indices, (span.start, span.stop)))
            for indices, span in zip(self._indices, ranges, strict=True)
        ]
        x, y = (self._indices[axis][overlap[axis]] - ranges[axis].start for axis in (0, 1))
        self._values[*overlap] = slab[x[:, None], y]
        self.channel_peaks[overlap[2]] = np.maximum(self.channel_peaks[overlap[2]], compute_channel_peaks(slab))

    def find_flagged(self, redshifts: np.ndarray, metadata: Mapping[str, Any], is_filling: bool) -> np.ndarray:
        """Return the mask of flagged channels, in the file's channel order."""
        is_valid = abs(self._values) <= compute_brightness_limit(self.channel_peaks)
        flagged = Lightcone(np.where(is_valid, self._values, np.nan), 1.0, redshifts, metadata=metadata).flagged
        flagged = flagged[::-1] if redshifts[0] > redshifts[-1] else flagged
        missing_fraction = 1 - is_valid.mean((0, 1))
        return flagged | (
            is_filling & (missing_fraction > np.quantile(missing_fraction, 0.1) + MAX_EXCESS_MISSING_FRACTION)
        )
