"""Parse the header of a .npy array, for lightcones and redshift lists."""

from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from eorlab.errors import EorlabError
from eorlab.io.safety.limits import MAX_METADATA_BYTES
from eorlab.io.source import StreamedArray


def wrap_npy_stream(stream: IO[bytes], name: str) -> tuple[StreamedArray, bool]:
    major, _ = npy.read_magic(stream)
    if major > 1:
        # NumPy reads a header of any length before it checks that length.
        if int.from_bytes(stream.read(4), "little") > MAX_METADATA_BYTES:
            raise EorlabError(f"The header of {name} is damaged. Save the array again.")
        stream.seek(npy.MAGIC_LEN)
    shape, is_fortran, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
    return StreamedArray(stream, stream.tell(), shape[::-1] if is_fortran else shape, dtype, name), is_fortran


def read_small_npy(path: Path) -> np.ndarray:
    with path.open("rb") as stream:
        array = wrap_npy_stream(stream, path.name)[0]
    if array.dtype.hasobject or array.nbytes > MAX_METADATA_BYTES:
        raise EorlabError(f"{path.name} is not a short list of numbers. Save it as a 1D array.")
    return np.load(path)
