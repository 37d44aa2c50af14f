"""Uniform and log-uniform priors on named parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError

Range = tuple[float, float]
# Relative to the ends of a range. It covers values that were stored in single precision.
ROUNDING_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class Prior:
    """Independent uniform priors from `low` to `high`, or log-uniform for the names in `logarithmic`.

    A parameter with `low == high` is fixed. `labels` include the unit.
    """

    names: tuple[str, ...]
    labels: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    logarithmic: tuple[str, ...] = ()

    @cached_property
    def free(self) -> np.ndarray:
        return self.low < self.high

    @property
    def fixed(self) -> dict[str, float]:
        return {
            name: float(value) for name, value, free in zip(self.names, self.low, self.free, strict=True) if not free
        }

    def from_unit_cube(self, unit_coordinates: np.ndarray) -> np.ndarray:
        """Map `unit_coordinates` over (..., free parameter) to values over (..., parameter), fixed ones included."""
        values = self._uniform_low + unit_coordinates @ self._spans
        return np.exp(values, out=values, where=self._is_logarithmic) if self.logarithmic else values

    def to_unit_cube(self, values: np.ndarray) -> np.ndarray:
        return (self._to_uniform_space(values) - self._uniform_low) @ self._inverse_spans

    def check_contains(self, values: np.ndarray) -> None:
        """Reject `values`, over (..., parameter), unless all are inside the ranges to within rounding."""
        if np.shape(values)[-1:] != (len(self.names),):
            raise EorlabError(f"values must have a last axis of {', '.join(self.names)}; got shape {np.shape(values)}.")
        values = np.asarray(values)
        is_inside = abs(values - (self.low + self.high) / 2) <= self._half_widths
        if not is_inside.all():
            position = tuple(np.argwhere(~is_inside)[0])
            index = position[-1]
            raise EorlabError(
                f"The simulations cover {self.names[index]} only from {self.low[index]:g} to {self.high[index]:g}, "
                f"not {values[position]:g}. Stay inside that range, or run a campaign with a wider one."
            )

    def is_narrower_than(self, other: Prior) -> bool:
        return bool((self.low > other.low).any() or (self.high < other.high).any())

    def __add__(self, other: Prior) -> Prior:
        low, high = np.r_[self.low, other.low], np.r_[self.high, other.high]
        return Prior(
            self.names + other.names, self.labels + other.labels, low, high, self.logarithmic + other.logarithmic
        )

    def select(self, indices: slice) -> Self:
        return replace(
            self, names=self.names[indices], labels=self.labels[indices], low=self.low[indices], high=self.high[indices]
        )

    def restrict(self, fixed: Mapping[str, float] | None = None, ranges: Mapping[str, Range] | None = None) -> Self:
        """Return a copy with `fixed` values and narrower `ranges`, all of which must lie inside this prior."""
        low, high, assigned_indices = self.low.copy(), self.high.copy(), set()
        for name, (first, last) in [*(ranges or {}).items(), *((n, (v, v)) for n, v in (fixed or {}).items())]:
            index = self._get_index(name)
            if index in assigned_indices:
                raise EorlabError(f"{name} is set twice. Either fix it or restrict its prior range.")
            if not self.low[index] <= first <= last <= self.high[index]:
                requested = f"{first:g}" if first == last else f"{first:g} to {last:g}"
                raise EorlabError(
                    f"The simulations cover {name} only from {self.low[index]:g} to {self.high[index]:g}, "
                    f"not {requested}. Stay inside that range, the lower end first, or run a campaign with a wider one."
                )
            low[index], high[index] = first, last
            assigned_indices.add(index)
        if (low == high).all():
            raise EorlabError("Every parameter is fixed; inference needs at least one free parameter.")
        return replace(self, low=low, high=high)

    def to_dataset(self) -> xr.Dataset:
        dataset = xr.Dataset(
            {"prior_low": ("parameter", self.low), "prior_high": ("parameter", self.high)},
            {"parameter": list(self.names), "label": ("parameter", list(self.labels))},
        )
        return dataset.assign(logarithmic=("parameter", self._is_logarithmic)) if self.logarithmic else dataset

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        names, labels = (tuple(map(str, dataset[key].values)) for key in ("parameter", "label"))
        logarithmic = tuple(compress(names, dataset.logarithmic.values)) if "logarithmic" in dataset else ()
        return cls(names, labels, dataset.prior_low.values, dataset.prior_high.values, logarithmic)

    def _to_uniform_space(self, values: np.ndarray) -> np.ndarray:
        return np.log(values, out=np.array(values, float), where=self._is_logarithmic) if self.logarithmic else values

    @cached_property
    def _half_widths(self) -> np.ndarray:
        return (self.high - self.low) / 2 + ROUNDING_TOLERANCE * np.maximum(abs(self.low), abs(self.high))

    @cached_property
    def _is_logarithmic(self) -> np.ndarray:
        return np.array([name in self.logarithmic for name in self.names], bool)

    @cached_property
    def _uniform_low(self) -> np.ndarray:
        return self._to_uniform_space(self.low)

    @cached_property
    def _spans(self) -> np.ndarray:
        return np.diag(self._to_uniform_space(self.high) - self._uniform_low)[self.free]

    @cached_property
    def _inverse_spans(self) -> np.ndarray:
        return (self._spans / np.square(self._spans).sum(1, keepdims=True)).T

    def _get_index(self, name: str) -> int:
        key = name if name in self.names else name.strip().lower().replace("-", "_")
        if key not in self.names:
            raise EorlabError(f"There is no parameter {name!r}. Choose from: {', '.join(self.names)}.")
        return self.names.index(key)
