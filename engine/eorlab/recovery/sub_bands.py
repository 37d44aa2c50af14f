"""Split a wide cube into frequency bands that are recovered independently, each with its own comoving cell size."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.lightcone.diagnostics import MAX_PIXEL_SCALE_ERROR, compute_pixel_scale_error
from eorlab.recovery.data import MIN_UNFLAGGED_CHANNELS


def split_sub_bands(lightcone: Lightcone, width_mhz: float | None) -> list[slice]:
    """Return channel ranges of `width_mhz` from the lowest frequency, in order of increasing redshift.

    Without a width, return the fewest equal ranges in which the pixels have one comoving size.
    """
    channel_count = lightcone.shape[2]
    if width_mhz is None:
        for band_count in range(1, max(channel_count // MIN_UNFLAGGED_CHANNELS, 1) + 1):
            edges = np.rint(np.linspace(0, channel_count, band_count + 1)).astype(int).tolist()
            if all(_has_one_cell_size(lightcone, slice(*pair)) for pair in pairwise(edges)):
                break
        return [slice(*pair) for pair in pairwise(edges)]
    frequencies = lightcone.frequencies_mhz
    indices = (frequencies - frequencies[-1] + abs(np.diff(frequencies)).min() / 2) // width_mhz
    # A remainder of less than half a band joins the last full one.
    indices = indices.clip(max=max(round(np.ptp(frequencies) / width_mhz), 1) - 1)
    edges = [0, *(np.flatnonzero(np.diff(indices)) + 1).tolist(), channel_count]
    if (size := np.diff(edges).min()) < MIN_UNFLAGGED_CHANNELS:
        raise EorlabError(
            f"A band of {width_mhz:g} MHz holds {size} channels of {lightcone.name}, and the minimum is "
            f"{MIN_UNFLAGGED_CHANNELS}. Increase `band_width_mhz`."
        )
    return [slice(*pair) for pair in pairwise(edges)]


def select_sub_band(
    lightcone: Lightcone, cubes: Mapping[str, Any], channels: slice
) -> tuple[Lightcone, dict[str, Any]]:
    """Return `channels` of `lightcone` and of its ancillary `cubes`. A lightcone among them is matched by redshift."""
    if channels == slice(0, lightcone.shape[2]):
        return lightcone, dict(cubes)
    part = lightcone.select_channels(channels).replace(cell_size_mpc=_compute_cell_size(lightcone, channels))
    is_array = {
        name: not isinstance(cube, Lightcone) and np.shape(cube)[2:] == lightcone.shape[2:]
        for name, cube in cubes.items()
    }
    return part, {name: np.asarray(cube)[..., channels] if is_array[name] else cube for name, cube in cubes.items()}


def _compute_cell_size(lightcone: Lightcone, channels: slice) -> float:
    if not (pixel_rad := lightcone.metadata.get("pixel_rad")) or lightcone.observation:
        return lightcone.cell_size_mpc
    return float(pixel_rad * lightcone.cosmology.distance_at_mean_frequency(lightcone.redshifts[channels]))


def _has_one_cell_size(lightcone: Lightcone, channels: slice) -> bool:
    is_whole = channels == slice(0, lightcone.shape[2])
    cell_size = lightcone.cell_size_mpc if is_whole else _compute_cell_size(lightcone, channels)
    error = compute_pixel_scale_error(lightcone.metadata.get("pixel_rad"), cell_size, lightcone.distances_mpc[channels])
    return error <= MAX_PIXEL_SCALE_ERROR
