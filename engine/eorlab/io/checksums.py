"""Checksums of eorlab's HDF5 files.

A trailer after the end of the HDF5 data holds a CRC-32 of the file. It is verified before the HDF5 library parses
anything, because some corrupt structures make that library hang or crash. HDF5 readers ignore the trailer, and an HDF5
writer removes it, so a file that was edited deliberately loads like an older file without a trailer.
"""

import struct
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from eorlab.errors import EorlabError
from eorlab.io.safety.limits import make_truncation_error

_TRAILER_MAGIC = b"EORLAB-CRC32"
# The magic, the start and stop offsets of the bytes that are excluded, and the CRC-32 of the other bytes.
_TRAILER = struct.Struct(f"<{len(_TRAILER_MAGIC)}sQQI")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# By superblock version, the offset of the end-of-file address when addresses have 8 bytes.
_END_ADDRESS_OFFSETS = {0: 40, 1: 44, 2: 28, 3: 28}
_BLOCK_BYTES = 1 << 20


def write_with_trailer(path: Path, image: memoryview, excluded: range = range(0)) -> None:
    """Write an HDF5 file `image` and its trailer. The bytes in `excluded` must have checksums of their own."""
    checksum = zlib.crc32(image[excluded.stop :], zlib.crc32(image[: excluded.start]))
    with path.open("wb") as stream:
        stream.write(image)
        stream.write(_TRAILER.pack(_TRAILER_MAGIC, excluded.start, excluded.stop, checksum))


def verify_trailer(path: Path) -> None:
    """Raise `EorlabError` if the file or its trailer is corrupt. A file without a trailer passes."""
    size = path.stat().st_size - _TRAILER.size
    if size <= 0:
        return
    with path.open("rb") as stream:
        stream.seek(size)
        magic, start, stop, expected = _TRAILER.unpack(stream.read())
        if magic == _TRAILER_MAGIC:
            if start <= stop <= size and _compute_crc(stream, [range(start), range(stop, size)]) == expected:
                return
        elif (end_address := _read_end_address(stream)) != size:
            if end_address is not None and size < end_address < size + _TRAILER.size:
                stream.seek(end_address)
                if _TRAILER_MAGIC.startswith(stream.read(len(_TRAILER_MAGIC))):
                    raise make_truncation_error(path.name)
            return
    raise EorlabError(
        f"{path} is damaged: its bytes do not match its checksum. Restore a copy, or delete it and create it again."
    )


def compute_row_checksums(cube: np.ndarray) -> np.ndarray:
    """Sum the values' bits along y, so that part of a cube can be verified. Fletcher-32 triples the load time."""
    return cube.astype(np.float32, copy=False).view(np.uint32).sum(1, np.uint32)


def _compute_crc(stream: IO[bytes], spans: list[range]) -> int:
    checksum = 0
    for span in spans:
        stream.seek(span.start)
        for offset in span[::_BLOCK_BYTES]:
            checksum = zlib.crc32(stream.read(min(_BLOCK_BYTES, span.stop - offset)), checksum)
    return checksum


def _read_end_address(stream: IO[bytes]) -> int | None:
    """Return the offset at which the superblock says that the HDF5 data end, or None without a superblock."""
    stream.seek(0)
    superblock = stream.read(64)
    if len(superblock) < 64 or not superblock.startswith(_HDF5_SIGNATURE):
        return None
    offset = _END_ADDRESS_OFFSETS.get(superblock[len(_HDF5_SIGNATURE)])
    return None if offset is None else int.from_bytes(superblock[offset : offset + 8], "little")
