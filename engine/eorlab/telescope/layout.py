"""Load and validate station positions."""

import os
import re
from functools import cache
from typing import Any

import numpy as np

from eorlab.errors import EorlabError
from eorlab.io.tables.reader import read_table
from eorlab.io.tables.table import Table, split_words
from eorlab.telescope.settings import ObserveSettings
from eorlab_assets import ASSETS

MAX_STATIONS = 2048
EARTH_DIAMETER_M = 1.28e7
MAX_HEIGHT_M = 6e3
# The maximum ratio of vertical to horizontal scatter at which unlabelled coordinates are accepted as local.
MAX_RELIEF = 0.1
MIN_STATION_SEPARATION_M = 1.0
_BUILTIN_LAYOUTS = {"AA*": "ska_low_aastar.csv", "AASTAR": "ska_low_aastar.csv", "AA4": "ska_low_aa4.csv"}
_EAST, _NORTH = ("east", "easting", "e"), ("north", "northing", "n")
_LONGITUDE, _LATITUDE = ("longitude", "lon", "long"), ("latitude", "lat")
_UP = ("up", "u", "height", "h", "altitude", "alt", "elevation")
_EAST_PATTERN, _NORTH_PATTERN = re.compile(r"east(ings?)?", re.IGNORECASE), re.compile(r"north(ings?)?", re.IGNORECASE)
_UP_PATTERN = re.compile(
    r"up|el(ev(ations?)?)?|alt(itudes?)?|heights?|hg?t|hae|m?asl|a?msl|vert(ical)?|level", re.IGNORECASE
)
# Heading words that identify a continuous-valued column as something other than a height.
_NON_HEIGHT_PATTERN = re.compile(
    r"[xyz]|lon\w*|lat\w*|diam\w*|size|area|radius|r|dist\w*|weight|w|gain|sefd|delay|cable|length|rot\w*|angle|az\w*"
    r"|err\w*|sigma|rms",
    re.IGNORECASE,
)


def is_builtin_layout(layout: Any) -> bool:
    return isinstance(layout, str) and layout.upper() in _BUILTIN_LAYOUTS


def load_stations(settings: ObserveSettings) -> tuple[np.ndarray, float]:
    """Return the (east, north, up) of each station in metres, and the latitude of the array in degrees."""
    layout, latitude = settings.layout, None
    if is_builtin_layout(layout):
        return _load_builtin_layout(layout.upper()), settings.latitude_deg
    if isinstance(layout, str | os.PathLike):
        if not os.path.lexists(os.path.expanduser(layout)):  # noqa: PTH111
            raise EorlabError(
                f"layout '{layout}' is neither a built-in array nor an existing file. Give AA*, AA4 or a table of "
                "stations."
            )
        positions, latitude = read_layout(layout)
    else:
        positions = _validate_positions(layout, "The layout")
        if _is_geocentric(positions):
            positions, latitude = _from_geocentric(positions)
    return positions, settings.latitude_deg if latitude is None else latitude


def read_layout(path: str | os.PathLike[str]) -> tuple[np.ndarray, float | None]:
    """Read the stations of an array from a table.

    Parameters
    ----------
    path
        A table of east, north and up; of longitude, latitude and height; or of x, y and z, local or Earth-centred.

    Returns
    -------
    positions : numpy.ndarray
        East, north and up of each station, in metres.
    latitude : float or None
        The latitude of the array in degrees, if the table determines it.

    Examples
    --------
    >>> from eorlab.telescope.layout import read_layout
    >>> from eorlab_assets import ASSETS
    >>> read_layout(ASSETS / "ska_low_aa4.csv")[0].shape
    (512, 3)
    """
    table = read_table(path)
    east, north, x, y = (table.read_quantity(aliases, "m") for aliases in (_EAST, _NORTH, ["x"], ["y"]))
    longitudes, latitudes = (table.read_quantity(aliases, "deg") for aliases in (_LONGITUDE, _LATITUDE))
    # If there is an x column, z is in the same frame and is not necessarily a height.
    up = table.read_quantity(_UP if x is not None else (*_UP, "z"), "m")
    if east is None and x is None and longitudes is None:
        east, north = (_find_lengths(table, pattern) for pattern in (_EAST_PATTERN, _NORTH_PATTERN))
    has_local_z = east is None and longitudes is None and table.read_quantity(["z"], "m") is not None
    if up is None and not has_local_z and (up := _find_lengths(table, _UP_PATTERN)) is None:
        _check_no_unknown_heights(table, [east, north, x, y, longitudes, latitudes])
    up = np.zeros(len(table.rows)) if up is None else up
    if latitudes is not None and (abs(latitudes) > 90).any():
        line = table.lines[int(np.argmax(abs(latitudes) > 90))]
        raise EorlabError(f"Line {line} of {table.source} has a latitude beyond 90°. Check the order of the columns.")
    if east is not None and north is not None:
        latitude = None if latitudes is None else float(np.median(latitudes))
        return _validate_positions(np.column_stack([east, north, up]), table.source, table.lines), latitude
    if longitudes is not None and latitudes is not None:
        return _from_geocentric(
            _validate_positions(_from_geodetic(longitudes, latitudes, up), table.source, table.lines)
        )
    if x is not None and y is not None:
        positions = np.column_stack([x, y, up if (z := table.read_quantity(["z"], "m")) is None else z])
    else:
        positions = _infer_position_columns(table)
    positions = _validate_positions(positions, table.source, table.lines)
    if _is_geocentric(positions):
        return _from_geocentric(positions)
    _check_planar(positions, table.source)
    return positions, None


