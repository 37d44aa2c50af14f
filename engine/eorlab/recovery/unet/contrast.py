"""Features that show whether the neutral gas is brighter or darker than the bubbles: emission or absorption.

Both can give the same power spectrum. But only neutral gas has small-scale structure, so the sign shows in the
correlation between the large-scale map and the small-scale variance, and in other moments above the second.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import torch
from torch import Tensor, fft

from eorlab.recovery.unet.response import CONDITION_COUNT, Response

# The standard deviations, in cells, of the Gaussians that separate small, middle and large scales.
SMOOTHING_CELLS = (1.2, 3.0)
FIELD_COUNT = 4
# The levels, in standard deviations, at which the map's distribution function is sampled.
LEVELS = (-2.0, -1.0, 0.0, 1.0, 2.0)
PAIRS, TRIPLES = (list(combinations_with_replacement(range(FIELD_COUNT), size)) for size in (2, 3))
FEATURE_COUNT = CONDITION_COUNT + 2 + FIELD_COUNT + len(LEVELS) + len(PAIRS) + len(TRIPLES)
# The Wiener filter assumes at least this multiple of the fiducial power.
MIN_FILTER_POWER = 0.3


def measure_contrast_features(data: Tensor, response: Response, shape: Sequence[int]) -> Tensor:
    """Return the power and the moments of the Wiener map of `data`, and the conditions, over (batch, feature)."""
    power = response.estimate_relative_power(data)
    wiener_map = response.apply_wiener_filter(data, shape, 1 / power.clip(MIN_FILTER_POWER)[:, None, None, None])
    weights = response.map_weight / response.map_weight.sum((1, 2, 3), keepdim=True) / shape[2]

    def average_cells(values: Tensor) -> Tensor:
        return (values * weights).sum((-3, -2, -1))

    middle, large = (_smooth_cubes(wiener_map, cells) for cells in SMOOTHING_CELLS)
    along_sight = wiener_map - (wiener_map.roll(1, 3) + wiener_map.roll(-1, 3)) / 2
    stacked = torch.stack([wiener_map - middle, middle - large, large, along_sight, wiener_map])
    variances = average_cells(stacked.square()).clip(1e-12)
    *fields, standard_map = stacked * variances.rsqrt()[..., None, None, None]
    products = {pair: fields[pair[0]] * fields[pair[1]] for pair in PAIRS}
    redshift_ramp = torch.linspace(-1, 1, shape[2], device=data.device)
    moments = [
        power.log(),
        average_cells(standard_map.square() * redshift_ramp),
        *(variances[:-1] / variances[-1]).log(),
        *(average_cells((2 * (standard_map - level)).tanh()) for level in LEVELS),
        *(average_cells(product.square()).clip(1e-12).log() for product in products.values()),
        *(average_cells(products[first, second] * fields[third]).asinh() for first, second, third in TRIPLES),
    ]
    return torch.cat([torch.stack(moments, 1), response.conditions.mean(2)], 1)


def _smooth_cubes(cubes: Tensor, deviation_cells: float) -> Tensor:
    """Smooth `cubes`, over (batch, x, y, slice), with a periodic Gaussian."""
    (_, nx, ny, nz), device = cubes.shape, cubes.device
    kx, ky, kz = fft.fftfreq(nx, device=device), fft.fftfreq(ny, device=device), fft.rfftfreq(nz, device=device)
    gains = torch.exp(-2 * (torch.pi * deviation_cells) ** 2 * (kx[:, None, None] ** 2 + ky[:, None] ** 2 + kz**2))
    return fft.irfftn(fft.rfftn(cubes, dim=(1, 2, 3)) * gains, (nx, ny, nz), (1, 2, 3))
