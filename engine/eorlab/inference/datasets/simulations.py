"""The lightcone sources of a campaign, and the measurement of each batch.

A spectrum is quadratic in the field, so that of signal plus noise is signal + cross / √t + noise / t, where t is
hours / `REFERENCE_HOURS`. Storing the three terms separately makes one campaign valid for any integration time.
Other summaries are measured on one mock observation per integration time.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import scipy  # loads its slow stats module on first use
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.inference.datasets.campaign_config import CampaignConfig
from eorlab.inference.prior import Prior
from eorlab.inference.settings import DesignSettings
from eorlab.inference.summaries.protocol import measure_summaries
from eorlab.lightcone import Lightcone
from eorlab.simulation.model import Universe, estimate_simulation_bytes
from eorlab.simulation.settings import MODEL, PARAMETERS, GridSettings, SimulationSettings
from eorlab.statistics.evolving import POWER_UNITS
from eorlab.statistics.maps import subtract_noise

POINTS_PER_MOCK_SEED = 8
POINTS_PER_TASK = 250
MOCK_SEEDS_PER_TASK = 10
# Campaigns and forecasts use disjoint ranges of simulation seeds, far above typical user seeds.
CAMPAIGN_SEED_OFFSET = 10**12
FORECAST_SEED_OFFSET = 2 * 10**12
SEEDS_PER_RUN = 10**6


class Batch(NamedTuple):
    """Lightcones with a common `seed`. If `mock`, they also get noise and contribute to the covariance."""

    seed: int
    values: np.ndarray
    mock: bool
    files: tuple[str, ...] = ()
    derived: tuple[float, ...] = ()


class SimulationSource(Protocol):
    """The provider of a campaign's lightcones."""

    @property
    def prior(self) -> Prior: ...

    @property
    def derived(self) -> Prior | None:
        """The ranges of any quantities that are functions of the parameters and the seed."""

    @property
    def identity(self) -> dict[str, object]:
        """The values that identify this source when a campaign is resumed."""

    @property
    def runs(self) -> int:
        """The number of lightcones."""

    @property
    def bytes_per_task(self) -> float: ...

    def build_tasks(self, seed: int) -> list[list[Batch]]: ...

    def iter_lightcones(self, batch: Batch) -> Iterator[Lightcone]: ...


@dataclass(frozen=True)
class Simulations:
    """Describe a campaign of the built-in simulator, for `run_campaign`.

    The design is a Latin hypercube with the same few seeds at each point, plus mocks at many seeds across the prior.

    Parameters
    ----------
    design
        The grid, the prior and the numbers of points and seeds.

    Examples
    --------
    >>> eorlab.Simulations(eorlab.DesignSettings(points=100, repeats=2, mock_seeds=50)).runs
    600
    """

    design: DesignSettings
    derived = None

    @property
    def grid(self) -> GridSettings:
        return GridSettings(**{name: getattr(self.design, name) for name in GridSettings.get_fields()})

    @property
    def prior(self) -> Prior:
        low, high = np.array([getattr(self.design, f"{name}_range") for name in PARAMETERS], float).T
        if not (low < high).all():
            raise EorlabError(f"The range of {PARAMETERS[np.argmin(low < high)]} is empty. Give the lower end first.")
        for corner in (low, high):
            create_simulation_settings(self.grid, corner)
        return Prior(PARAMETERS, tuple(SimulationSettings.param[name].label for name in PARAMETERS), low, high)

    @property
    def identity(self) -> dict[str, object]:
        return {"model": MODEL, **self.design.as_dict()}

    @property
    def runs(self) -> int:
        return self.design.points * self.design.repeats + self.design.mock_seeds * POINTS_PER_MOCK_SEED

    @property
    def bytes_per_task(self) -> float:
        return 1.5 * estimate_simulation_bytes(self.grid) + 3e8

    def build_tasks(self, seed: int) -> list[list[Batch]]:
        design, first_seed, prior = self.design, CAMPAIGN_SEED_OFFSET + seed * SEEDS_PER_RUN, self.prior
        points = prior.from_unit_cube(scipy.stats.qmc.LatinHypercube(len(PARAMETERS), seed=seed).random(design.points))
        tasks = [
            [Batch(first_seed + repeat, points[start : start + POINTS_PER_TASK], False)]
            for repeat in range(design.repeats)
            for start in range(0, design.points, POINTS_PER_TASK)
        ]
        # Each block of eight Sobol points spans the prior, so neighbouring mocks rarely have the same seed.
        sobol = scipy.stats.qmc.Sobol(len(PARAMETERS), seed=seed)
        mocks = [
            Batch(first_seed + design.repeats + index, prior.from_unit_cube(sobol.random(POINTS_PER_MOCK_SEED)), True)
            for index in range(design.mock_seeds)
        ]
        return tasks + group_batches(mocks, MOCK_SEEDS_PER_TASK)

    def iter_lightcones(self, batch: Batch) -> Iterator[Lightcone]:
        universe = Universe(self.grid, batch.seed)
        return (universe.lightcone(create_simulation_settings(self.grid, values)) for values in batch.values)


