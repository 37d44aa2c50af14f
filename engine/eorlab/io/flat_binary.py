"""Helpers for flat binary formats: an array in C or Fortran order, optionally after a header of three sizes."""

import math
from itertools import product
from pathlib import Path
from typing import IO, Any

import numpy as np

from eorlab.errors import EorlabError
from eorlab.io.safety.limits import MAX_AXIS_LENGTH
from eorlab.io.settings import LoadSettings
from eorlab.io.source import CubeSource, StreamedArray, wrap_unlabelled_array


def read_size_header(path: Path) -> tuple[int, list[int], str] | None:
    """Return the data offset, shape and dtype if three leading integers account for the file size, or else None."""
    with path.open("rb") as stream:
        prefix, size = stream.read(20), path.stat().st_size
    # Fortran writes a 4-byte length marker before and after each record.
    for endian, item_bytes, marker_bytes in product("<>", (4, 8), (0, 4)):
        if size > 20:
            shape = np.frombuffer(prefix, f"{endian}i4", 3, marker_bytes).tolist()
            if min(shape) > 0 and 12 + 4 * marker_bytes + item_bytes * math.prod(shape) == size:
                return 12 + 3 * marker_bytes, shape, f"{endian}f{item_bytes}"
    return None


def wrap_array_with_header(path: Path, format_name: str, stream: IO[bytes], settings: LoadSettings) -> CubeSource:
    """Wrap the array in `stream`, whose header is its three sizes."""
    if (header := read_size_header(path)) is None:
        raise EorlabError(
            f"The size of {path.name} does not match the shape in its first three integers, so it is truncated "
            "or has no header. Copy it again, or open it with `format='raw'`."
        )
    return wrap_flat_array(path, format_name, stream, *header, settings)


def wrap_flat_array(
    path: Path, format_name: str, stream: IO[bytes], offset: int, shape: Any, dtype: Any, settings: LoadSettings
) -> CubeSource:
    """Wrap the array of `shape` and `dtype` that starts `offset` bytes into `stream`."""
    is_fortran = settings.order == "F"
    array = StreamedArray(stream, offset, shape[::-1] if is_fortran else shape, dtype, path.name)
    return wrap_unlabelled_array(path, format_name, array, settings, reverse=is_fortran)


def add_order_note(path: Path, source: CubeSource, settings: LoadSettings) -> CubeSource:
    """Add a note to `source` if `settings.order` is unset, for formats that occur in both C and Fortran order."""
    if settings.order is None:
        source.notes.append(f"{path.name} is read in C order. If Fortran wrote it, add `order='F'`.")
    return source


def validate_shape(settings: LoadSettings) -> tuple[int, ...]:
    if not all(isinstance(length, int | np.integer) and 1 <= length <= MAX_AXIS_LENGTH for length in settings.shape):
        raise EorlabError(f"shape must be three integers from 2 to {MAX_AXIS_LENGTH}; got {settings.shape}.")
    return tuple(map(int, settings.shape))
