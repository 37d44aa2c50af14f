"""Sequential Monte Carlo: an ensemble moves from the prior to the posterior, so that each peak gets its own weight."""

from collections.abc import Generator

import numpy as np
from scipy import optimize, special

from eorlab.inference.posterior.importance import compute_effective_size
from eorlab.inference.posterior.likelihood import LogDensity
from eorlab.inference.posterior.sampler import Chain, iter_chain
from eorlab.runtime.steps import Progress

# Each stage lowers the temperature until this fraction of the walkers is effective.
EFFECTIVE_FRACTION = 0.5


class _TemperedDensity:
    def __init__(self, density: LogDensity, exponent: float) -> None:
        self._density, self._exponent = density, exponent
        self.prior, self.parameters, self.failures = density.prior, density.parameters, 0

    def __call__(self, unit_coordinates: np.ndarray) -> np.ndarray:
        return self._exponent * self._density(unit_coordinates)


def iter_tempered_chain(
    density: LogDensity, walkers: int, steps_per_stage: int, rng: np.random.Generator
) -> Generator[Progress, None, Chain]:
    """Raise the exponent of `density` from 0 to 1 in stages, each of which resamples the walkers and then moves them.

    Return the chain of the last stage, whose final step is the sample.
    """
    coordinates, exponent = rng.random((walkers, density.parameters)), 0.0
    log_probability = density(coordinates)
    while True:
        increment = _choose_increment(log_probability, 1 - exponent)
        weights, exponent = special.softmax(increment * log_probability), exponent + increment
        rows = np.searchsorted(weights.cumsum(), (np.arange(walkers) + rng.random()) / walkers).clip(max=walkers - 1)
        start = Chain(coordinates[None, rows], exponent * log_probability[None, rows], 0)
        seed = int(rng.integers(2**62))
        *_, chain = iter_chain(_TemperedDensity(density, exponent), walkers, 1 + steps_per_stage, seed, start)
        coordinates, log_probability = chain.unit_coordinates[-1], chain.log_probability[-1] / exponent
        # The exponent grows geometrically, so its fourth root is closer to the elapsed fraction.
        yield Progress(min(exponent, 1) ** 0.25, 1, "Sampling")
        if exponent >= 1 - 1e-12:
            return chain


def _choose_increment(log_probability: np.ndarray, max_increment: float) -> float:
    def compute_surplus(log_increment: float) -> float:
        weights = special.softmax(np.exp(log_increment) * log_probability)
        return float(compute_effective_size(weights) - EFFECTIVE_FRACTION * np.isfinite(log_probability).sum())

    if compute_surplus(np.log(max_increment)) >= 0:
        return max_increment
    return float(np.exp(optimize.brentq(compute_surplus, -200, np.log(max_increment), xtol=0.01)))
