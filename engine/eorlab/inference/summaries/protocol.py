"""The interface of a summary, and the joining of several. Each module in `kinds` defines one."""

import pkgutil
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from eorlab.errors import EorlabError
from eorlab.inference.summaries import kinds

# The command line imports this module for its help text, so NumPy is imported lazily.
if TYPE_CHECKING:
    import numpy as np

    from eorlab.inference.summaries.chunked_cube import ChunkedCube

# The spectra that an emulator predicts. They are quadratic, so one campaign serves any number of hours.
SPECTRA = {
    "eps": "ePS",
    "sps": "sPS",
    "cps": "cPS",
    "eps-multipoles": "ePS with multipoles",
    "eps-wedge": "ePS outside the wedge",
}
# The most accurate choice on lightcones from 21cmFAST.
DEFAULT_STATISTIC = "moments+power+shapes"


class Summary(Protocol):
    """A module in `kinds`. It needs no noise model, since mocks and data are measured identically."""

    def measure(self, chunks: ChunkedCube) -> np.ndarray:
        """Return finite features of `chunks`, over (chunk, feature). Use the logarithm of any that spans decades.

        A row must depend only on its own chunk, since `chunks` may hold those of several mocks.
        """


def list_summary_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(kinds.__path__)]


def split_statistic(statistic: str) -> tuple[str, ...]:
    """Return the sorted names of the summaries in a `statistic` such as ``power+moments``."""
    parts = sorted({part.strip().lower() for part in statistic.split("+")})
    if unknown := [part for part in parts if part not in list_summary_names()]:
        raise EorlabError(
            f"There is no summary {unknown[0]!r}. Choose from {', '.join(list_summary_names())}, alone or joined by +, "
            f"or one spectrum: {', '.join(SPECTRA)}."
        )
    return tuple(parts)


def normalise_statistic_name(statistic: str) -> str:
    """Return `statistic` in lower case, with any joined summaries sorted."""
    name = statistic.strip().lower()
    return name if name in SPECTRA else "+".join(split_statistic(name))


def get_statistic_label(statistic: str) -> str:
    return SPECTRA.get(statistic, statistic.replace("+", " + "))


def measure_summaries(names: Iterable[str], chunks: ChunkedCube) -> dict[str, np.ndarray]:
    summaries = {name: cast(Summary, import_module(f"{kinds.__name__}.{name}")) for name in names}
    return {name: summary.measure(chunks).astype("float32") for name, summary in summaries.items()}


def measure_features(statistic: str, chunks: ChunkedCube) -> np.ndarray:
    import numpy as np

    return np.concatenate(list(measure_summaries(split_statistic(statistic), chunks).values()), 1)
