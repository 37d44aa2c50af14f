"""Access control for the directory whose files a browser may open."""

import os
from pathlib import Path
from typing import Any

from eorlab.errors import EorlabError
from eorlab.io.hdf5_probe import probe_hdf5_file
from eorlab.io.load import load
from eorlab.io.storage import PathLike
from eorlab.lightcone import Lightcone
from eorlab_dashboard.jobs.cache import RESULT_CACHE

MAX_SUBDIRECTORIES = 300


def load_untrusted(path: Path, **options: Any) -> Lightcone:
    """Probe `path`, then load it. A corrupt HDF5 file can crash the HDF5 library, and with it the server."""
    RESULT_CACHE.call(probe_hdf5_file, path)
    return load(path, **options)


class DataDirectory:
    """The files under `root`, excluding `private`, the directory in which the server stores workspaces."""

    def __init__(self, root: PathLike, private: PathLike | None = None) -> None:
        self.root = Path(os.path.realpath(root))
        self._private = Path(os.path.realpath(private)) if private else None
        if not self.root.is_dir():
            raise EorlabError(f"The data directory {root} does not exist or is not a directory.")

    def resolve(self, name: PathLike) -> Path:
        """Return the path of `name` under `root`. Raise if it resolves outside `root`, also through a symlink."""
        path = self.root / name
        if not self.contains_path(path):
            raise EorlabError(f"{name} lies outside the folder that the app was given. Move it there, or upload it.")
        return path

    def contains_path(self, path: Path) -> bool:
        if "\0" in str(path):
            return False
        real_path = Path(os.path.realpath(path))
        return real_path.is_relative_to(self.root) and not (self._private and real_path.is_relative_to(self._private))

    def list_files(self, name: PathLike = ".") -> list[Path]:
        return [path for path in self._list_entries(self.resolve(name)) if path.info.is_file()]

    def list_subdirectories(self) -> list[str]:
        """Return up to `MAX_SUBDIRECTORIES` relative paths, found breadth first and including "."."""
        directories = [self.root]
        for parent in directories:
            if (
                len(directories) < MAX_SUBDIRECTORIES
                and os.access(parent, os.R_OK | os.X_OK)
                and not parent.is_symlink()
            ):
                directories += [
                    path for path in self._list_entries(parent) if path.info.is_dir() and path.name != "__pycache__"
                ]
        return sorted(str(path.relative_to(self.root)) for path in directories[:MAX_SUBDIRECTORIES])

    def _list_entries(self, directory: Path) -> list[Path]:
        """List `directory`, excluding hidden files and symlinks that resolve outside `root`."""
        visible_paths = [
            path for path in directory.iterdir() if not path.name.startswith(".") and path != self._private
        ]
        return sorted(path for path in visible_paths if not path.info.is_symlink() or self.contains_path(path))