def create_simulation_settings(grid: GridSettings, values: Iterable[float]) -> SimulationSettings:
    return SimulationSettings(**grid.as_dict(), **dict(zip(PARAMETERS, values, strict=True)))


def group_batches(batches: list[Batch], size: int) -> list[list[Batch]]:
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def measure_batches(batches: Sequence[Batch], source: SimulationSource, config: CampaignConfig) -> xr.Dataset:
    """Measure the signal, cross and noise terms of each lightcone in `batches`; the last two are 0 for non-mocks."""
    spectra, annuli = config.spectra, config.annuli
    run_count = sum(len(batch.values) for batch in batches)
    signal = np.empty((run_count, spectra.bins.sizes["bin"]), np.float32)
    cross, noise = np.zeros((2, run_count, len(config.arrays), signal.shape[1]), np.float32)
    run, summaries = 0, defaultdict[tuple[str, str], list[np.ndarray]](list)
    for batch in batches:
        noise_modes = (
            [annuli.extract_sky_modes(cube) for cube in config.sample_noise_cubes(batch.seed)] if batch.mock else []
        )
        for array, modes in enumerate(noise_modes):
            excess = subtract_noise(annuli.compute_maps(modes), config.noise_power[array])
            noise[run : run + len(batch.values), array] = spectra.compute_vector(excess)
        for lightcone in source.iter_lightcones(batch):
            if mismatch := config.describe_grid_mismatch(lightcone):
                raise EorlabError(
                    f"{mismatch} like the first lightcone. All lightcones must have the same grid and band."
                )
            signal_modes = annuli.extract_sky_modes(lightcone.usable_values("A campaign"))
            signal[run] = spectra.compute_vector(annuli.compute_maps(signal_modes))
            for array, modes in enumerate(noise_modes):
                cross[run, array] = spectra.compute_vector(annuli.compute_maps(signal_modes, modes))
            for case, preprocessor in config.preprocessors.items():
                seed = zlib.crc32(signal[run].tobytes())  # independent noise for rows with the same density field
                chunks = preprocessor.build_chunks(
                    preprocessor.observe_modes(preprocessor.compute_sky_modes(lightcone.brightness_temp), seed)
                )
                for name, features in measure_summaries(config.summaries, chunks).items():
                    summaries[name, case].append(features)
            run += 1
    extra_variables: dict[str, tuple[tuple[str, ...], np.ndarray]] = {
        f"{name}, {case}": (("run", "stretch", f"features of {name}, {case}"), np.array(rows))
        for (name, case), rows in summaries.items()
    }
    if config.derived:
        extra_variables["derived"] = ("run", "quantity"), np.array([batch.derived for batch in batches])
    return xr.Dataset(
        {
            "signal": (("run", "bin"), signal, POWER_UNITS),
            "cross": (("run", "array", "bin"), cross, POWER_UNITS),
            "noise": (("run", "array", "bin"), noise, POWER_UNITS),
            "point": (("run", "parameter"), np.concatenate([batch.values for batch in batches])),
            "seed": ("run", [batch.seed for batch in batches for _ in batch.values]),
            "mock": ("run", [batch.mock for batch in batches for _ in batch.values]),
            **extra_variables,
        }
    )
