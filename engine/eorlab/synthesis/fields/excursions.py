"""Differentiable Minkowski functionals, computed at every threshold in one pass.

An edge or a square of cells is above a threshold if its minimum cell is, so it can be assigned to that cell. Each cell
then makes a small integer contribution to the functionals at all thresholds below its value.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

THRESHOLD_COUNT = 41
# Maximum elements assigned to one cell: itself, sky edges, line-of-sight edges, sky squares, line-of-sight squares.
MAX_ELEMENT_COUNTS = (1, 4, 2, 4, 8)


class ExcursionSets:
    """Maps a cube on (z, x, y) to a table over (functional, threshold), with uniform thresholds from 1 down to 0.

    The rows are the area, the perimeter across the sky and along the line of sight, and the Euler number of the planes
    across the sky and along the line of sight. Elements that start on the far face of a non-periodic axis are excluded.
    """

    def __init__(
        self,
        shape: Sequence[int],
        periodic: Sequence[bool],
        device: torch.device,
        threshold_count: int = THRESHOLD_COUNT,
    ) -> None:
        self._threshold_count = threshold_count
        contributions = [
            (
                cell,
                2 * cell - sky_edges,
                cell - los_edges,
                cell - sky_edges + sky_squares,
                2 * cell - sky_edges - 2 * los_edges + los_squares,
            )
            for cell, sky_edges, los_edges, sky_squares, los_squares in product(
                *(range(max_count + 1) for max_count in MAX_ELEMENT_COUNTS)
            )
        ]
        self._count_mask = torch.zeros(*shape, dtype=torch.int8, device=device)
        self._count_mask[*(slice(None if is_periodic else -1) for is_periodic in periodic)].fill_(1)
        self._contributions = torch.tensor(contributions, dtype=torch.float64, device=device).T

    def __call__(self, cube: Tensor, apply_weights: Callable[[Tensor], Tensor] = torch.positive) -> Tensor:
        counts = _SoftHistogram.apply(
            cube,
            _classify_cells(cube.detach(), self._count_mask),
            (self._contributions.shape[1], self._threshold_count),
            apply_weights,
        )
        return (self._contributions @ counts).flip(1).cumsum(1).float()


class _SoftHistogram(torch.autograd.Function):
    """A histogram over (cell class, threshold) that divides each cell smoothly between the two adjacent thresholds.

    Autograd would save seven cube-sized arrays for the backward pass; this saves two.
    """

    @staticmethod
    def forward(
        ctx: Any, cube: Tensor, classes: Tensor, shape: tuple[int, int], apply_weights: Callable[[Tensor], Tensor]
    ) -> Tensor:
        last = shape[1] - 1
        position = (cube * last).clamp_(0, last)
        indices = position.int().add_(classes, alpha=shape[1]).flatten()
        upper = position.frac_()
        # In double precision, since a bin may hold millions of cells.
        total_counts, upper_counts = (
            cube.new_zeros(shape[0] * shape[1], dtype=torch.float64)
            .index_add_(0, indices, apply_weights(values).flatten().double())
            .view(shape)
            for values in (cube.new_ones(()).expand_as(cube), (upper * -2).add_(3).mul_(upper).mul_(upper))
        )
        ctx.save_for_backward(indices, apply_weights(upper.mul_(1 - upper).mul_(6 * last)))
        return total_counts - upper_counts + upper_counts.roll(1, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        indices, slopes = ctx.saved_tensors
        gradient_differences = (gradient.roll(-1, 1) - gradient).flatten().to(slopes.dtype)
        return gradient_differences.index_select(0, indices).view_as(slopes).mul_(slopes), None, None, None


def _classify_cells(values: Tensor, count_mask: Tensor) -> Tensor:
    """Encode as a mixed-radix integer how many of each element in `MAX_ELEMENT_COUNTS` each cell is assigned."""

    def is_lower_than_next(field: Tensor, axis: int) -> Tensor:
        return (field <= field.roll(-1, axis)).to(torch.int8)

    def assign_to_lower_cell(count: Tensor, is_lower: Tensor, axis: int) -> Tensor:
        retained = count * is_lower
        return retained + (count - retained).roll(1, axis)

    lower_masks = [is_lower_than_next(values, axis) for axis in range(3)]
    edge_minima = [torch.minimum(values, values.roll(-1, axis)) for axis in range(2)]
    edges = [assign_to_lower_cell(count_mask, lower_masks[axis], axis) for axis in range(3)]

    def count_squares(first_axis: int, second_axis: int) -> Tensor:
        return assign_to_lower_cell(
            assign_to_lower_cell(count_mask, is_lower_than_next(edge_minima[first_axis], second_axis), second_axis),
            lower_masks[first_axis],
            first_axis,
        )

    classes, counts = (
        count_mask.short(),
        (edges[1] + edges[2], edges[0], count_squares(1, 2), count_squares(0, 1) + count_squares(0, 2)),
    )
    for count, max_count in zip(counts, MAX_ELEMENT_COUNTS[1:], strict=True):
        classes = classes * (max_count + 1) + count
    return classes
