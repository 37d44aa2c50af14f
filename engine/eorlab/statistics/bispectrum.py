"""The bispectrum of equilateral and squeezed triangles, from products of Fourier shells.

B = V² ⟨T(k₁) T(k₂) T(k₃)⟩ over closed triangles, with T(k) as in `power`. Each shell is transformed on the smallest
grid on which aliasing closes no triangle.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xarray as xr
from scipy import fft

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.statistics.power import Bins, build_bin_coordinates, compute_bin_edges, compute_rfft, divide_or_nan

TRIANGLE_TYPES = ("equilateral", "squeezed")


def bispectrum(cone: Lightcone, bins: Bins = 8) -> xr.Dataset:
    """Measure the bispectrum of equilateral triangles, B(k, k, k), and squeezed ones, B(k, k, k₀).

    k₀ is the first bin.

    Parameters
    ----------
    cone
        Flagged channels are allowed only at the ends of the band.
    bins
        A number of logarithmic bins up to half the Nyquist wavenumber, or edges in 1/Mpc.

    Returns
    -------
    xarray.Dataset
        Over ``triangle`` and ``k``: ``bispectrum`` in mK³ Mpc⁶, the same ``normalised`` by √(P₁P₂P₃ / k₁k₂k₃), and
        the number of ``triangles``.

    Examples
    --------
    >>> eorlab.bispectrum(eorlab.demo().between(8.5, 8.7), 3).bispectrum.dims
    ('triangle', 'k')
    """
    cone = cone.trimmed
    return BispectrumEstimator(cone, compute_shell_edges(cone, bins)).compute_bispectrum(compute_rfft(cone))


def compute_shell_edges(lightcone: Lightcone, bins: Bins) -> np.ndarray:
    k_max = np.pi / (2 * max(lightcone.cell_sizes_mpc))
    k_min = min(3 * np.pi / min(lightcone.sides_mpc), k_max / 2)
    edges = compute_bin_edges(bins, np.array([k_min, k_max]))
    if edges[0] <= 0:
        raise EorlabError(f"The bispectrum requires positive bin edges in 1/Mpc; got bins[0] = {edges[0]:g}.")
    return edges


@dataclass(frozen=True)
class _FourierShell:
    """Masks of one bin's modes and of the first bin's modes, over the `crop_indices` of a real FFT."""

    crop_indices: tuple[np.ndarray, ...]
    grid_shape: tuple[int, ...]
    mask: np.ndarray
    first_bin_mask: np.ndarray

    def compute_triangle_sums(self, modes: np.ndarray) -> np.ndarray:
        """Sum T(k₁) T(k₂) T(k₃) of `modes` over equilateral and squeezed triangles, and |T|² over the shell."""
        shell_field, first_bin_field = (
            self._to_real_space(modes * self.mask),
            self._to_real_space(modes * self.first_bin_mask),
        )
        squared = shell_field * shell_field
        return np.array(
            [
                (squared * shell_field).mean(dtype=float),
                (squared * first_bin_field).mean(dtype=float),
                squared.mean(dtype=float),
            ]
        )

    def _to_real_space(self, modes: np.ndarray) -> np.ndarray:
        padded = np.zeros((*self.grid_shape[:2], self.grid_shape[2] // 2 + 1), modes.dtype)
        padded[self.crop_indices] = modes
        return fft.irfftn(padded, self.grid_shape, norm="forward", overwrite_x=True, workers=-1)


class BispectrumEstimator:
    """The Fourier shells and triangle counts of one grid, reusable for every lightcone on that grid."""

    def __init__(self, lightcone: Lightcone, edges: np.ndarray) -> None:
        self.edges, self.cell_count, self.volume = (
            edges,
            int(np.prod(lightcone.shape)),
            float(np.prod(lightcone.sides_mpc)),
        )
        self.shells = [self._build_shell(lightcone, low, high) for low, high in pairwise(edges)]
        self.triangle_counts = np.rint(
            [shell.compute_triangle_sums(np.ones(shell.mask.shape, complex)) for shell in self.shells]
        ).T

    def _build_shell(self, lightcone: Lightcone, low: float, high: float) -> _FourierShell:
        fundamentals = 2 * np.pi / np.array(lightcone.sides_mpc)
        max_indices = np.minimum(high // fundamentals, (np.array(lightcone.shape) - 1) // 2).astype(int)
        crop_indices = np.ix_(
            np.arange(-max_indices[0], max_indices[0] + 1),
            np.arange(-max_indices[1], max_indices[1] + 1),
            np.arange(max_indices[2] + 1),
        )
        k_squared = sum((index * step) ** 2 for index, step in zip(crop_indices, fundamentals, strict=True))
        k = np.asarray(np.sqrt(k_squared))
        grid_shape = tuple(fft.next_fast_len(3 * int(n) + 1, real=True) for n in max_indices)
        return _FourierShell(
            crop_indices, grid_shape, (k >= low) & (k < high), (k >= self.edges[0]) & (k < self.edges[1])
        )

    def compute_bispectrum(self, transform: np.ndarray) -> xr.Dataset:
        """Compute the bispectrum from `transform`, the `compute_rfft` of a lightcone on this grid."""
        sums = np.transpose(
            [shell.compute_triangle_sums(transform[shell.crop_indices] / self.cell_count**0.5) for shell in self.shells]
        )
        means = divide_or_nan(sums, self.triangle_counts)
        values, power = self.volume**2 * means[:2], self.volume * means[2]
        coordinates = build_bin_coordinates("k", self.edges)
        power_over_k = power / coordinates["k"][1]
        scale = np.sqrt([power_over_k**3, power_over_k**2 * power_over_k[0]])
        dims = ("triangle", "k")
        return xr.Dataset(
            {
                "bispectrum": (dims, values, {"units": "mK^3 Mpc^6"}),
                "normalised": (dims, values / np.where(scale == 0, 1, scale), {"units": "1"}),
                "triangles": (dims, self.triangle_counts[:2].astype(np.int64), {"units": "1"}),
            },
            coordinates | {"triangle": list(TRIANGLE_TYPES)},
            build_provenance(bins=self.edges),
        )
