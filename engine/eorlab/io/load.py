"""Open a lightcone from any supported file."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from eorlab.errors import EorlabError
from eorlab.io.flat_binary import read_size_header
from eorlab.io.formats.hdf5 import open_hdf5
from eorlab.io.formats.loreli import LORELI_NAME, open_loreli
from eorlab.io.formats.numpy import open_npy, open_npz
from eorlab.io.formats.raw import open_raw
from eorlab.io.formats.reionyuga import REIONYUGA_NAME, open_reionyuga
from eorlab.io.formats.tools21cm import open_cbin
from eorlab.io.safety.limits import make_truncation_error
from eorlab.io.selection import Selection
from eorlab.io.settings import LoadSettings
from eorlab.io.source import CubeSource
from eorlab.io.storage import PathLike, expand_user, validate_input_file
from eorlab.lightcone import Lightcone
from eorlab_assets import DEMO_LIGHTCONE

SUFFIXES = (".h5", ".hdf5", ".hdf", ".npz", ".npy", ".fits", ".fit", ".fits.gz", ".fz", ".cbin", ".dat", ".bin", ".raw")

type Reader = Callable[[Path, LoadSettings], AbstractContextManager[CubeSource]]
# Readers of the formats without a signature, keyed by the value of --format.
NAMED_READERS: dict[str, Reader] = {
    "raw": open_raw,
    "cbin": open_cbin,
    "loreli": open_loreli,
    "reionyuga": open_reionyuga,
}


def load(path: PathLike, **options: Any) -> Lightcone:
    """Read a lightcone from a file. Values that the file lacks must be given as options; none is guessed.

    Parameters
    ----------
    path
        HDF5 (eorlab's, 21cmFAST's or any other), FITS, .npz, .npy, or flat binary (tools21cm, ReionYuga, LoReLi II or
        raw).
    **options
        Selection: ``field``, ``z_range=(low, high)``, ``crop=(nx, ny)``, ``downsample``. Values that the file may
        lack: ``cell_size`` in comoving Mpc, ``unit``, and ``redshifts``, or ``redshift`` for a box.
        `eorlab.io.settings.LoadSettings` lists them all.

    Returns
    -------
    Lightcone
        In mK and comoving Mpc. Its ``notes`` list what the reader assumed or excluded.

    Examples
    --------
    >>> np.save("box.npy", np.ones((8, 8, 8)))
    >>> eorlab.load("box.npy", cell_size=2.0, redshift=8.0, unit="mK").shape
    (8, 8, 8)
    """
    with open_selection(path, LoadSettings(**options)) as selection:
        return selection.to_lightcone()


def demo() -> Lightcone:
    """Load the demo lightcone, simulated with 21cmFAST and packaged with eorlab.

    Examples
    --------
    >>> eorlab.demo().shape
    (128, 128, 170)
    """
    return load(DEMO_LIGHTCONE)


@contextmanager
def open_selection(path: PathLike, settings: LoadSettings) -> Iterator[Selection]:
    """Yield a `Selection` of `path` with its header parsed and its values not yet read."""
    path = validate_input_file(path)
    try:
        with np.errstate(all="ignore"), _select_reader(path, settings)(path, settings) as source:
            yield Selection(path, source, settings)
    except EorlabError, MemoryError:
        raise
    except EOFError:
        raise make_truncation_error(path.name) from None
    # The underlying parsers raise arbitrary exception types on a corrupt file.
    except Exception as error:
        cause = " ".join(str(error).split())[:160].rstrip(".") or type(error).__name__
        raise EorlabError(f"{path.name} is damaged ({cause}). Copy it or write it again.") from error


def list_lightcone_files(directory: PathLike) -> list[Path]:
    """Return the sorted files in `directory` that have lightcone names. If it is a file, return only that file."""
    directory = expand_user(directory)
    if directory.is_file():
        return [directory]
    if not directory.is_dir():
        raise EorlabError(f"There is no directory {directory}. Check the path.")
    files = [file for file in sorted(directory.glob("[!.]*")) if file.is_file() and has_lightcone_name(file)]
    if not files:
        raise EorlabError(f"There is no lightcone in {directory}. Check the path.")
    return files


def has_lightcone_name(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) or bool(REIONYUGA_NAME.search(path.name))


def _select_reader(path: Path, settings: LoadSettings) -> Reader:
    """Select the reader by `settings.format`, else by the file's signature, else by its name."""
    with path.open("rb") as stream:
        prefix = stream.read(4096)
    if settings.format:
        return NAMED_READERS[settings.format]
    if prefix.startswith(b"\x1f\x8b\x08"):
        prefix = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(prefix, 6)
        prefix = prefix if prefix == b"SIMPLE" else b""
    if prefix.startswith(b"SIMPLE"):
        from eorlab.io.formats.fits.reader import open_fits  # astropy's FITS and WCS are slow to import

        return open_fits
    if prefix.startswith(b"\x93NUMPY"):
        return open_npy
    if prefix.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return open_npz
    if h5py.is_hdf5(path):
        return open_hdf5
    if REIONYUGA_NAME.search(path.name):
        return open_reionyuga
    if path.suffix == ".cbin" or read_size_header(path):
        return open_cbin
    return open_loreli if LORELI_NAME.search(path.name) else open_raw
