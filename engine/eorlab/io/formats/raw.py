"""Headerless arrays. This is also the fallback reader for a file of unrecognised format."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from eorlab.errors import EorlabError
from eorlab.io.flat_binary import add_order_note, validate_shape, wrap_flat_array
from eorlab.io.grid import find_missing_settings
from eorlab.io.safety.limits import describe_shape
from eorlab.io.settings import LoadSettings, MissingSettings
from eorlab.io.source import CubeSource

_UNSUPPORTED_SIGNATURES = {
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff\xe0": "a JPEG image",
    b"%PDF": "a PDF document",
    b"CDF\x01": "a netCDF-3 file",
    b"CDF\x02": "a netCDF-3 file",
    b"\x80\x04\x95": "a Python pickle, which eorlab never opens",
    b"\x80\x05\x95": "a Python pickle, which eorlab never opens",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x1f\x8b\x08": "compressed with gzip, and is not FITS",
}
_SUFFIX_FORMATS = {".h5": "HDF5", ".hdf5": "HDF5", ".fits": "FITS", ".npy": "NumPy", ".npz": "NumPy"}


@contextmanager
def open_raw(path: Path, settings: LoadSettings) -> Iterator[CubeSource]:
    with path.open("rb") as stream:
        yield add_order_note(path, _build_source(path, stream, settings), settings)


def _build_source(path: Path, stream: IO[bytes], settings: LoadSettings) -> CubeSource:
    if missing := [name for name in ("shape", "dtype") if getattr(settings, name) is None]:
        _reject_unsupported_file(path, stream)
        missing += find_missing_settings(CubeSource("raw", None, (0, 1, 2)), settings)
        options = ", ".join(f"--{name.replace('_', '-')}" for name in missing)
        raise MissingSettings(
            f"{path.name} has no recognised header.",
            f"If it is a raw array, give {options}; "
            "if it is a LoReLi II lightcone, give `format='loreli'` and `cell_size`.",
            missing,
        )
    try:
        dtype = np.dtype(settings.dtype)
    except TypeError, ValueError, SyntaxError:
        raise EorlabError(f"dtype must be a NumPy type such as float32 or '>f4'; got {settings.dtype!r}.") from None
    shape, size = validate_shape(settings), path.stat().st_size
    expected_bytes = math.prod(shape) * dtype.itemsize
    stream.seek(0)
    is_fortran_record = (
        size == expected_bytes + 8 and expected_bytes in np.frombuffer(stream.read(4) * 2, "<u4, >u4").item()
    )
    if size != expected_bytes and not is_fortran_record:
        raise EorlabError(
            f"{path.name} has {size} bytes, and {describe_shape(shape)} values of {dtype} take {expected_bytes}. "
            "Check `shape` and `dtype`, and that the file is not truncated."
        )
    return wrap_flat_array(path, "raw binary", stream, 4 * is_fortran_record, shape, dtype, settings)


def _reject_unsupported_file(path: Path, stream: IO[bytes]) -> None:
    stream.seek(0)
    prefix = stream.read(512)
    description = next(
        (description for signature, description in _UNSUPPORTED_SIGNATURES.items() if prefix.startswith(signature)),
        None,
    )
    if description is None and re.fullmatch(rb"(\xef\xbb\xbf)?[\t\n\r -~]+", prefix):
        description = (
            "a Git LFS pointer, not the file itself" if prefix.startswith(b"version https://git-lfs") else "text"
        )
    if description is None and path.suffix.lower() in _SUFFIX_FORMATS:
        description = f"damaged, or is not the {_SUFFIX_FORMATS[path.suffix.lower()]} file that its suffix indicates"
    if description:
        raise EorlabError(f"{path.name} is {description}. Give a lightcone as HDF5, FITS, .npy, .npz or a raw array.")
