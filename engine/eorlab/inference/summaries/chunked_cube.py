"""The input of a summary: a noise-weighted lightcone on coarse cells, split into redshift chunks."""

from functools import cached_property, lru_cache

import numpy as np
from scipy import fft

from eorlab.fourier import compute_wavenumber_grid

AXES = (1, 2, 3)
# Keeps the logarithm and the ratios of an all-zero chunk finite, in mK².
MIN_VARIANCE = 1e-12


class ChunkedCube:
    """`cubes` is in mK, over (chunk, x, y, line of sight). Every sky plane has zero mean."""

    def __init__(self, cubes: np.ndarray, cell_sizes_mpc: tuple[float, float, float]) -> None:
        self.cubes, self.cell_sizes_mpc = cubes, cell_sizes_mpc
        self.shape: tuple[int, ...] = cubes.shape[1:]
        self._standardised: dict[float, tuple[np.ndarray, np.ndarray]] = {}

    @cached_property
    def modes(self) -> np.ndarray:
        """The Fourier transform of each chunk, at `compute_wavenumbers(shape, cell_sizes_mpc)`."""
        return fft.rfftn(self.cubes, axes=AXES)

    def standardised(self, sigma_cells: float) -> tuple[np.ndarray, np.ndarray]:
        """Smooth each chunk with a Gaussian of `sigma_cells`. Return it scaled to unit variance, and the variance."""
        if sigma_cells not in self._standardised:
            field = self.cubes
            if sigma_cells:
                field = fft.irfftn(
                    self.modes * _build_gaussian_kernel(self.shape, self.cell_sizes_mpc, sigma_cells), self.shape, AXES
                )
            variance = average_product(field, field) + MIN_VARIANCE
            self._standardised[sigma_cells] = field * (variance**-0.5)[:, None, None, None], variance
        return self._standardised[sigma_cells]


def average_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the mean of `first` times `second` in each chunk, without an array of the products."""
    return np.asarray(np.vecdot(first.reshape(len(first), -1), second.reshape(len(second), -1)) / first[0].size)


def compute_wavenumbers(shape: tuple[int, ...], cell_sizes_mpc: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return k⊥ and k∥ of `ChunkedCube.modes`, in 1/Mpc."""
    kx, ky, kz = compute_wavenumber_grid(shape, cell_sizes_mpc, 2)
    return np.hypot(kx, ky), kz.ravel()


@lru_cache(maxsize=32)
def _build_gaussian_kernel(shape: tuple[int, ...], cell_sizes_mpc: tuple[float, ...], sigma_cells: float) -> np.ndarray:
    return np.exp(
        -0.5 * (np.hypot(*compute_wavenumbers(shape, cell_sizes_mpc)) * sigma_cells * min(cell_sizes_mpc)) ** 2
    ).astype(np.float32)
