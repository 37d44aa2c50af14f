"""Calibrate the U-Net's ionisation logits with one slope and one offset for each band.

The U-Net sees a few bands per optimiser step, so its estimate of a band's overall ionised fraction converges slowly.
A `FeatureNetwork` corrects it from the moments of the predicted map.
"""

import torch
from torch import Tensor

MAP_FEATURE_COUNT = 7


def measure_map_features(signal: Tensor, logits: Tensor, signs: Tensor, map_weight: Tensor) -> Tensor:
    """Return `signs` and the moments of the scaled `signal` and of `logits`, over (batch, feature)."""
    weights = map_weight / map_weight.mean((1, 2, 3), keepdim=True)

    def average_cells(values: Tensor) -> Tensor:
        return (values * weights).mean((1, 2, 3))

    probability, mean_logit = logits.sigmoid(), average_cells(logits)
    variance = average_cells(signal.square()).clip(1e-9)
    features = [
        signs,
        average_cells(probability).logit(1e-4),
        mean_logit,
        average_cells((logits - mean_logit[:, None, None, None]).square()).clip(1e-9).log() / 2,
        average_cells(probability * (1 - probability)).clip(1e-9).log(),
        variance.log(),
        signs * average_cells(signal * probability) * variance.rsqrt(),
    ]
    return torch.stack(features, 1)


def calibrate_logits(logits: Tensor, coefficients: Tensor) -> Tensor:
    """Apply `coefficients`, the log slope and the offset over (batch, 2), to `logits` over (batch, ...)."""
    log_slopes, offsets = coefficients.T.reshape(2, -1, *[1] * (logits.dim() - 1))
    return logits * log_slopes.exp() + offsets
