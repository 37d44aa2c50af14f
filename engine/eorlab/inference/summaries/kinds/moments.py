"""The variance, skewness, kurtosis, ⟨|x|⟩ and ⟨x|x|⟩ of each chunk, at several smoothing scales."""

import numpy as np

from eorlab.inference.summaries.chunked_cube import AXES, ChunkedCube, average_product

SMOOTHINGS_IN_CELLS = (0.0, 0.6, 1.1, 2.0)


def measure(chunks: ChunkedCube) -> np.ndarray:
    columns = []
    for sigma_cells in SMOOTHINGS_IN_CELLS:
        field, variance = chunks.standardised(sigma_cells)
        magnitude, square = abs(field), field * field
        skewness, kurtosis = average_product(square, field), average_product(square, square)
        columns += [np.log(variance), np.arcsinh(skewness), np.log(kurtosis + 0.1)]
        columns += [magnitude.mean(AXES), average_product(magnitude, field)]
    return np.column_stack(columns)
