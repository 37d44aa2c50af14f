"""Read an image plane by plane, and keep only its short baselines. Block averages would alias the long ones."""

from collections.abc import Generator

import numpy as np

from eorlab.io.cube_attributes import get_sky_record
from eorlab.io.selection import REDUCE_SIZE_HINT, Selection
from eorlab.lightcone import Lightcone
from eorlab.runtime.memory import require_memory
from eorlab.runtime.steps import Progress

LOW_PASS_KEY = "low_pass_factor"
# The filter is a Kaiser-windowed sinc. It attenuates by 80 dB above the Nyquist frequency of the output.
HALF_WIDTH_PIXELS = 10
CUTOFF_FRACTION = 0.75
KAISER_BETA = 8.0
PIXELS_PER_BLOCK = 24


def iter_read_low_passed(selection: Selection, factor: int) -> Generator[Progress, None, Lightcone]:
    """Read `selection` onto pixels `factor` times as wide. The central pixel keeps its position."""
    nx, ny, channel_count = selection.shape
    rows, columns = _build_filter(nx, factor), _build_filter(ny, factor)
    row_blocks, column_blocks = _split_band_matrix(rows), _split_band_matrix(columns)
    require_memory(4 * len(rows) * len(columns) * channel_count, f"Loading {selection.name}", REDUCE_SIZE_HINT)
    cube = np.empty((len(rows), len(columns), channel_count), np.float32)
    for channel in range(channel_count):
        plane = selection.read_channel(channel)
        plane = np.vstack([block @ plane[inputs] for inputs, block in row_blocks])
        cube[..., channel] = np.hstack([plane[:, inputs] @ block.T for inputs, block in column_blocks])
        yield Progress(channel + 1, channel_count, f"Reading {selection.name}")
    cube.flags.writeable = False
    metadata = selection.metadata | {LOW_PASS_KEY: factor}
    if "pixel_rad" in metadata:
        metadata["pixel_rad"] *= factor
    if sky := get_sky_record(metadata):
        offsets = (np.array(sky["crpix"]) - 1 - (nx // 2, ny // 2)) / factor
        crpix = offsets + 1 + (len(rows) // 2, len(columns) // 2)
        metadata["sky"] = sky | {"crpix": crpix.tolist(), "cd": (factor * np.array(sky["cd"])).tolist()}
    note = f"{selection.name} is low-pass filtered onto pixels {factor} times as wide."
    return Lightcone(
        cube,
        factor * selection.cell_size_mpc,
        selection.redshifts,
        cosmology=selection.cosmology,
        name=selection.name,
        metadata=metadata,
        notes=(*selection.notes, note),
        rest_frequency_mhz=selection.rest_frequency_mhz,
    )


def _build_filter(input_size: int, factor: int) -> np.ndarray:
    """Return the weights over (output pixel, input pixel). Those of each output pixel sum to 1."""
    size = input_size // factor
    offsets = (np.arange(input_size) - input_size // 2) / factor - (np.arange(size) - size // 2)[:, None]
    envelope = np.i0(KAISER_BETA * np.sqrt((1 - (offsets / HALF_WIDTH_PIXELS) ** 2).clip(0))) - 1
    weights = np.sinc(CUTOFF_FRACTION * offsets) * envelope
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _split_band_matrix(weights: np.ndarray) -> list[tuple[slice, np.ndarray]]:
    """Return blocks of consecutive rows of `weights`, each cut to the slice of columns in which it is not zero."""
    blocks = []
    for block in np.split(weights, range(PIXELS_PER_BLOCK, len(weights), PIXELS_PER_BLOCK)):
        first, last = np.flatnonzero(block.any(0))[[0, -1]]
        blocks.append((slice(first, last + 1), block[:, first : last + 1]))
    return blocks
