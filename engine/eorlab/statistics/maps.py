"""The multi-frequency angular power spectrum (MAPS): one 2D FFT, and one Gram matrix for each annulus in k⊥.

Arrays here hold r² C_ℓ(ν₁, ν₂) in mK² Mpc², on axes (annulus, channel, channel).
"""

from itertools import pairwise

import numpy as np
from scipy import fft

from eorlab.errors import EorlabError
from eorlab.statistics.power import compute_sky_rings, find_bin_indices
from eorlab.statistics.weights import compute_inverse_variance_weights

SkyModes = list[np.ndarray]


class Annuli:
    """The sky's Fourier modes grouped by k⊥, excluding k⊥ = 0, empty annuli and modes where `sampled` is False.

    Arrays over sky modes have the layout of `rfft2`: (nx, ny // 2 + 1). Given `mode_noise`, each mode's noise power in
    mK² Mpc³, the mean over an annulus is inverse-variance weighted.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        cell_mpc: float,
        edges: np.ndarray,
        sampled: np.ndarray | None = None,
        mode_noise: np.ndarray | None = None,
    ) -> None:
        nx, ny = shape
        unique_k, ring_indices = compute_sky_rings(shape, cell_mpc)
        k = unique_k[ring_indices]
        annulus, cell = find_bin_indices(k, edges), np.arange(nx * ny)
        x, y = np.divmod(cell, ny)
        conjugate = (-x % nx) * ny + (-y % ny)
        mask = (k > 0) & (annulus < len(edges) - 1)
        if sampled is not None:
            mask &= sampled[np.where(y <= ny // 2, x, -x % nx), np.minimum(y, ny - y)]
        if not mask.any():
            raise EorlabError(
                f"No sampled sky mode has k⊥ within the bins ({edges[0]:.3g} to {edges[-1]:.3g} /Mpc). "
                "Change bins or use a finer grid."
            )

        self.cell_mpc = cell_mpc
        self.all_k_perp = np.sort(k[mask])
        occupied, self.modes = np.unique(annulus[mask], return_counts=True)
        self.bounds = np.r_[0, np.cumsum(self.modes)]  # offset of each annulus in `all_k_perp`
        self.k_low, self.k_high = edges[occupied], edges[occupied + 1]
        self.k_perp = np.add.reduceat(self.all_k_perp, self.bounds[:-1]) / self.modes

        # One mode represents each conjugate pair. Self-conjugate modes come last.
        representatives = np.flatnonzero(mask & ((y < -y % ny) | ((y == -y % ny) & (cell <= conjugate))))
        representatives = representatives[
            np.lexsort((representatives == conjugate[representatives], annulus[representatives]))
        ]
        groups = [
            representatives[a:b]
            for a, b in pairwise([*np.searchsorted(annulus[representatives], occupied), len(representatives)])
        ]
        self._indices = [(x[group], y[group]) for group in groups]
        self._pair_counts = [int((group != conjugate[group]).sum()) for group in groups]
        # Each representative's multiplicity, and its weight, which has a mean of 1 in its annulus.
        self._multiplicities = [np.where(group != conjugate[group], 2, 1) for group in groups]
        self._weights = [np.ones(len(group)) for group in groups]
        # Σ (w n)² and Σ w² n, for weights w that sum to 1 and each mode's noise n relative to that of its annulus.
        self.noise_scatter, self.cross_scatter = 1 / self.modes, 1 / self.modes
        self._weighted = mode_noise is not None
        if mode_noise is not None:
            self._set_weights(mode_noise)

    def _set_weights(self, mode_noise: np.ndarray) -> None:
        for index, (indices, multiplicities) in enumerate(zip(self._indices, self._multiplicities, strict=True)):
            noise = mode_noise[indices]
            weights = compute_inverse_variance_weights(noise, self.k_perp[index])
            weights /= weights @ multiplicities
            noise = noise / (weights * noise @ multiplicities)
            self._weights[index] = weights * self.modes[index]
            self.noise_scatter[index] = (weights * noise) ** 2 @ multiplicities
            self.cross_scatter[index] = weights**2 * noise @ multiplicities

    def __len__(self) -> int:
        return len(self.modes)

    def extract_sky_modes(self, cube: np.ndarray) -> SkyModes:
        """Return, per annulus, the real and imaginary parts of the modes of `cube` as rows, one column per channel."""
        transform = fft.rfft2(cube, axes=(0, 1), norm="ortho", workers=-1)
        modes = []
        for indices, pair_count, weights in zip(self._indices, self._pair_counts, self._weights, strict=True):
            values = transform[indices]
            if self._weighted:
                values *= np.sqrt(weights, dtype=np.float32)[:, None]
            modes.append(
                np.concatenate(
                    [values.real[:pair_count], values.imag[:pair_count], values.real[pair_count:] * 0.5**0.5]
                )
            )
        return modes

    def compute_maps(self, modes: SkyModes, other_modes: SkyModes | None = None) -> np.ndarray:
        """Compute the MAPS of `modes` or, given `other_modes`, the cross term in the MAPS of their sum."""
        channel_count = modes[0].shape[1]
        maps = np.empty((len(self), channel_count, channel_count), np.float32)
        for index, (rows, gram) in enumerate(zip(modes, maps, strict=True)):
            np.matmul(rows.T, rows if other_modes is None else other_modes[index], out=gram)
            if other_modes is not None:
                gram += gram.T
            gram *= 2 * self.cell_mpc**2 / self.modes[index]
        return maps

    def compute_noise_power(self, variance: np.ndarray) -> np.ndarray:
        """Compute the noise MAPS's diagonal, (annulus, channel), from the `variance` of each sky mode and channel."""
        sums = [
            (multiplicities * weights) @ variance[indices].astype(float)
            for indices, multiplicities, weights in zip(self._indices, self._multiplicities, self._weights, strict=True)
        ]
        return np.array(sums) * self.cell_mpc**2 / self.modes[:, None]


def subtract_noise(maps: np.ndarray, noise_diagonal: np.ndarray) -> np.ndarray:
    """Subtract `noise_diagonal`, which is uncorrelated between channels, from the diagonal of `maps` in place."""
    channel_indices = np.arange(maps.shape[1])
    maps[:, channel_indices, channel_indices] -= noise_diagonal
    return maps
