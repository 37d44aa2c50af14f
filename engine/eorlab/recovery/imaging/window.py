"""The weight of each pixel in an image's Fourier transform: a taper times the primary beam."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy  # loads its slow signal module on first use
from scipy import fft

# The fraction of each sky axis that the Tukey taper attenuates.
TAPER_FRACTION = 0.5
# An image is periodic unless the steps across its edges exceed the adjacent steps by this fraction plus 4σ.
MAX_EDGE_EXCESS = 0.1


@dataclass(frozen=True, eq=False)
class SkyWindow:
    """A `taper` over (x, y), and the `primary_beam` over (x, y, channel). The signal is weighted by their product."""

    taper: np.ndarray
    primary_beam: np.ndarray

    @classmethod
    def from_beam(cls, primary_beam: np.ndarray, *, is_periodic: bool) -> Self:
        fraction = 0 if is_periodic else TAPER_FRACTION
        taper = np.outer(*(scipy.signal.windows.tukey(size, fraction, sym=False) for size in primary_beam.shape[:2]))
        return cls(taper, primary_beam)

    def select_channels(self, channels: slice | np.ndarray) -> SkyWindow:
        return SkyWindow(self.taper, self.primary_beam[..., channels])

    @cached_property
    def weights(self) -> np.ndarray:
        """The weight of the signal in each pixel, averaged over channels."""
        return np.asarray(self.taper * self.primary_beam.mean(2))

    @cached_property
    def rms(self) -> np.ndarray:
        """The RMS weight of the signal in each channel."""
        return np.sqrt(
            np.einsum("xy,xyc,xyc->c", self.taper**2, self.primary_beam, self.primary_beam) / self.taper.size
        )

    @property
    def mean_maps(self) -> np.ndarray:
        """The maps, over (x, y, map), in which the window shows the mean of the sky. They are not fluctuations."""
        return np.stack([self.taper, self.weights], 2)

    @property
    def independent_fraction(self) -> float:
        """The number of independent signal modes, as a fraction of the number of sky modes."""
        return float(1 / np.mean(_normalise_square(self.weights) ** 2))

    @property
    def taper_scatter(self) -> float:
        """The variance that the taper adds to the power under the beam alone, as a fraction of the sample variance."""
        difference = _normalise_square(self.weights) - _normalise_square(self.primary_beam.mean(2))
        return float(np.mean(difference**2) * self.independent_fraction)

    def compute_autocorrelation(self) -> np.ndarray:
        """Return the autocorrelation of `weights`, with 1 at the zero lag, which is at the centre."""
        shape = np.array(self.taper.shape)
        lags = fft.irfft2(abs(fft.rfft2(self.weights, 2 * shape)) ** 2, 2 * shape)
        return np.asarray(lags[np.ix_(*(np.arange(size) - size // 2 for size in shape))] / lags[0, 0])

    def compute_mode_couplings(self, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two couplings between the groups of sky modes in `masks`, over (group, x, y) of the full plane.

        Entry (i, j) of the first is the fraction of a flat signal spectrum in group i that comes from group j. In the
        second it is the covariance of their noise powers, over the geometric mean of their variances without a taper.
        """
        spectra, counts = fft.rfft2(masks), masks.sum((1, 2))
        signal, noise = (
            np.tensordot(masks, fft.irfft2(spectra * fft.rfft2(kernel), kernel.shape), ((1, 2), (1, 2))).clip(0)
            for kernel in abs(fft.fft2([self.weights, _normalise_square(self.taper)], norm="forward")) ** 2
        )
        return signal / (counts[:, None] * np.mean(self.weights**2)), noise / np.sqrt(np.outer(counts, counts))


def is_periodic_image(cube: np.ndarray) -> bool:
    """Return whether opposite edges of `cube`, over (x, y, unflagged channel), join as smoothly as adjacent rows.

    The mean image tests the foregrounds, and the differences between channels test the noise and the signal.
    """
    edges = np.concatenate([cube[[-2, -1, 0, 1]], cube[:, [-2, -1, 0, 1]].swapaxes(0, 1)], 1).astype(float)
    for rows in (edges.mean(2), np.diff(edges, 3)):
        before, across, after = abs(np.diff(rows, axis=0)).reshape(3, -1)
        if across.mean() > (1 + MAX_EDGE_EXCESS + 4 / np.sqrt(across.size)) * (before + after).mean() / 2:
            return False
    return True


def _normalise_square(values: np.ndarray) -> np.ndarray:
    return np.asarray(values**2 / np.mean(values**2))
