"""Size limits, checked against a file's header before any data are read."""

import math
from collections.abc import Sequence
from pathlib import Path

from eorlab.errors import EorlabError

MAX_AXIS_LENGTH = 65_536
MAX_FILE_CELLS = 2**36
MAX_LOADED_CELLS = 2**32
# Lightcones compress by a factor of a few, so a far higher ratio indicates an empty array or a decompression bomb.
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 256_000_000
# The limit for the data that accompany a cube: redshifts, beams and the export record.
MAX_METADATA_BYTES = 16_000_000


def describe_shape(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape))


def check_shape(path: Path, shape: Sequence[int], item_bytes: int) -> None:
    cell_count = math.prod(shape)
    if max(shape) > MAX_AXIS_LENGTH or cell_count > MAX_FILE_CELLS:
        raise EorlabError(
            f"{path.name} claims {describe_shape(shape)} cells. eorlab reads up to {MAX_AXIS_LENGTH} along an axis and "
            f"{MAX_FILE_CELLS:.1e} in all, so check the file, or split it."
        )
    check_expansion(path, cell_count * max(item_bytes, 4))


def check_expansion(path: Path, claimed_bytes: int) -> None:
    size = path.stat().st_size
    if claimed_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * size):
        raise EorlabError(
            f"{path.name} has {size / 1e6:.3g} MB and claims to hold {claimed_bytes / 1e9:.3g} GB, above the limit of "
            f"{MAX_EXPANSION} times its size. If it is not truncated, save it without compression."
        )


def make_truncation_error(name: str) -> EorlabError:
    return EorlabError(f"{name} is truncated: it ends before its data does. Copy or download it again.")
