"""The cbin files of tools21cm: three sizes, then the values."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eorlab.io.flat_binary import add_order_note, wrap_array_with_header
from eorlab.io.settings import LoadSettings
from eorlab.io.source import CubeSource


@contextmanager
def open_cbin(path: Path, settings: LoadSettings) -> Iterator[CubeSource]:
    with path.open("rb") as stream:
        yield add_order_note(path, wrap_array_with_header(path, "cbin", stream, settings), settings)
