"""The shape of each chunk's distribution, and where its small-scale structure lies, at several smoothing scales.

Ionised regions are flat. They are the minima of a signal in emission, and the maxima of one in absorption.
"""

from itertools import accumulate

import numpy as np

from eorlab.inference.summaries.chunked_cube import AXES, ChunkedCube, average_product

SMOOTHINGS_IN_CELLS = (0.0, 0.6, 1.1, 2.0)
QUANTILE_LEVELS = np.array([0.005, 0.03, 0.12, 0.3, 0.5, 0.7, 0.88, 0.97, 0.995])
# Pairs of smoothing scales: that of the structure, and that of the field on which it is conditioned.
SCALE_PAIRS = ((0.0, 0.6), (0.0, 1.1), (0.6, 1.1), (0.6, 2.0))


def measure(chunks: ChunkedCube) -> np.ndarray:
    count, size = len(chunks.cubes), chunks.cubes[0].size
    fields = {sigma: chunks.standardised(sigma)[0] for sigma in SMOOTHINGS_IN_CELLS}
    indices = (QUANTILE_LEVELS * size).astype(int)
    columns = [np.sort(fields[sigma].reshape(count, -1))[:, indices] for sigma in SMOOTHINGS_IN_CELLS[:3]]
    roughness = {sigma: _compute_roughness(fields[sigma]) for sigma in dict(SCALE_PAIRS)}
    for values in roughness.values():
        columns += [np.sqrt(values).mean(AXES), np.log(average_product(values, values) + 0.1)]
        values -= 1
    powers = {sigma: list(accumulate([np.tanh(fields[sigma])] * 3, np.multiply)) for sigma in SMOOTHINGS_IN_CELLS[1:]}
    for structure_sigma, field_sigma in SCALE_PAIRS:
        columns += [average_product(roughness[structure_sigma], power) for power in powers[field_sigma]]
    return np.column_stack(columns)


def _compute_roughness(field: np.ndarray) -> np.ndarray:
    """Return the sum of the squared differences between each cell of `field` and its neighbours, over its mean."""
    roughness = np.zeros_like(field)
    for axis in AXES:
        squares = np.roll(field, 1, axis)
        squares -= field
        squares *= squares
        roughness += squares
        roughness += np.roll(squares, -1, axis)
    roughness /= roughness.mean(AXES, keepdims=True) + np.float32(1e-12)
    return roughness
