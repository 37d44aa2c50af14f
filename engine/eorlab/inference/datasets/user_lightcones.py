"""A campaign over user-supplied lightcones, listed in a table of their parameters."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from eorlab.errors import EorlabError
from eorlab.inference.datasets.simulations import CAMPAIGN_SEED_OFFSET, SEEDS_PER_RUN, Batch, group_batches
from eorlab.inference.prior import Prior
from eorlab.io.load import load
from eorlab.io.settings import LoadSettings
from eorlab.io.storage import PathLike, expand_user
from eorlab.io.tables.reader import read_table
from eorlab.io.tables.table import Table
from eorlab.lightcone import Lightcone
from eorlab.telescope.observation import check_not_synthesised_observation

MIN_POINTS = 12
FILES_PER_TASK = 10
# Names of row-index columns, which are not parameters.
_COUNTER_COLUMN_PATTERN = re.compile(
    r"id|index|row|run|no|number|column_\d+|unnamed_\d+|(run|sim|simulation|model)_?(id|number|no)"
)
# Names that the chain file and `infer --json` already use.
RESERVED_NAMES = ("chain", "draw", "diagnostics", "settings")


class OwnLightcones:
    """Describe a campaign over your own lightcones, for `run_campaign`.

    Each row of the table names a `file` in `folder` and gives its parameters.
    Rows with identical parameters are realisations, from which the covariance is estimated. All rows count as
    realisations if a `seed` column has no duplicate values.

    Parameters
    ----------
    folder
        The directory of the lightcones, which must be noise-free and on one grid.
    table
        A CSV file, or any other table that eorlab reads.
    parameters
        The columns to infer. By default, every non-constant numeric column.
    loading
        The settings for loading each lightcone.
    derived
        Columns that are functions of the parameters, such as a neutral fraction. Summaries infer them too.

    Examples
    --------
    >>> source = eorlab.OwnLightcones("runs", "runs/parameters.csv", derived=["xhi"])  # doctest: +SKIP
    """

    def __init__(
        self,
        folder: PathLike,
        table: PathLike,
        parameters: Sequence[str] | None = None,
        loading: LoadSettings | None = None,
        derived: Sequence[str] = (),
    ) -> None:
        self._directory, self._load_settings, rows = expand_user(folder), loading or LoadSettings(), read_table(table)
        file_column = rows.find("file", "filename", "path", "lightcone", "name")
        if file_column is None:
            raise EorlabError(f"{rows.source} has no column named file. Add one, with each lightcone's file name.")
        seed_column = rows.find("seed", "random_seed")
        derived_columns = _select_parameter_columns(rows, derived, ()) if derived else []
        columns = _select_parameter_columns(rows, parameters, (file_column, seed_column, *derived_columns))
        if duplicates := [name for name in columns if name in derived_columns]:
            raise EorlabError(f"{duplicates[0]!r} is given as a parameter and as derived. Choose one.")
        order = np.argsort(rows.get_cells(file_column))
        self._files = [rows.get_cells(file_column)[row] for row in order]
        self._check_files(rows, order)
        values = np.column_stack([rows.parse_column(column) for column in columns + derived_columns])[order]
        labels = tuple(
            f"{name} [{rows.get_unit(name)}]" if rows.get_unit(name) else name for name in columns + derived_columns
        )
        ranges = Prior(tuple(map(_to_identifier, columns + derived_columns)), labels, values.min(0), values.max(0))
        self._values, self._derived = np.hsplit(values, [len(columns)])
        self.prior = ranges.select(slice(len(columns)))
        self.derived = ranges.select(slice(len(columns), None)) if derived_columns else None

        _, point, repeats = np.unique(self._values, axis=0, return_inverse=True, return_counts=True)
        if len(repeats) < MIN_POINTS:
            raise EorlabError(
                f"{rows.source} has {len(repeats)} different sets of parameters. An emulator needs at least "
                f"{MIN_POINTS}, and some hundreds to be accurate."
            )
        seeds = rows.parse_column(seed_column)[order] if seed_column else None
        is_independent = seeds is not None and len(set(seeds)) == len(seeds)
        self._is_mock = (repeats[point] > 1) | is_independent
        self._seeds = np.arange(len(order)) if seeds is None else np.unique(seeds, return_inverse=True)[1]
        if len(set(self._seeds[self._is_mock])) < MIN_POINTS:
            raise EorlabError(
                f"{rows.source} has too few independent realisations to estimate the covariance. "
                f"Add at least {MIN_POINTS} realisations of one model, or a seed column if all seeds are distinct."
            )

    @property
    def identity(self) -> dict[str, object]:
        file_stats = [
            (name, (status := (self._directory / name).stat()).st_size, status.st_mtime_ns) for name in self._files
        ]
        table = self._values.tobytes() + self._seeds.tobytes() + self._is_mock.tobytes() + self._derived.tobytes()
        return {
            "parameters": self.prior.names,
            "table": hashlib.sha256(table).hexdigest()[:16],
            "lightcones": hashlib.sha256(repr(file_stats).encode()).hexdigest()[:16],
            "loading": self._load_settings.as_dict(),
        }

    @property
    def runs(self) -> int:
        return len(self._files)

    @property
    def bytes_per_task(self) -> float:
        return 10 * self._load_lightcone(self._files[0]).brightness_temp.nbytes + 3e8

    def build_tasks(self, seed: int) -> list[list[Batch]]:
        first_seed = CAMPAIGN_SEED_OFFSET + seed * SEEDS_PER_RUN
        rows = zip(self._seeds, self._values, self._is_mock, self._files, self._derived, strict=True)
        batches = [
            Batch(first_seed + int(seed_index), values[None], bool(mock), (name,), tuple(derived))
            for seed_index, values, mock, name, derived in rows
        ]
        return group_batches(batches, FILES_PER_TASK)

    def iter_lightcones(self, batch: Batch) -> Iterator[Lightcone]:
        return (self._trim_to_band(self._load_lightcone(name)) for name in batch.files)

    def _trim_to_band(self, lightcone: Lightcone) -> Lightcone:
        """Drop the end channels that are flagged in the first lightcone; 21cmFAST 3 leaves one in every run."""
        unflagged = self._unflagged_channels
        if lightcone.shape[2] != len(unflagged) or unflagged.all():
            return lightcone
        return lightcone.between(*lightcone.redshifts[unflagged][[0, -1]])

    @cached_property
    def _unflagged_channels(self) -> np.ndarray:
        first_lightcone = self._load_lightcone(self._files[0])
        return np.isin(first_lightcone.redshifts, first_lightcone.trimmed.redshifts)

    def _load_lightcone(self, name: str) -> Lightcone:
        lightcone = load(self._directory / name, **self._load_settings.as_dict())
        check_not_synthesised_observation(lightcone)
        if "observation" in lightcone.metadata:
            raise EorlabError(f"{lightcone.name} is a mock observation. Give the simulations without noise.")
        return lightcone

    def _check_files(self, rows: Table, order: np.ndarray) -> None:
        counts = Counter(self._files)
        for name, row in zip(self._files, order, strict=True):
            location = f"Line {rows.lines[row]} of {rows.source} names {name!r}"
            if not (self._directory / name).is_file():
                raise EorlabError(f"{location}, which is not a file in {self._directory}. Check both paths.")
            if counts[name] > 1:
                raise EorlabError(f"{location}, as another line does. List each lightcone once.")


def _select_parameter_columns(
    rows: Table, requested: Sequence[str] | None, excluded: tuple[str | None, ...]
) -> list[str]:
    """Return the `requested` columns, or else all non-constant numeric ones except row indices and `excluded`."""
    if requested is None:
        candidates = [name for name in rows.numeric_names if name not in excluded]
        columns = [
            n
            for n in candidates
            if not _COUNTER_COLUMN_PATTERN.fullmatch(_to_identifier(n)) and np.ptp(rows.parse_column(n)) > 0
        ]
    else:
        columns = [rows.find(name) or name for name in requested]
    if not columns:
        raise EorlabError(f"{rows.source} has no non-constant numeric column. Add one for each parameter.")
    names = [_to_identifier(column) for column in columns]
    for column, name in zip(columns, names, strict=True):
        if np.ptp(rows.parse_column(column)) == 0:
            raise EorlabError(f"{column!r} is the same on every line of {rows.source}. Leave it out of the parameters.")
        if not name or name in RESERVED_NAMES or names.count(name) > 1:
            raise EorlabError(
                f"A parameter cannot be called {column!r}: it is empty, reserved or duplicated. Rename that column."
            )
    return columns


def _to_identifier(column: str) -> str:
    return re.sub(r"\W+", "_", column.lower()).strip("_")
