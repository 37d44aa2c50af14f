"""A campaign that calls a user-supplied Python function for each lightcone."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import scipy  # loads its slow stats module on first use

from eorlab.errors import EorlabError
from eorlab.inference.datasets.simulations import Batch, group_batches
from eorlab.inference.datasets.user_lightcones import FILES_PER_TASK, MIN_POINTS, RESERVED_NAMES
from eorlab.inference.prior import Prior, Range
from eorlab.lightcone import Lightcone
from eorlab.telescope.observation import check_not_synthesised_observation


class OwnSimulator:
    """Describe a campaign of your own simulator: a Latin hypercube, with a new seed at each point.

    Parameters
    ----------
    function
        Called with `seed` and each parameter by name, it returns a noise-free `Lightcone`, always on one grid.
        A resumed campaign identifies it only by its qualified name.
    ranges
        The lower and upper end of each parameter's uniform prior.
    points
        The number of lightcones to simulate.

    Examples
    --------
    >>> def mine(seed, zeta):
    ...     return eorlab.simulate(cells=16, n_ion=zeta, seed=seed)
    >>> eorlab.OwnSimulator(mine, {"zeta": (15, 30)}, points=100).prior.names
    ('zeta',)
    """

    derived = None

    def __init__(self, function: Callable[..., Lightcone], ranges: Mapping[str, Range], points: int = 500) -> None:
        if not ranges or points < MIN_POINTS:
            raise EorlabError(f"Give the range of at least one parameter (`ranges`), and {MIN_POINTS} points or more.")
        for name, (low, high) in ranges.items():
            if not name.isidentifier() or name in ("seed", *RESERVED_NAMES):
                raise EorlabError(f"A parameter cannot be called {name!r}. Rename that argument of the function.")
            if not -np.inf < low < high < np.inf:
                raise EorlabError(f"ranges[{name!r}] must be finite with low < high; got ({low}, {high}).")
        self._function, self.runs = function, points
        self.prior = Prior(tuple(ranges), tuple(ranges), *np.array(list(ranges.values()), float).T)

    @property
    def identity(self) -> dict[str, object]:
        ranges = dict(zip(self.prior.names, np.column_stack([self.prior.low, self.prior.high]), strict=True))
        name = getattr(self._function, "__qualname__", type(self._function).__name__)
        return {"simulator": name, "ranges": ranges, "runs": self.runs}

    @property
    def bytes_per_task(self) -> float:
        return 50 * next(self.iter_lightcones(self.build_tasks(0)[0][0])).brightness_temp.nbytes + 3e8

    def build_tasks(self, seed: int) -> list[list[Batch]]:
        points = self.prior.from_unit_cube(
            scipy.stats.qmc.LatinHypercube(len(self.prior.names), seed=seed).random(self.runs)
        )
        # Many codes take only a 32-bit seed.
        seeds = np.random.default_rng(seed).choice(2**31 - 1, self.runs, replace=False)
        batches = [Batch(int(run_seed), values[None], True) for run_seed, values in zip(seeds, points, strict=True)]
        return group_batches(batches, FILES_PER_TASK)

    def iter_lightcones(self, batch: Batch) -> Iterator[Lightcone]:
        for values in batch.values:
            arguments = {"seed": batch.seed, **dict(zip(self.prior.names, values.tolist(), strict=True))}
            try:
                lightcone = self._function(**arguments)
            except Exception as error:
                raise EorlabError(f"The simulator failed at {arguments}: {error!r}. Fix it and run again.") from error
            if not isinstance(lightcone, Lightcone) or "observation" in lightcone.metadata:
                raise EorlabError("The simulator must return an eorlab.Lightcone, without noise.")
            check_not_synthesised_observation(lightcone)
            yield lightcone
