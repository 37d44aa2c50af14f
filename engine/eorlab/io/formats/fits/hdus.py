"""Locate the header-data units (HDUs) of a plain or gzipped FITS file without reading their data.

astropy decompresses an entire gzipped file, and reads a header of any length, before a size limit can be checked.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from astropy.io import fits

from eorlab.errors import EorlabError
from eorlab.io.safety.limits import MAX_METADATA_BYTES, check_expansion, make_truncation_error

BLOCK_BYTES = 2880
CARD_BYTES = 80
MAX_HDUS = 1000


@dataclass(frozen=True)
class HDU:
    index: int
    header: fits.Header
    start: int
    data_start: int
    data_bytes: int

    @property
    def name(self) -> str:
        return str(self.header.get("EXTNAME") or self.index or "PRIMARY")

    @property
    def end(self) -> int:
        """The offset of the byte after the padded data."""
        return self.data_start + _pad_to_block(self.data_bytes)

    @property
    def is_tiled(self) -> bool:
        return self.header.get("ZIMAGE") is True

    @property
    def is_table(self) -> bool:
        return self.header.get("XTENSION") == "BINTABLE" and not self.is_tiled

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in NumPy's axis order, the reverse of the header's."""
        key = "ZNAXIS" if self.is_tiled else "NAXIS"
        return tuple(self.header[f"{key}{axis}"] for axis in range(self.header[key], 0, -1))

    @property
    def is_image(self) -> bool:
        return (self.is_tiled or self.header.get("XTENSION", "IMAGE") == "IMAGE") and len(self.shape) > 0

    def read_table(self, stream: IO[bytes]) -> fits.BinTableHDU:
        stream.seek(self.start)
        return fits.BinTableHDU.fromstring(stream.read(self.end - self.start))


def iter_hdus(path: Path, stream: IO[bytes]) -> Iterator[HDU]:
    start = header_bytes = 0
    for index in range(MAX_HDUS):
        stream.seek(start)
        blocks: list[bytes] = []
        while True:
            block = stream.read(BLOCK_BYTES)
            if index and not blocks and not block.startswith(b"XTENSION"):
                return
            if len(block) < BLOCK_BYTES:
                raise make_truncation_error(path.name)
            if (header_bytes := header_bytes + BLOCK_BYTES) > MAX_METADATA_BYTES:
                raise EorlabError(
                    f"{path.name} is damaged: its headers exceed {MAX_METADATA_BYTES} bytes. Copy it again."
                )
            blocks.append(block)
            if any(block.startswith(b"END     ", offset) for offset in range(0, BLOCK_BYTES, CARD_BYTES)):
                break
        header = fits.Header.fromstring(b"".join(blocks))
        if header.get("GROUPS") is True:
            raise EorlabError(f"{path.name} contains visibilities (GROUPS = T). Image them, and load the cube.")
        lengths = [header[f"NAXIS{axis + 1}"] for axis in range(header["NAXIS"])]
        if any(length < 0 for length in (*lengths, header.get("PCOUNT", 0))):
            raise EorlabError(f"A header of {path.name} gives a negative size, so it is damaged. Copy it again.")
        size = abs(header["BITPIX"]) // 8 * (math.prod(lengths or [0]) + header.get("PCOUNT", 0))
        hdu = HDU(index, header, start, start + BLOCK_BYTES * len(blocks), size)
        check_expansion(path, hdu.data_start + size)
        yield hdu
        start = hdu.end


def _pad_to_block(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES
