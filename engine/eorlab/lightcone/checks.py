"""Validate the arguments of `Lightcone`, and select channels by redshift."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from eorlab.cosmology import MAX_REDSHIFT, REST_FREQUENCY_MHZ
from eorlab.errors import EorlabError

# A rest frequency within this relative tolerance of the 21-cm line's is treated as a rounded 21-cm value.
REST_FREQUENCY_TOLERANCE = 1e-3


def select_channels(redshifts: np.ndarray, z_min: float, z_max: float) -> slice:
    indices = np.flatnonzero((redshifts >= min(z_min, z_max)) & (redshifts <= max(z_min, z_max)))
    if len(indices) < 2:
        raise EorlabError(
            f"Fewer than two channels lie between z = {z_min:g} and {z_max:g}. "
            f"Choose a wider range within {redshifts.min():.4g} to {redshifts.max():.4g}."
        )
    return slice(indices[0], indices[-1] + 1)


def validate_cube(values: ArrayLike) -> np.ndarray:
    cube = np.asarray(values)
    if cube.ndim != 3:
        raise EorlabError(
            f"The array is {cube.ndim}D, with shape {cube.shape}. A lightcone is 3D: (x, y, line of sight)."
        )
    if cube.dtype.kind not in "fiub":
        raise EorlabError(f"The array has dtype {cube.dtype}. A lightcone must contain real numbers, in mK.")
    if min(cube.shape) < 2:
        raise EorlabError(f"The array has shape {cube.shape}. A lightcone needs at least 2 cells along every axis.")
    if np.ma.is_masked(values):
        return np.ma.array(values, float).filled(np.nan)
    return _convert_to_unit(values, "mK", "The brightness temperature")


def validate_cell_size(value: Any) -> float:
    size = _convert_to_unit(value, "Mpc", "The cell size")
    if size.size != 1 or size.dtype.kind not in "fiu" or not 0 < size.item() < np.inf:
        raise EorlabError(f"The cell size must be one positive number, in comoving Mpc; got {value}.")
    return float(size.item())


def normalise_rest_frequency(value: Any) -> float:
    """Validate a rest frequency in MHz, and replace a rounded 21-cm value by the exact one."""
    frequency = _convert_to_unit(value, "MHz", "rest_frequency_mhz")
    if frequency.size != 1 or frequency.dtype.kind not in "fiu" or not 0 < frequency.item() < np.inf:
        raise EorlabError(f"rest_frequency_mhz must be one positive number, in MHz; got {value}.")
    is_21cm_line = abs(frequency.item() / REST_FREQUENCY_MHZ - 1) <= REST_FREQUENCY_TOLERANCE
    return REST_FREQUENCY_MHZ if is_21cm_line else float(frequency.item())


def _convert_to_unit(values: Any, unit: str, label: str) -> np.ndarray:
    """Convert `values` to `unit` if they are an astropy quantity. `label` names them in the error message."""
    if not hasattr(values, "to_value"):
        return np.asarray(values)
    if not values.unit.is_equivalent(unit):
        raise EorlabError(f"{label} is in {values.unit}, which cannot be converted to {unit}.")
    return np.asarray(values.to_value(unit))


def validate_redshifts(values: ArrayLike, channel_count: int) -> np.ndarray:
    """Return `values` as floats, after checking that they are `channel_count` strictly monotonic redshifts."""
    redshifts = np.asarray(values)
    if redshifts.shape != (channel_count,) or redshifts.dtype.kind not in "fiu":
        raise EorlabError(
            f"There are {redshifts.size} redshifts for {channel_count} channels. "
            "Give a list with one number for each channel of the last axis."
        )
    redshifts = redshifts.astype(float)
    if (out_of_range := np.flatnonzero(~((redshifts >= 0) & (redshifts <= MAX_REDSHIFT)))).size:
        raise EorlabError(
            f"Channel {out_of_range[0]} has redshift {redshifts[out_of_range[0]]:g}. "
            f"Give redshifts from 0 to {MAX_REDSHIFT:g}."
        )
    steps = np.diff(redshifts)
    direction = 1 if (steps > 0).sum() >= (steps < 0).sum() else -1
    if (unordered := np.flatnonzero(steps * direction <= 0)).size:
        channel = unordered[0] + 1
        problem = "repeats the previous redshift" if steps[unordered[0]] == 0 else "is out of order"
        raise EorlabError(
            f"Channel {channel} (z = {redshifts[channel]:.6g}) {problem}. "
            "Sort the channels so that redshift is strictly monotonic."
        )
    return redshifts
