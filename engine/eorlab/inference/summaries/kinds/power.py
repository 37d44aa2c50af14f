"""The cylindrical power of each chunk, noise included."""

from functools import lru_cache

import numpy as np
from scipy import sparse

from eorlab.inference.summaries.chunked_cube import MIN_VARIANCE, ChunkedCube, compute_wavenumbers

# Inner bin edges in k⊥ and k∥, as fractions of the Nyquist wavenumber.
BIN_EDGES = np.array([0.16, 0.28, 0.45, 0.68])


def measure(chunks: ChunkedCube) -> np.ndarray:
    power = (chunks.modes.real**2 + chunks.modes.imag**2).reshape(len(chunks.modes), -1) / chunks.cubes[0].size
    return np.log((_build_binning_matrix(chunks.shape, chunks.cell_sizes_mpc) @ power.T).T + MIN_VARIANCE)


@lru_cache(maxsize=8)
def _build_binning_matrix(shape: tuple[int, ...], cell_sizes_mpc: tuple[float, ...]) -> sparse.csr_array:
    k_perp, k_par = compute_wavenumbers(shape, cell_sizes_mpc)
    perp_indices, par_indices = (
        np.digitize(k_perp * cell_sizes_mpc[0] / np.pi, BIN_EDGES),
        np.digitize(k_par * cell_sizes_mpc[2] / np.pi, BIN_EDGES),
    )
    _, bins, counts = np.unique(
        (perp_indices * (len(BIN_EDGES) + 1) + par_indices).ravel(), return_inverse=True, return_counts=True
    )
    return sparse.csr_array((1 / counts[bins].astype(np.float32), (bins, np.arange(len(bins)))))
