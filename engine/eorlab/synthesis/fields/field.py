"""Fields on which loss statistics are evaluated, either unweighted or under bootstrap weights."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fft
from torch.nn.functional import pad

from eorlab.scattering.fourier import compute_half_spectrum, compute_power_terms
from eorlab.synthesis.fields.bands import Bands, compute_wavenumbers
from eorlab.synthesis.fields.ranking import sort_indices_by_group

# Bootstrap weights can be negative, so the ratio of weighted to unweighted power is clamped.
MIN_POWER_RATIO = 0.1


class Slabs:
    """A partition of the line of sight into slabs of `plane_counts` planes. `slab_indices` has shape (z, 1, 1)."""

    def __init__(self, plane_counts: list[int], device: torch.device) -> None:
        self.plane_counts = plane_counts
        self.slab_indices = torch.tensor(np.repeat(np.arange(len(plane_counts)), plane_counts), device=device)[
            :, None, None
        ]


class Field:
    """A cube on (z, x, y) whose spectrum is cached for all the statistics that use it."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    @cached_property
    def spectrum(self) -> Tensor:
        return compute_half_spectrum(self.values - self.values.mean())

    @property
    def filtered(self) -> Tensor:
        """The real-space cube that corresponds to `spectrum`."""
        return self.values

    def apply_weights(self, quantity: Tensor) -> Tensor:
        """Multiply `quantity`, which is on this grid, by the cell weights, if there are any."""
        return quantity

    def sort_slabs(self, slabs: Slabs) -> Tensor:
        """Return the values sorted within each of `slabs`, concatenated."""
        return self.values.flatten().gather(0, sort_indices_by_group(self.values, slabs.slab_indices))


class BootstrapWeights(NamedTuple):
    """One bootstrap sample of the difference between another volume and the target.

    `weights` on (z, x, y) have a mean of 1. The power is also multiplied by `gains` at `wavenumbers`, which are in
    cycles per side along x.
    """

    weights: Tensor
    wavenumbers: np.ndarray
    gains: np.ndarray


class ReweightedField(Field):
    """A field under `bootstrap` weights. Any padding of `values` beyond the weights' shape has weight 1."""

    def __init__(self, values: Tensor, bootstrap: BootstrapWeights, aspect_ratio: float) -> None:
        margins = np.subtract(values.shape, bootstrap.weights.shape)[::-1]
        self.values, self.bootstrap, self.aspect_ratio = values, bootstrap, aspect_ratio
        self.weights = pad(bootstrap.weights, [side for margin in margins for side in (0, margin)], value=1)

    @cached_property
    def spectrum(self) -> Tensor:
        """The spectrum, rescaled so that each bin's power is the weighted mean of field × band-filtered field."""
        bands, centred = (
            Bands(self.values.shape, self.aspect_ratio, self.values.device),
            self.values - self.values.mean(),
        )
        unweighted = compute_half_spectrum(centred)
        fluctuations = self.values - self.values.mean((1, 2), keepdim=True)
        power_change = bands.sum_bins(
            compute_power_terms(unweighted, compute_half_spectrum(fluctuations * (self.weights - 1)))
        )
        power_ratio = (1 + power_change / (bands.sum_bins(compute_power_terms(unweighted)) + 1e-30)).clamp(
            MIN_POWER_RATIO, 2 - MIN_POWER_RATIO
        )
        cycles = compute_wavenumbers(self.values.shape, self.aspect_ratio) * self.bootstrap.weights.shape[1]
        gains = power_ratio.new_tensor(np.interp(cycles, self.bootstrap.wavenumbers, self.bootstrap.gains))
        return unweighted * (bands.interpolate_to_modes(power_ratio) * gains).sqrt()

    @property
    def filtered(self) -> Tensor:
        return fft.irfftn(self.spectrum, self.values.shape, norm="forward")

    def apply_weights(self, quantity: Tensor) -> Tensor:
        return quantity * self.weights

    def sort_slabs(self, slabs: Slabs) -> Tensor:
        pairs = zip(self.values.split(slabs.plane_counts), self.weights.split(slabs.plane_counts), strict=True)
        return torch.cat([resample_sorted_values(values.flatten(), weights.flatten()) for values, weights in pairs])


Fields = Mapping[str, Field]


def resample_sorted_values(values: Tensor, weights: Tensor) -> Tensor:
    """Resample `values` in proportion to `weights`, and return the same number of values in ascending order."""
    values, order = values.sort(stable=True)
    cumulative_weights = weights[order].double().cumsum(0)
    ranks = (torch.arange(len(values), device=values.device, dtype=cumulative_weights.dtype) + 0.5) * (
        cumulative_weights[-1] / len(values)
    )
    return values[torch.searchsorted(cumulative_weights.cummax(0).values, ranks).clamp(max=len(values) - 1)]
