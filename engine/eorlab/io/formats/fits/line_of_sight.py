"""Find the line of sight of a FITS cube with neither a spectral nor a celestial CTYPE."""

import re
from pathlib import Path

import numpy as np

from eorlab.io.formats.fits.axes import Axes
from eorlab.io.safety.limits import describe_shape
from eorlab.io.settings import LoadSettings, MissingSettings
from eorlab.io.source import CubeSource
from eorlab.io.units import get_conversion_factor

_LINE_OF_SIGHT_TYPE = re.compile(r"LOS|LINE.?OF|DIST|DEPTH|RADIAL|CHAN|CHI|R?_?PAR|Z(?![A-Z])")
# Box coordinates include zero. An axis whose minimum exceeds this value measures distance from the observer.
MIN_OBSERVER_DISTANCE_MPC = 1000.0


def find_line_of_sight(path: Path, axes: Axes, candidates: list[int], settings: LoadSettings) -> int | None:
    """Return the header axis, among the three `candidates`, that the header shows to be the line of sight.

    None leaves the choice to `los_axis`, whose default is the last axis in NumPy's order. That is the first in the
    header's order, so a file that could follow either convention raises `MissingSettings`.
    """
    header = axes.header
    types = {axis: str(header.get(f"CTYPE{axis + 1}", "")).upper() for axis in candidates}
    units = {axis: str(header.get(f"CUNIT{axis + 1}", "")) for axis in candidates}
    evidence = (
        [axis for axis in candidates if _get_observer_distances(axes, axis) is not None],
        [axis for axis in candidates if get_conversion_factor(units[axis], "Hz")],
        [axis for axis in candidates if _LINE_OF_SIGHT_TYPE.match(types[axis])],
    )
    result = next((matches[0] for matches in evidence if len(matches) == 1), None)
    if settings.los_axis is not None:
        return result if result == candidates[2 - settings.los_axis] else None
    first, second, third = (axes.lengths[axis] for axis in candidates)
    is_described = any(f"{key}{axis + 1}" in header for key in ("CTYPE", "CUNIT", "CDELT") for axis in candidates)
    is_ambiguous = first == second != third or (is_described and not first != second == third)
    if result is None and is_ambiguous and settings.redshift is None:
        raise MissingSettings(
            f"The header of {path.name}, with NAXISn = {describe_shape([first, second, third])}, does not show which "
            "axis is the line of sight.",
            f"Give `los_axis=0` for FITS axis {candidates[2] + 1}, or `los_axis=2` for FITS axis {candidates[0] + 1}.",
            ["los_axis"],
        )
    return result


def add_distances(source: CubeSource, axes: Axes, axis: int) -> None:
    """Set the comoving distances of `source` along `axis`, if the header defines them."""
    if source.redshifts is None and (result := _get_observer_distances(axes, axis)) is not None:
        source.distances_mpc, source.has_distances_per_little_h = result


def _get_observer_distances(axes: Axes, axis: int) -> tuple[np.ndarray, bool] | None:
    """Return the coordinates along `axis` and whether they are in Mpc/h, if they are distances from the observer."""
    for unit in ("Mpc", "Mpc/h"):
        if axis not in axes.without_step and (
            factor := get_conversion_factor(str(axes.header.get(f"CUNIT{axis + 1}", "")), unit)
        ):
            factor = get_conversion_factor(str(axes.wcs.wcs.cunit[axis]), unit) or factor
            distances = factor * axes.get_world_coordinates(axis)
            return (distances, unit == "Mpc/h") if distances.min() > MIN_OBSERVER_DISTANCE_MPC else None
    return None
