"""Smoothing, resampling and binning along an axis, each as a small matrix."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from eorlab.scattering.fourier import as_tensor


class Resampler:
    """Resamples (..., z, x, y) from `input_shape` to `output_shape` over the same volume, with Gaussian kernels.

    `widths` are in input cells. An axis with a width of 0 is unchanged.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        output_shape: Sequence[int],
        widths: Sequence[float],
        periodic: Sequence[bool],
        device: torch.device,
    ) -> None:
        self.z, self.x, self.y = (
            as_tensor(build_gaussian_matrix(input_size, output_size, width, is_periodic), device) if width else None
            for input_size, output_size, width, is_periodic in zip(
                input_shape, output_shape, widths, periodic, strict=True
            )
        )

    def __call__(self, field: Tensor) -> Tensor:
        field = field if self.x is None else self.x @ field
        field = field if self.y is None else field @ self.y.T
        return field if self.z is None else (self.z @ field.flatten(-2)).unflatten(-1, field.shape[-2:])


def build_trend_matrix(size: int, width: float) -> np.ndarray:
    """Return the (size, size) matrix of local linear regression, which, unlike a running mean, preserves slopes."""
    offset = np.arange(size) - np.arange(size)[:, None]
    weight = np.exp(-0.5 * (offset / width) ** 2)
    first_moment, second_moment = ((weight * offset**power).sum(1, keepdims=True) for power in (1, 2))
    rows = weight * (second_moment - offset * first_moment)
    return rows / rows.sum(1, keepdims=True)


def build_triangular_bins(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return overlapping triangular bins, with shape (knot, value), that sum to 1 at each of `values`."""
    return np.array([np.interp(values, knots, row) for row in np.eye(len(knots))])


def build_gaussian_matrix(input_size: int, output_size: int, width: float, periodic: bool) -> np.ndarray:
    offset = (np.arange(input_size) + 0.5) - (np.arange(output_size)[:, None] + 0.5) * input_size / output_size
    if periodic:
        offset = (offset + input_size / 2) % input_size - input_size / 2
    rows = np.exp(-0.5 * (offset / width) ** 2)
    return rows / rows.sum(1, keepdims=True)
