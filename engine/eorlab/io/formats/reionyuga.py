"""ReionYuga's maps: a box of neutral hydrogen in particles per cell, with its redshift in the file's name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eorlab.io.flat_binary import wrap_array_with_header
from eorlab.io.grid import PARTICLE_UNIT
from eorlab.io.settings import LoadSettings
from eorlab.io.source import CubeSource

REIONYUGA_NAME = re.compile(r"HI_map(?:rs)?_(\d+\.\d+)?")


@contextmanager
def open_reionyuga(path: Path, settings: LoadSettings) -> Iterator[CubeSource]:
    with path.open("rb") as stream:
        source, match = (
            wrap_array_with_header(path, "ReionYuga map", stream, settings),
            REIONYUGA_NAME.search(path.name),
        )
        source.unit, source.box_redshift = PARTICLE_UNIT, float(match[1]) if match and match[1] else None
        yield source
