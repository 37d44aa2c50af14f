"""LoReLi II's lightcones: flat binary files, with the layout that 21cmEVAL's reader documents."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from eorlab.cosmology import Cosmology
from eorlab.errors import EorlabError
from eorlab.io.flat_binary import validate_shape
from eorlab.io.settings import LoadSettings
from eorlab.io.source import CubeSource, check_cube, select_field
from eorlab.lightcone.checks import select_channels

LORELI_NAME = re.compile(r"lightcone_\w*dtb\w*_simu\d+\.dat$")
CHANNEL_COUNT = 1536
REDSHIFT_RANGE = (5.0, 15.0)
FIELDS = ("xa", "tpHI", "xion", "dens", "dtb")
COSMOLOGY = Cosmology(0.678, 0.308, 0.0484, sigma_8=0.8149, n_s=0.968)
# A plane that reaches this magnitude, which no signal does, is corrupt.
MAX_SIGNAL_MK = 1e3
# The lightcone starts at the first run of this many consecutive valid planes.
MIN_VALID_RUN = 8


@contextmanager
def open_loreli(path: Path, settings: LoadSettings) -> Iterator[CubeSource]:
    with path.open("rb") as stream:
        yield _build_source(path, stream, settings, validate_shape(settings) if settings.shape else None)


def _build_source(
    path: Path, stream: IO[bytes], settings: LoadSettings, requested_shape: tuple[int, ...] | None
) -> CubeSource:
    """Wrap one field, of `requested_shape` or else the release's shape, excluding the planes without data."""
    size = path.stat().st_size
    for fields in (FIELDS[-1:], FIELDS):
        side = math.isqrt(size // (4 * CHANNEL_COUNT * len(fields)))
        shape = requested_shape or (side, side, CHANNEL_COUNT)
        if 4 * len(fields) * math.prod(shape) == size:
            break
    else:
        raise EorlabError(
            f"The size of {path.name} fits no square sky of {CHANNEL_COUNT} channels. "
            "Check that it is not truncated, or give its `shape`."
        )
    check_cube(path, shape, np.dtype("<f4"))
    # Memory-mapped, because a redshift range is a short segment of every sight line and is read twice.
    array = np.asarray(np.memmap(stream, "<f4", "r", shape=(*shape, len(fields))))
    field = select_field(path, fields, settings.field, "dtb")
    source = CubeSource(
        "LoReLi II",
        array,
        (0, 1, 2),
        {3: fields.index(field)},
        redshifts=(redshifts := np.linspace(*REDSHIFT_RANGE, shape[2])),
        unit="mK" if field == "dtb" else "",
        cosmology=COSMOLOGY,
        opened_field=field,
        other_fields=[name for name in fields if name != field],
        rejections={"cell_size": "A full LoReLi II sky is 300 Mpc wide (`box_size`)."},
    )
    uses_file_redshifts = all(value is None for value in (settings.redshifts, settings.z_first, settings.redshift))
    channels = (
        select_channels(redshifts, *settings.z_range) if settings.z_range and uses_file_redshifts else slice(None)
    )
    _drop_invalid_planes(path, source, array, channels)
    return source


def _drop_invalid_planes(path: Path, source: CubeSource, values: np.ndarray, channels: slice) -> None:
    """Restrict `source` to the valid planes in `channels`.

    A run stops when reionisation ends. Later planes are empty, and the last ones written may be corrupt.
    """
    peaks, ionised = np.zeros((2, source.shape[2]), np.float32)
    for plane in values[:, :, channels]:
        peaks[channels] = np.maximum(peaks[channels], abs(plane[..., -1]).max(0))
        if plane.shape[-1] == len(FIELDS):
            ionised[channels] += plane[..., FIELDS.index("xion")].mean(0) / len(values)
    is_valid, (first, stop, _) = peaks < MAX_SIGNAL_MK, channels.indices(len(peaks))
    run_length = min(MIN_VALID_RUN, stop - first)
    starts = np.flatnonzero(np.convolve((is_valid & (peaks > 0))[channels], np.ones(run_length), "valid") == run_length)
    if not starts.size:
        raise EorlabError(f"The selected planes of {path.name} are empty or corrupt. Select a higher `z_range`.")
    start = first + int(starts[0])
    source.channels, source.flagged = slice(start, stop), ~is_valid
    if values.shape[-1] == len(FIELDS):
        source.neutral_fraction = np.clip(1 - ionised, 0, 1)
    if start > first:
        redshift = np.linspace(*REDSHIFT_RANGE, len(peaks))[start]
        source.notes.append(
            f"The first {start - first} planes of {path.name}, below z = {redshift:.4g}, "
            f"are empty or corrupt (beyond ±{MAX_SIGNAL_MK:g} mK), and are cut."
        )
