"""Projectors that remove the wedge along the line of sight."""

import numpy as np
from scipy import fft, linalg

from eorlab.lightcone import Lightcone

# Maximum transmitted fraction of the foreground amplitude, for a smooth spectrum and for a sinusoid inside the wedge.
MAX_SMOOTH_LEAKAGE = 1e-6
MAX_SINUSOID_LEAKAGE = 1e-3
SPECTRAL_INDICES = np.linspace(0, 4, 9)
POLYNOMIAL_DEGREE = 3
# Template wavenumbers as fractions of k∥ at the wedge's edge. They are densest near the edge, where leakage peaks.
SINUSOID_K_FRACTIONS = 1 - np.linspace(0, 1, 16) ** 3
# A mode that retains less than this fraction of its power after filtering is excluded instead of rescaled.
MIN_FILTER_RESPONSE = 0.25


def build_periodic_projector(clean_mask: np.ndarray, channel_count: int) -> np.ndarray:
    """Build the projector onto the Fourier modes in `clean_mask`, for a periodic axis of `channel_count` channels.

    Examples
    --------
    >>> from eorlab.statistics.foregrounds import build_periodic_projector
    >>> build_periodic_projector(np.array([False, True]), 2).tolist()
    [[0.5, -0.5], [-0.5, 0.5]]
    """
    return linalg.circulant(fft.irfft(clean_mask, channel_count))


def build_foreground_projector(lightcone: Lightcone, clean_mask: np.ndarray, horizon: float) -> np.ndarray:
    """Build the symmetric (channel, channel) projector onto the clean modes, with foreground leakage projected out.

    Foregrounds are not periodic over the band, and the discontinuity leaks into every k∥. That leakage spans a
    low-dimensional subspace. `clean_mask` is True for each k∥ ≥ 0 outside the wedge and its buffer. `horizon` is the
    maximum foreground wavenumber, in radians per channel.

    Examples
    --------
    >>> from eorlab.statistics.foregrounds import build_foreground_projector
    >>> lightcone = eorlab.demo()
    >>> projector = build_foreground_projector(lightcone, np.arange(86) > 5, 0.1)
    >>> bool(abs(projector @ (lightcone.frequencies_mhz / 140) ** -2.55).max() < 1e-5)
    True
    """
    leakage_basis = ForegroundTemplates(lightcone).compute_leakage_basis(clean_mask, horizon)
    return build_periodic_projector(clean_mask, lightcone.shape[2]) - leakage_basis @ leakage_basis.T


class ForegroundTemplates:
    """Foreground spectra over a lightcone's band, each divided by its maximum transmitted fraction."""

    def __init__(self, lightcone: Lightcone) -> None:
        self._channel_count = channel_count = lightcone.shape[2]
        power_laws = (lightcone.frequencies_mhz / lightcone.frequencies_mhz.mean()) ** -SPECTRAL_INDICES[:, None]
        polynomials = np.polynomial.legendre.legvander(np.linspace(-1, 1, channel_count), POLYNOMIAL_DEGREE).T
        self._smooth_spectra = fft.rfft(np.vstack([power_laws, polynomials]) / MAX_SMOOTH_LEAKAGE, norm="forward")

    def compute_leakage_basis(self, clean_mask: np.ndarray, horizon: float) -> np.ndarray:
        """Return orthonormal columns that span the leakage into `clean_mask`. See `build_foreground_projector`."""
        phases = np.outer(horizon * SINUSOID_K_FRACTIONS, np.arange(self._channel_count))
        sinusoids = fft.rfft(np.vstack([np.cos(phases), np.sin(phases)]) / MAX_SINUSOID_LEAKAGE, norm="forward")
        leakage = fft.irfft(np.vstack([self._smooth_spectra, sinusoids]) * clean_mask, self._channel_count) * np.sqrt(
            self._channel_count
        )
        # Several times faster than an SVD, and as accurate for singular values near 1 or above.
        eigenvalues, eigenvectors = np.linalg.eigh(leakage @ leakage.T)
        return np.linalg.qr(leakage.T @ eigenvectors[:, eigenvalues > 1]).Q
