"""Validate all output paths of a command before it starts computing."""

import os
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path

from eorlab.errors import EorlabError
from eorlab.io.storage import PathLike, check_output_absent, expand_user, find_existing_ancestor
from eorlab.settings import Settings


def check_destinations(
    files: Iterable[PathLike | None] = (),
    *,
    directories: Iterable[PathLike | None] = (),
    inputs: Iterable[PathLike | Settings | None] = (),
    overwrite: bool = False,
) -> None:
    """Raise `EorlabError` if an output would overwrite an input or another output, or is not writable.

    `files` and `directories` are the outputs. `inputs` are paths, or `Settings` whose values name files, such as a
    redshift table. `overwrite` allows replacing existing files, but never an input. Links and equivalent paths are
    resolved before comparison, and `None` entries (omitted options) are ignored.

    Examples
    --------
    >>> from eorlab.io.safety.destinations import check_destinations
    >>> check_destinations(["tables/eps.csv", "tables/../tables/eps.csv"])
    Traceback (most recent call last):
    eorlab.errors.EorlabError: tables/../tables/eps.csv would be written twice. Give each output a distinct path.
    """
    files, directories = _expand_paths(files), _expand_paths(directories)
    input_files = list(_iter_input_files(inputs))
    for path in files:
        if path.exists() and any(path.samefile(source) for source in input_files):
            raise EorlabError(f"{path} is an input, and the output would overwrite it. Choose another path.")
    for first, second in combinations(files, 2):
        if _normalise_path(first) == _normalise_path(second):
            raise EorlabError(f"{second} would be written twice. Give each output a distinct path.")
    required_directories = {_normalise_path(directory) for directory in directories} | {
        parent for path in (*files, *directories) for parent in _normalise_path(path).parents
    }
    for path in files:
        if _normalise_path(path) in required_directories:
            raise EorlabError(f"{path} would be both a file and a directory. Give each output a distinct path.")
        _check_writable(path.parent, path)
        check_output_absent(path, overwrite)
    for directory in directories:
        _check_writable(directory, directory)


def _expand_paths(paths: Iterable[PathLike | None]) -> list[Path]:
    return [expand_user(path) for path in paths if path is not None]


def _iter_input_files(inputs: Iterable[PathLike | Settings | None]) -> Iterator[Path]:
    for item in inputs:
        values = item.as_dict().values() if isinstance(item, Settings) else [item]
        yield from filter(
            os.path.isfile, _expand_paths(value for value in values if isinstance(value, str | os.PathLike))
        )


def _normalise_path(path: Path) -> Path:
    """Resolve links in `path` and fold its case, which the file systems of macOS and Windows ignore."""
    return Path(os.path.realpath(path).casefold())


def _check_writable(directory: Path, output: Path) -> None:
    nearest = find_existing_ancestor(directory)
    if not nearest.is_dir():
        raise EorlabError(f"Cannot write {output}: {nearest} is a file, not a directory. Choose another path.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise EorlabError(f"There is no permission to write in {nearest}. Choose another directory for {output.name}.")
