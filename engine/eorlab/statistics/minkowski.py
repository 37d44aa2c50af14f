"""Minkowski functionals of the regions above each threshold, on planes, in QuantImPy's convention.

Over every 2 × 2 window (a b / c d) that lies wholly inside a plane:

    M0 = a                                                          area
    M1 = (√2 − 1)/8 × [(a ≠ b) + (a ≠ c) + (a ≠ d) + (b ≠ c)]        perimeter / 2π
    M2 = [(a + b + c + d)/4 − (ab + ac + bd + cd)/2 + abcd] / π      Euler characteristic / π, 4-connected

A product of pixels is true exactly when their minimum is above the threshold. So a few histograms of minima give
every threshold at once.
"""

from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.statistics.power import PLANES

MAX_THRESHOLDS = 255
# Cells per block, small enough to fit in the CPU cache.
BLOCK_SIZE = 1 << 17


def minkowski_functionals(
    cone: Lightcone, thresholds: int | Sequence[float] | np.ndarray = 41, *, pad: bool = True
) -> xr.Dataset:
    """Measure the Minkowski functionals of the regions above each threshold, on the xy and on the xz planes.

    Parameters
    ----------
    cone
        Pixels that are not square count as squares of the same area.
    thresholds
        A number of thresholds that span the lightcone's values, or increasing values in mK.
    pad
        Pad each plane by one mirrored pixel on every side.

    Returns
    -------
    xarray.Dataset
        Over ``plane`` and ``threshold``, each per unit area: ``m0``, the area; ``m1``, the perimeter / 2π, in 1/Mpc;
        and ``m2``, the Euler characteristic / π, in 1/Mpc².

    Examples
    --------
    >>> eorlab.minkowski_functionals(eorlab.demo().between(8.5, 8.7), [5.0, 15.0]).m0.shape
    (2, 2)
    """
    cone = cone.trimmed
    if isinstance(thresholds, int | np.integer):
        thresholds = compute_thresholds(cone, int(thresholds))
    thresholds = np.asarray(thresholds, float)
    levels = _compute_levels(cone.usable_values("Measuring Minkowski functionals"), thresholds)
    densities = []
    for axes in PLANES.values():
        planes = np.moveaxis(levels, axes, (1, 2))
        planes = np.pad(planes, [(0, 0), (1, 1), (1, 1)], "symmetric") if pad else planes
        window_count = len(planes) * (planes.shape[1] - 1) * (planes.shape[2] - 1)
        pixel_size = np.sqrt(np.prod([cone.cell_sizes_mpc[axis] for axis in axes]))
        densities.append(
            _sum_functionals(planes, len(thresholds)) / (window_count * pixel_size ** np.arange(3)[:, None])
        )
    return xr.Dataset(
        {
            f"m{order}": (("plane", "threshold"), np.array(densities)[:, order], {"units": units})
            for order, units in enumerate(("1", "1/Mpc", "1/Mpc^2"))
        },
        {"plane": list(PLANES), "threshold": ("threshold", thresholds, {"units": "mK"})},
        build_provenance(thresholds=thresholds, pad=pad),
    )


def compute_image_functionals(image: np.ndarray, thresholds: Sequence[float] | np.ndarray) -> np.ndarray:
    """Compute (M0, M1, M2) of `image > threshold` for each of `thresholds`, in pixels and unpadded, as QuantImPy does.

    For a stack of images along the first axis, return the sum.
    """
    levels = _compute_levels(np.asarray(image, float), np.asarray(thresholds, float))
    return _sum_functionals(levels.reshape(-1, *levels.shape[-2:]), len(thresholds))


def compute_thresholds(lightcone: Lightcone, count: int) -> np.ndarray:
    """Return `count` uniform thresholds in mK between the 0.1% and 99.9% quantiles of `lightcone`."""
    low, high = np.quantile(lightcone.trimmed.usable_values("Measuring Minkowski functionals"), [0.001, 0.999])
    margin = 0.0 if high > low else 1.0
    return np.linspace(low - margin, high + margin, max(count, 0), dtype=float)


