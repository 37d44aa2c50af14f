"""A trained multilayer perceptron in NumPy, so that sampling needs no torch and has less overhead per call."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import xarray as xr


@dataclass(frozen=True, eq=False)
class Network:
    """Swish layers and a linear output, from unit coordinates to asinh(power / floor).

    That output is logarithmic for large power and linear through zero.
    """

    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    floor: np.ndarray

    def __call__(self, unit_coordinates: np.ndarray) -> np.ndarray:
        return np.sinh(self.compute_features(unit_coordinates) @ self.weights[-1] + self.biases[-1]) * self.floor

    def compute_features(self, unit_coordinates: np.ndarray) -> np.ndarray:
        """Return the activations of the last hidden layer at `unit_coordinates`."""
        values = standardise_inputs(unit_coordinates)
        for weights, biases in self._halved_layers:
            half = values @ weights
            half += biases
            values = np.tanh(half)  # x σ(x) = h + h tanh h with h = x / 2, which cannot overflow
            values *= half
            values += half
        return values

    def with_output_shifted(self, weights: np.ndarray, biases: np.ndarray) -> Self:
        return replace(
            self,
            weights=(*self.weights[:-1], (self.weights[-1] + weights).astype(np.float32)),
            biases=(*self.biases[:-1], (self.biases[-1] + biases).astype(np.float32)),
        )

    @cached_property
    def _halved_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(weights / 2, biases / 2) for weights, biases in zip(self.weights[:-1], self.biases, strict=False)]

    def to_dataset(self) -> xr.Dataset:
        dataset = xr.Dataset({"floor": ("bin", self.floor, {"units": "mK^2 Mpc^3"})})
        for layer, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            dataset[f"weights_{layer}"] = (f"layer_{layer}", f"layer_{layer + 1}"), weights
            dataset[f"biases_{layer}"] = f"layer_{layer + 1}", biases
        return dataset

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        layers = range(sum(str(name).startswith("weights_") for name in dataset))
        weights, biases = (tuple(dataset[f"{kind}_{n}"].values for n in layers) for kind in ("weights", "biases"))
        return cls(weights, biases, dataset.floor.values)


def standardise_inputs(unit_coordinates: np.ndarray) -> np.ndarray:
    """Scale `unit_coordinates` to zero mean and unit variance over the prior."""
    return ((unit_coordinates - 0.5) * 12**0.5).astype(np.float32)