@cache
def _load_builtin_layout(name: str) -> np.ndarray:
    positions = read_layout(ASSETS / _BUILTIN_LAYOUTS[name])[0]
    positions.flags.writeable = False
    return positions


def _find_lengths(table: Table, pattern: re.Pattern[str]) -> np.ndarray | None:
    """Return, in metres, the column of `table` with a heading word that matches `pattern`."""
    name = table.find_by_word(pattern)
    return None if name is None else table.convert_column(name, "m")


def _check_no_unknown_heights(table: Table, coordinates: list[np.ndarray | None]) -> None:
    """Raise `EorlabError` if a non-integer column of `table`, other than `coordinates`, may contain heights."""
    identified = [values for values in coordinates if values is not None]
    for name in table.numeric_names if len(identified) >= 2 else ():
        if any(map(_NON_HEIGHT_PATTERN.fullmatch, split_words(name))) or not all(table.get_cells(name)):
            continue
        values = table.parse_column(name)
        # A coordinate may have been converted to another unit.
        is_identified = any(
            np.allclose(values * abs(coordinate).max(), coordinate * abs(values).max()) for coordinate in identified
        )
        if not is_identified and np.ptp(values) > 0 and (values != values.round()).any():
            raise EorlabError(
                f"{table.source} has no column of heights, and it is not clear whether {name!r} is one. "
                "Rename it 'up [m]' if it is; otherwise remove it."
            )


def _infer_position_columns(table: Table) -> np.ndarray:
    columns = [table.parse_column(name) for name in table.numeric_names]
    triples = (np.column_stack(columns[first : first + 3]) for first in range(len(columns) - 2))
    # Three adjacent columns that put every station on the Earth's surface are geocentric, regardless of the headings.
    if len(geocentric_triples := [triple for triple in triples if _is_geocentric(triple)]) == 1:
        return geocentric_triples[0]
    if table.has_header or len(columns) not in (2, 3) or (len(table.rows) > 2 and (np.diff(columns[0]) == 1).all()):
        raise EorlabError(
            f"It is not clear which columns of {table.source} ({', '.join(table.names[:8])}) are positions. "
            "Head them east, north and up, in metres, or longitude and latitude, in degrees."
        )
    return np.column_stack(columns)


def _is_geocentric(positions: np.ndarray) -> bool:
    """Return whether `positions` lie on the Earth's surface, with no column small enough to be a height or a count."""
    radii = np.linalg.norm(positions, axis=1)
    return bool((abs(radii - 6.37e6) < 3e4).all() and (abs(positions).max(0) > MAX_HEIGHT_M).all())


def _check_planar(positions: np.ndarray, source: str) -> None:
    """Reject non-planar `positions`: they may be ECEF offsets, which cannot be rotated without the longitude."""
    east, north, up = positions.std(0)
    if up > MAX_RELIEF * np.hypot(east, north):
        raise EorlabError(
            f"The frame of {source} is not clear: as heights, its third coordinates are far from level, so it may "
            "hold offsets along the Earth-centred (ECEF or ITRF) axes. Add the array's centre to them or, "
            "if they are local, head the columns east, north and up."
        )


def _from_geodetic(longitude: Any, latitude: Any, height: Any) -> np.ndarray:
    from astropy.coordinates import EarthLocation

    return np.column_stack([axis.value for axis in EarthLocation.from_geodetic(longitude, latitude, height).geocentric])


def _from_geocentric(positions: np.ndarray) -> tuple[np.ndarray, float]:
    from astropy.coordinates import EarthLocation

    centre = np.median(positions, axis=0)
    site = EarthLocation.from_geocentric(*centre, unit="m")
    longitude, latitude = site.lon.rad, site.lat.rad
    east = np.array([-np.sin(longitude), np.cos(longitude), 0])
    up = np.array([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)])
    return (positions - centre) @ np.column_stack([east, np.cross(up, east), up]), float(site.lat.deg)


def _validate_positions(values: Any, source: str, lines: tuple[int, ...] = ()) -> np.ndarray:
    from scipy.spatial import KDTree

    try:
        positions = np.array(values, float)
    except TypeError, ValueError:
        positions = np.empty(0)
    if positions.ndim != 2 or positions.shape[1] not in (2, 3) or not np.isfinite(positions).all():
        raise EorlabError(
            f"{source} is not a list of positions: expected finite values with shape (stations, 2 or 3). Give east, "
            "north and up for each station, in metres."
        )
    if not 2 <= len(positions) <= MAX_STATIONS:
        raise EorlabError(
            f"The number of stations in {source} is {len(positions)}; it must be from 2 to {MAX_STATIONS}."
        )
    if np.ptp(positions, axis=0).max() > EARTH_DIAMETER_M:
        raise EorlabError(
            f"The stations of {source} span {np.ptp(positions, axis=0).max():.3g} m, more than the Earth's diameter. "
            "Give them in metres."
        )
    distances, neighbours = KDTree(positions).query(positions, 2)
    if (duplicate_indices := np.flatnonzero(distances[:, 1] < MIN_STATION_SEPARATION_M)).size:
        first, second = sorted(lines[index] if lines else index + 1 for index in neighbours[duplicate_indices[0]])
        raise EorlabError(
            f"{source} has stations less than {MIN_STATION_SEPARATION_M:g} m apart, on lines {first} and {second}. "
            "Remove the duplicate or, if the values are not metres, name the unit in the header, as in 'east [km]'."
        )
    return np.pad(positions, [(0, 0), (0, 3 - positions.shape[1])])