def _compute_levels(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the number of `thresholds` that each of `values` exceeds."""
    if thresholds.ndim != 1 or not 1 <= thresholds.size <= MAX_THRESHOLDS or not (np.diff(thresholds) > 0).all():
        raise EorlabError(
            f"thresholds must be 1 to {MAX_THRESHOLDS} rising values in mK; "
            f"got {np.array2string(thresholds, threshold=6, precision=3)}."
        )
    # Rounding down to the dtype of `values` preserves every comparison and avoids converting the cube.
    rounded = thresholds.astype(values.dtype)
    rounded = np.where(rounded > thresholds, np.nextafter(rounded, -np.inf), rounded)
    flat, levels = values.ravel(), np.zeros(values.size, np.uint8)
    for start in range(0, flat.size, BLOCK_SIZE):
        block, counts = flat[start : start + BLOCK_SIZE], levels[start : start + BLOCK_SIZE]
        for threshold in rounded:
            counts += (block > threshold).view(np.uint8)
    return levels.reshape(values.shape)


def _sum_functionals(planes: np.ndarray, threshold_count: int) -> np.ndarray:
    """Sum the three functionals over a stack of quantised `planes`."""
    planes = np.ascontiguousarray(planes)

    minimum: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.minimum  # mypy takes 30 s on the ufunc's overloads

    def count_above(levels: np.ndarray) -> np.ndarray:
        return _count_above_thresholds(levels, threshold_count)

    # Windows overlap, so each sum over windows equals the sum over whole planes minus a border.
    vertical, horizontal = minimum(planes[:, :-1], planes[:, 1:]), minimum(planes[..., :-1], planes[..., 1:])
    total, vertical_total, horizontal_total = count_above(planes), count_above(vertical), count_above(horizontal)
    a, b, c, d = (
        total - count_above(planes[:, row]) - count_above(planes[..., column]) + count_above(planes[:, row, column])
        for row, column in ((-1, -1), (-1, 0), (0, -1), (0, 0))
    )
    ab, cd = horizontal_total - count_above(horizontal[:, -1]), horizontal_total - count_above(horizontal[:, 0])
    ac, bd = vertical_total - count_above(vertical[..., -1]), vertical_total - count_above(vertical[..., 0])
    ad = count_above(minimum(planes[:, :-1, :-1], planes[:, 1:, 1:]))
    bc = count_above(minimum(planes[:, :-1, 1:], planes[:, 1:, :-1]))
    abcd = count_above(minimum(horizontal[:, :-1], horizontal[:, 1:]))
    differing_pairs = 3 * a + 2 * b + 2 * c + d - 2 * (ab + ac + ad + bc)
    euler = (a + b + c + d) / 4 - (ab + ac + bd + cd) / 2 + abcd
    return np.array([a, (np.sqrt(2) - 1) / 8 * differing_pairs, euler / np.pi])


def _count_above_thresholds(levels: np.ndarray, threshold_count: int) -> np.ndarray:
    """Count the `levels` above each threshold. Viewing two uint8 levels as one uint16 halves the work."""
    flat, level_count = levels.ravel(), threshold_count + 1
    pairs = flat[: flat.size // 2 * 2].view(np.uint16)
    joint_counts = np.zeros(level_count * 256, np.int64)
    for start in range(0, pairs.size, BLOCK_SIZE):
        joint_counts += np.bincount(pairs[start : start + BLOCK_SIZE], minlength=joint_counts.size)
    table = joint_counts.reshape(level_count, 256)[:, :level_count]
    counts = table.sum(0) + table.sum(1) + np.bincount(flat[2 * pairs.size :], minlength=level_count)
    return flat.size - counts.cumsum()[:-1]
