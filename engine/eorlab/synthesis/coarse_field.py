"""The large scales of a cube: the neutral fraction and the gaussianised brightness on a coarse grid.

Upsampled with further smoothing, these coarse fields condition the autoregressive sampling.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from eorlab.scattering.bank import MIN_CELLS
from eorlab.scattering.fourier import as_tensor
from eorlab.synthesis.fields.field import Field, Fields
from eorlab.synthesis.fields.quantiles import QuantileMap
from eorlab.synthesis.fields.smoothing import Resampler, build_trend_matrix
from eorlab.synthesis.target import Target

# Lengths in cells of the target.
DOWNSAMPLING_FACTOR = 4
SMOOTHING_WIDTH = 2.0
UPSAMPLING_WIDTH = 2.3
# In planes of the coarse grid.
TREND_WIDTH = 4


class CoarseField:
    """The target's coarse fields, and the map to such fields from two stationary, nearly Gaussian latent fields."""

    def __init__(self, target: Target) -> None:
        self.target, device = target, target.device
        self.shape = tuple(max(MIN_CELLS, round(size / DOWNSAMPLING_FACTOR)) for size in target.shape)
        spacing = np.divide(target.shape, self.shape)
        self.aspect_ratio = target.aspect_ratio * spacing[0] / spacing[1]
        self._upsampler = Resampler(self.shape, target.shape, list(UPSAMPLING_WIDTH / spacing), target.periodic, device)
        narrow, wide = (
            Resampler(target.shape, self.shape, [width] * 3, target.periodic, device)(
                torch.stack([target.neutral_mask, target.gaussianised_brightness])
            )
            for width in (SMOOTHING_WIDTH, 3 * SMOOTHING_WIDTH)
        )
        # The wide kernel gives bubble interiors a gradient, and defines the brightness where no cell is neutral.
        neutral_fraction, weighted = 0.95 * narrow + 0.05 * wide
        self.fields = torch.stack([neutral_fraction, weighted / (neutral_fraction + 1e-6)])
        variable_fields = self.fields if target.has_bubbles else self.fields[1:]
        self._quantile_maps = [QuantileMap(np.sort(field.cpu().numpy(), None), device) for field in variable_fields]
        scores = torch.stack(
            [
                quantile_map.to_normal(field)
                for quantile_map, field in zip(self._quantile_maps, variable_fields, strict=True)
            ]
        )
        trend = as_tensor(build_trend_matrix(self.shape[0], TREND_WIDTH), device)
        self._mean = (scores.mean((2, 3)) @ trend.T)[..., None, None]
        log_variance = (scores - self._mean).square().mean((2, 3)).add(1e-4).log()
        self._std = (log_variance @ trend.T / 2).exp()[..., None, None]
        self.latent = (scores - self._mean) / self._std
        # Padding along non-periodic axes decorrelates opposite faces.
        self._margins = [
            0 if is_periodic else size // 4 for size, is_periodic in zip(self.shape, target.periodic, strict=True)
        ]

    def from_latent(self, latent: Tensor) -> Tensor:
        scores = latent * self._std + self._mean
        fields = [
            quantile_map.from_normal(field) for quantile_map, field in zip(self._quantile_maps, scores, strict=True)
        ]
        return torch.stack(fields if self.target.has_bubbles else [self.fields[0], *fields])

    def upsample(self, fields: Tensor) -> Tensor:
        """Interpolate the coarse `fields` to the target's grid."""
        return self._upsampler(fields)

    def build_fields(self, latent: Tensor) -> Fields:
        """Build from `latent` the named fields that the coarse objective evaluates."""
        neutral_fraction, gaussianised = self.from_latent(latent)
        padded = pad(latent, [side for margin in reversed(self._margins) for side in (0, margin)])
        fields = {
            "gas": neutral_fraction * 2,
            "level": gaussianised,
            "brightness": self.target.compute_brightness(neutral_fraction, gaussianised),
        }
        fields |= {f"latent {index}": field for index, field in enumerate(padded)}
        return {name: Field(values) for name, values in fields.items()}

    def compute_brightness(self, fields: Tensor) -> Tensor:
        """Return the brightness of the coarse `fields` on the target's grid."""
        return self.upsample(self.target.compute_brightness(*fields))

    def build_cube(self, fields: Tensor) -> np.ndarray:
        """Return the brightness of the coarse `fields` in mK on (x, y, z)."""
        return self.target.to_mk_cube(self.compute_brightness(fields))
