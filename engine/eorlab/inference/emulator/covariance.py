"""The covariance of a statistic anywhere in the prior, for any integration time.

The mocks span the prior. Each node stores the covariance of the mocks with the nearest mean spectra, normalised by
those spectra, so that it can be rescaled to any nearby model.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr
from scipy.cluster.vq import kmeans

MOCKS_PER_NODE = 1000
MAX_NODES = 20


@dataclass(frozen=True)
class NoiseLevel:
    """The index of the observing `array`, and the `level` of its noise power relative to `REFERENCE_HOURS`."""

    array: int
    level: float


@dataclass(frozen=True, eq=False)
class Covariance:
    """Each term is stored as a triangular factor R, so that RᵀR is positive semi-definite in single precision."""

    nodes: np.ndarray  # (node, bin): logarithm of the error scale
    mocks: np.ndarray  # (node,): number of independent seeds
    signal: np.ndarray  # (node, row, bin)
    cross: np.ndarray  # (node, array, row, bin)
    noise: np.ndarray  # (array, row, bin)

    @classmethod
    def estimate(
        cls, mocks: xr.Dataset, means: np.ndarray, error_scales: np.ndarray, extra_errors: np.ndarray | None
    ) -> Self:
        """Estimate from the three terms of `mocks`, and the emulator's `means` and `error_scales` at their points.

        Residuals are taken about the emulator, so they include its error. `extra_errors` adds relative emulator errors
        when the mocks cover too little of the prior to include them.
        """
        log_scales, seeds = np.log(error_scales), mocks.seed.values
        count = min(MAX_NODES, 2 * len(log_scales) // MOCKS_PER_NODE)
        nodes = kmeans(log_scales, count, iter=3, seed=0)[0] if count > 2 else log_scales.mean(0, keepdims=True)
        neighbours = [np.argsort(np.square(log_scales - node).sum(1))[:MOCKS_PER_NODE] for node in nodes]
        signal = (mocks.signal.values - means) / error_scales
        cross = mocks.cross.values.swapaxes(0, 1) / np.sqrt(error_scales)
        noise = mocks.noise.values[np.unique(seeds, return_index=True)[1]].swapaxes(0, 1)
        bins = error_scales.shape[1]
        return cls(
            nodes.astype(np.float32),
            np.array([len(set(seeds[rows])) for rows in neighbours]),
            np.array([_compute_triangular_factor(signal[rows], extra_errors) for rows in neighbours]),
            np.reshape(
                [[_compute_triangular_factor(array[rows]) for array in cross] for rows in neighbours],
                (len(nodes), -1, bins, bins),
            ),
            np.reshape([_compute_triangular_factor(array) for array in noise], (-1, bins, bins)),
        )

    def compute_terms(
        self, error_scale: np.ndarray, noise: NoiseLevel | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """Return the signal, cross and noise covariances at `error_scale`, and the number of independent mocks."""
        node = int(np.square(self.nodes - np.log(error_scale)).sum(1).argmin())
        signal = _compute_gram_matrix(self.signal[node] * error_scale)
        if noise is None:
            return signal, 0 * signal, 0 * signal, int(self.mocks[node])
        cross = _compute_gram_matrix(self.cross[node, noise.array] * np.sqrt(error_scale * noise.level))
        return signal, cross, _compute_gram_matrix(self.noise[noise.array]) * noise.level**2, int(self.mocks[node])

    def to_dataset(self) -> xr.Dataset:
        axes = {"signal": ("node",), "cross": ("node", "array"), "noise": ("array",)}
        upper = np.triu_indices(self.nodes.shape[1])
        dataset = xr.Dataset(
            {
                name: ((*leading_axes, "triangle"), getattr(self, name)[..., *upper])
                for name, leading_axes in axes.items()
            }
        )
        return dataset.assign(nodes=(("node", "bin"), self.nodes), mocks=("node", self.mocks))

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        bins, factors = dataset.sizes["bin"], []
        for name in ("signal", "cross", "noise"):
            factors.append(np.zeros((*dataset[name].shape[:-1], bins, bins), np.float32))
            factors[-1][..., *np.triu_indices(bins)] = dataset[name].values
        return cls(dataset.nodes.values, dataset.mocks.values, *factors)


def _compute_triangular_factor(*samples: np.ndarray | None) -> np.ndarray:
    """Return the triangular R for which RᵀR is the sum of the second-moment matrices of `samples`."""
    rows = [sample / np.sqrt(len(sample) - 1.0) for sample in samples if sample is not None]
    return np.asarray(np.linalg.qr(np.vstack([*rows, np.zeros((rows[0].shape[1],) * 2)]), "r"), np.float32)


def _compute_gram_matrix(factor: np.ndarray) -> np.ndarray:
    factor = factor.astype(float)
    return factor.T @ factor
