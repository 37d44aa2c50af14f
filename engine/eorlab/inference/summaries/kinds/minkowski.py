"""The area, perimeter and Euler characteristic of the sky's planes, above thresholds in standard deviations."""

import numpy as np

from eorlab.inference.summaries.chunked_cube import ChunkedCube
from eorlab.statistics.minkowski import compute_image_functionals

SMOOTHINGS_IN_CELLS = (0.0, 1.1)
THRESHOLDS = np.linspace(-1.8, 1.8, 7)


def measure(chunks: ChunkedCube) -> np.ndarray:
    columns = []
    for sigma_cells in SMOOTHINGS_IN_CELLS:
        field, variance = chunks.standardised(sigma_cells)
        sums = [compute_image_functionals(np.moveaxis(chunk, 2, 0), THRESHOLDS).ravel() for chunk in field]
        columns += [np.log(variance), np.array(sums) / field[0].size]
    return np.column_stack(columns)
