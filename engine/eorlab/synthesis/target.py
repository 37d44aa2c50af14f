"""The target, decomposed into a mask of neutral cells and their gaussianised brightness."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from eorlab.lightcone import Lightcone
from eorlab.scattering.fourier import to_los_first, to_los_last
from eorlab.statistics.ionisation import find_ionised_levels
from eorlab.synthesis.fields.field import Field, Fields
from eorlab.synthesis.fields.quantiles import QuantileMap
from eorlab.synthesis.settings import SynthesisSettings
from eorlab.synthesis.target_properties import TargetProperties

# Weights, by Gaussian width in cells, of the averages that break ties inside smoothed bubbles.
TIE_BREAKING_WEIGHTS = {3: 0.01, 9: 0.003}


class Target:
    """The target's fields, as tensors on (z, x, y).

    `neutral_mask` is 1 outside fully ionised cells, and everywhere if the cube has no sharp edges.
    `gaussianised_brightness` is the normal score of the brightness, and `brightness` is in units of `std`. Both are 0
    in ionised cells. `aspect_ratio` is a cell's length along z divided by its width on the sky.
    """

    def __init__(self, lightcone: Lightcone, settings: SynthesisSettings, device: torch.device) -> None:
        cube = lightcone.brightness_temp
        self.device, self.shape = device, (lightcone.shape[2], *lightcone.shape[:2])
        self.cell_size_mpc, self.aspect_ratio = (
            lightcone.cell_size_mpc,
            lightcone.cell_sizes_mpc[2] / lightcone.cell_size_mpc,
        )
        self.is_centred = bool(abs(cube.mean((0, 1), float)).max() < 1e-4 * cube.std(dtype=float))
        self.ionised_mk = find_ionised_levels(cube)
        neutral_mask = cube != self.ionised_mk
        self.ionised_mk = np.nan_to_num(self.ionised_mk)
        self.properties = TargetProperties.from_cube(cube, neutral_mask, self.ionised_mk, settings)
        # Smoothing can leave exact zeros inside bubbles. Without a sharp edge, they are treated as neutral cells.
        self.has_soft_zeros = not (self.properties.has_sharp_edges or neutral_mask.all())
        neutral_mask |= not self.properties.has_sharp_edges
        self.has_bubbles = not neutral_mask.all()
        self.periodic = tuple(axis in self.properties.periodic_axes for axis in "zxy")
        cube = cube - self.ionised_mk
        self.neutral_values, self.std = np.sort(cube[neutral_mask]), float(cube.std(dtype=float))
        self.neutral_mask, self.brightness = (
            to_los_first(neutral_mask, device).float(),
            to_los_first(cube / self.std, device),
        )
        cube = _apply_dither(cube, self.neutral_values)
        if self.properties.is_smoothed:
            cube += _compute_tie_breaker(cube, self.properties.periodic_axes)
        dithered = to_los_first(cube / self.std, device)
        self.quantile_map = QuantileMap(np.sort(to_los_last(dithered)[neutral_mask]), device)
        self.gaussianised_brightness = self.quantile_map.to_normal(dithered) * self.neutral_mask
        self.zero_score = self.quantile_map.to_normal(dithered.new_zeros(1))

    def compute_brightness(self, neutral_mask: Tensor, gaussianised: Tensor) -> Tensor:
        return neutral_mask * self.quantile_map.from_normal(gaussianised)

    def build_fields(self, neutral_mask: Tensor, gaussianised: Tensor) -> Fields:
        """Build from `neutral_mask` and `gaussianised` the named fields that the refinement objective evaluates."""
        return {
            "gas": Field(neutral_mask),
            "level": Field(gaussianised),
            "brightness": Field(self.compute_brightness(neutral_mask, gaussianised)),
        }

    def to_mk_cube(self, brightness: Tensor) -> np.ndarray:
        """Convert the normalised `brightness` to mK on (x, y, z), without histogram matching."""
        return to_los_last(brightness * self.std) + self.ionised_mk


def _compute_tie_breaker(cube: np.ndarray, periodic_axes: str) -> np.ndarray:
    """Return a small smooth gradient for the flat regions of `cube`, whose ranks would otherwise be rounding noise."""
    modes = ["wrap" if axis in periodic_axes else "nearest" for axis in "xyz"]
    return np.sum(
        [weight * ndimage.gaussian_filter(cube, width, mode=modes) for width, weight in TIE_BREAKING_WEIGHTS.items()], 0
    )


def _apply_dither(cube: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Add uniform noise of one quantisation step to `cube`, because a density cannot be fitted to discrete values."""
    steps = np.diff(np.unique(sorted_values))
    step = np.median(steps) if steps.size else 1e-3 * abs(sorted_values[0])
    return cube + np.float32(step) * (np.random.default_rng(0).random(cube.shape, np.float32) - 0.5)
