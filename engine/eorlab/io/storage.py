"""Atomic writes, path checks and format versioning, common to all files that eorlab writes."""

import errno
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eorlab.errors import EorlabError
from eorlab.version import __version__

PathLike = str | os.PathLike[str]


def expand_user(path: PathLike) -> Path:
    """Expand ~ in `path` to the home directory. `Path.expanduser` fails on a name such as ~draft.h5."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest existing ancestor."""
    return next(ancestor for ancestor in (path, *path.absolute().parents) if os.path.lexists(ancestor))


def check_output_absent(path: PathLike, overwrite: bool) -> None:
    """Raise `EorlabError` if `path` is a directory, or exists and `overwrite` is false. Call it early to fail fast."""
    if expand_user(path).is_dir():
        raise EorlabError(f"{path} is a directory. Give the path of a file.")
    if expand_user(path).exists() and not overwrite:
        raise EorlabError(f"{path} already exists. Choose another name, or replace it (`overwrite`).")


@contextmanager
def write_atomically(path: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary path, which is renamed to `path` once it is complete and synced to disk."""
    path = expand_user(path)
    check_output_absent(path, overwrite)
    temporary_path = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        check_output_absent(path, overwrite)
        temporary_path.replace(path)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        hint = "Free some space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise EorlabError(f"Could not write {path}: {cause}. {hint} another path.") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


@dataclass(frozen=True)
class StoredFormat:
    kind: str
    version: int

    def get_format_attributes(self) -> dict[str, Any]:
        """Return the root attributes that identify a file of this format."""
        return {"eorlab_format": self.kind, "format_version": self.version, "eorlab_version": __version__}

    def check(self, attributes: Mapping[Any, Any], path: PathLike) -> None:
        kind, version = attributes.get("eorlab_format", self.kind), attributes.get("format_version")
        if kind != self.kind or version is None:
            description = f"an eorlab {kind} file" if version is not None else "a file that eorlab did not write"
            raise EorlabError(f"{path} is {description}. Give an eorlab {self.kind} file.")
        if not str(version).isdecimal() or int(version) > self.version:
            raise EorlabError(
                f"{path} has {self.kind} format version {version}, and this eorlab reads up to {self.version}. "
                "Upgrade eorlab to open it."
            )


def validate_input_file(path: PathLike) -> Path:
    """Return the expanded `path`, or raise `EorlabError` unless it is a readable, non-empty file."""
    path = expand_user(path)
    if path.is_dir():
        raise EorlabError(f"{path} is a directory. Give the path of a file.")
    if not path.is_file():
        raise EorlabError(f"There is no file {path}. Check the path.")
    if not os.access(path, os.R_OK):
        raise EorlabError(f"There is no permission to read {path}. Ask its owner for read access.")
    if not path.stat().st_size:
        raise EorlabError(f"{path.name} is empty. Copy or write it again.")
    return path
