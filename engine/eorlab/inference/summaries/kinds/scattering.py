"""The scattering statistics of each chunk, with three scales on the sky and three along the line of sight."""

from functools import lru_cache

import numpy as np
import torch

from eorlab.inference.summaries.chunked_cube import MIN_VARIANCE, ChunkedCube
from eorlab.scattering.module import Scattering

SCALES = 3
# The centres of the coarsest and the finest wavelet, as fractions of the sky's Nyquist wavenumber.
WAVENUMBER_RANGE = np.array([0.18, 0.7])


def measure(chunks: ChunkedCube) -> np.ndarray:
    scattering = _build_scattering(chunks.shape, chunks.cell_sizes_mpc)
    with torch.no_grad():
        features = scattering(torch.from_numpy(chunks.cubes)).numpy()
    features[:, : SCALES**2] = np.log(features[:, : SCALES**2] + MIN_VARIANCE)
    return features


@lru_cache(maxsize=8)
def _build_scattering(shape: tuple[int, ...], cell_sizes_mpc: tuple[float, ...]) -> Scattering:
    low, high = WAVENUMBER_RANGE * np.pi / max(cell_sizes_mpc)
    return Scattering(shape, cell_sizes_mpc, scales=SCALES, k_range=(low, high))
