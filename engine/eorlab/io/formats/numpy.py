"""NumPy's .npy and .npz files, read in slabs and never unpickled."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from eorlab.errors import EorlabError
from eorlab.io.cube_attributes import CUBE_NAME, apply_cube_attributes, build_cube_attributes
from eorlab.io.npy_header import wrap_npy_stream
from eorlab.io.safety.limits import MAX_METADATA_BYTES, make_truncation_error
from eorlab.io.settings import LoadSettings
from eorlab.io.source import CubeSource, select_field, wrap_unlabelled_array
from eorlab.lightcone import Lightcone

READ_BYTES = 1 << 20


class _SequentialZipMember:
    """A zip member that seeks by reading, because zipfile stops verifying the CRC after a real seek."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.read = stream, stream.read

    def seek(self, offset: int) -> None:
        if offset < self._stream.tell():
            while self.read(READ_BYTES):  # Reading to the end verifies the checksum.
                pass
            self._stream.seek(offset)
        while (remaining := offset - self._stream.tell()) > 0 and self.read(min(remaining, READ_BYTES)):
            pass


@contextmanager
def open_npy(path: Path, settings: LoadSettings) -> Iterator[CubeSource]:
    with path.open("rb") as stream:
        yield _build_source(path, "NumPy .npy", stream, path.stat().st_size, settings)


@contextmanager
def open_npz(path: Path, settings: LoadSettings) -> Iterator[CubeSource]:
    if not zipfile.is_zipfile(path):
        raise make_truncation_error(path.name)
    with zipfile.ZipFile(path) as archive:
        members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
        if not members:
            raise EorlabError(f"{path.name} is a zip file with no .npy member. Extract it, and give one file.")
        # zipfile decompresses other methods without a memory bound, and NumPy never writes them.
        if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in members.values()):
            raise EorlabError(f"{path.name} uses a compression method other than deflate. Save it with numpy.savez.")
        arrays = {}
        for name, info in members.items():
            with archive.open(info) as stream:
                arrays[name] = wrap_npy_stream(stream, path.name)[0]

        def find_entry(name: str) -> Any:
            if name not in arrays or arrays[name].dtype.hasobject or arrays[name].nbytes > MAX_METADATA_BYTES:
                return None
            with archive.open(members[name]) as stream:
                return npy.read_array(stream)

        cubes = [name for name, array in arrays.items() if len(array.shape) >= 3 or name == CUBE_NAME]
        field = select_field(
            path, cubes or [max(arrays, key=lambda name: arrays[name].nbytes)], settings.field, CUBE_NAME
        )
        with archive.open(members[field]) as stream:
            source = _build_source(path, "NumPy .npz", stream, members[field].file_size, settings)
            source.array.stream = member = _SequentialZipMember(stream)
            source.opened_field, source.other_fields = field, [name for name in cubes if name != field]
            yield apply_cube_attributes(source, field, find_entry, settings)
            # zipfile verifies the CRC only at the end of the member.
            if stream.tell() > source.array.offset:
                member.seek(members[field].file_size)


def write_npz(lightcone: Lightcone, stream: IO[bytes]) -> None:
    np.savez(
        stream,
        brightness_temp=lightcone.brightness_temp,
        redshifts=lightcone.redshifts,
        unit="mK",
        **build_cube_attributes(lightcone),
    )


def _build_source(path: Path, format_name: str, stream: IO[bytes], size: int, settings: LoadSettings) -> CubeSource:
    array, is_fortran = wrap_npy_stream(stream, path.name)
    source = wrap_unlabelled_array(path, format_name, array, settings, reverse=is_fortran)
    if array.offset + array.nbytes > size:
        raise make_truncation_error(path.name)
    return source
