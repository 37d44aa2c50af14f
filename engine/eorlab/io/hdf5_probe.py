"""Probe an untrusted HDF5 file in a subprocess, because some corrupt files make the HDF5 library crash or hang."""

import contextlib
import subprocess
import sys
from pathlib import Path

import h5py

from eorlab.errors import EorlabError
from eorlab.io.checksums import verify_trailer
from eorlab.io.formats.hdf5 import open_hdf5
from eorlab.io.safety.hdf5_links import list_contents, open_file
from eorlab.io.settings import LoadSettings

PROBE_TIMEOUT_S = 15


def probe_hdf5_file(path: Path) -> None:
    """Raise `EorlabError` if reading `path` would crash or hang a server. Files other than HDF5 pass unchecked."""
    if not h5py.is_hdf5(path):
        return
    verify_trailer(path)
    try:
        command = [sys.executable, "-P", "-m", __name__, str(path)]
        subprocess.run(command, capture_output=True, timeout=PROBE_TIMEOUT_S, check=True)
    except subprocess.SubprocessError:
        raise EorlabError(f"{path.name} is too badly damaged to open. Copy it or write it again.") from None


def _read_structure(path: str) -> None:
    """Read the attributes and small datasets of `path`. Exceptions are left for the actual reader to report."""
    with contextlib.suppress(Exception), open_hdf5(Path(path), LoadSettings()):
        pass
    with contextlib.suppress(Exception), open_file(Path(path)) as file:
        contents = list_contents(file)
        for node in (*contents.groups.values(), *contents.datasets.values()):
            for name in node.attrs:
                with contextlib.suppress(Exception):
                    node.attrs[name]
        for name in contents.datasets:
            with contextlib.suppress(Exception):
                contents.read_small_dataset(name)


if __name__ == "__main__":
    _read_structure(sys.argv[1])
