"""The simulations of the published comparison of spectra, as the source of a campaign."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.stats import qmc

from eorlab.inference.datasets.simulations import CAMPAIGN_SEED_OFFSET, SEEDS_PER_RUN, Batch, Simulations, group_batches
from eorlab.inference.prior import Prior
from eorlab.inference.settings import DesignSettings
from eorlab.lightcone import Lightcone
from eorlab.runtime.devices import choose_device
from eorlab.simulation.model import Universe, estimate_simulation_bytes
from eorlab.simulation.settings import MODEL, PARAMETERS, ModelSettings
from eorlab.simulation.volume import Volume

FIDUCIAL = ModelSettings(collapse="haloes", velocities="shift")
FIDUCIAL_VALUES = np.array([getattr(FIDUCIAL, name) for name in PARAMETERS])
POINTS_PER_TASK = 50
REALISATIONS_PER_TASK = 3


@dataclass(frozen=True)
class HaloSimulations:
    """A Latin hypercube of `points` on one density field in `volume`, and `realisations` of the fiducial model.

    The first realisation has the same density field. The ionisation runs on `device`, which each worker resolves.
    """

    volume: Volume
    points: int
    realisations: int
    device: str
    derived = None

    @property
    def prior(self) -> Prior:
        return Simulations(DesignSettings()).prior

    @property
    def identity(self) -> dict[str, object]:
        return {"simulator": f"{MODEL}, haloes", "shape": self.volume.shape, "runs": self.runs}

    @property
    def runs(self) -> int:
        return self.points + self.realisations

    @property
    def bytes_per_task(self) -> float:
        return 2 * estimate_simulation_bytes(self.volume) + 6e8

    def build_tasks(self, seed: int) -> list[list[Batch]]:
        first_seed = CAMPAIGN_SEED_OFFSET + seed * SEEDS_PER_RUN
        points = self.prior.from_unit_cube(qmc.LatinHypercube(len(PARAMETERS), seed=seed).random(self.points))
        design = [
            [Batch(first_seed, points[start : start + POINTS_PER_TASK], False)]
            for start in range(0, self.points, POINTS_PER_TASK)
        ]
        mocks = [Batch(first_seed + index, FIDUCIAL_VALUES[None], True) for index in range(self.realisations)]
        return design + group_batches(mocks, REALISATIONS_PER_TASK)

    def iter_lightcones(self, batch: Batch) -> Iterator[Lightcone]:
        universe = Universe(self.volume, batch.seed)
        for values in batch.values:
            yield self.simulate_lightcone(universe, FIDUCIAL.replace(**dict(zip(PARAMETERS, values, strict=True))))

    def simulate_lightcone(self, universe: Universe, model: ModelSettings = FIDUCIAL) -> Lightcone:
        universe.haloes.device = choose_device(self.device)
        return universe.lightcone(model)
