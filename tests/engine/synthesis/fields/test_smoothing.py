"""Smoothing along the line of sight."""

import numpy as np

from eorlab.synthesis.fields.smoothing import build_trend_matrix


def test_trend_matrix_reproduces_linear_function_at_boundaries():
    line = 3 - 0.5 * np.arange(20)
    np.testing.assert_allclose(build_trend_matrix(20, 4) @ line, line, atol=1e-12)
