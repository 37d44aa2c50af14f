"""The sensitivity of one station, A_eff / T_sys, as a function of frequency."""

import os
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from eorlab.cosmology import BOLTZMANN_JY_M2_PER_K
from eorlab.errors import EorlabError
from eorlab.io.tables.reader import read_table
from eorlab.io.tables.redshift_lists import read_frequency_column
from eorlab.io.tables.table import Table
from eorlab.telescope.settings import ANALYTIC, SKAO_MEMO, ObserveSettings
from eorlab_assets import ASSETS

MEMO_TABLE = ASSETS / "ska_low_sensitivity.csv"
# One SKA-Low station reaches about 1.3 m²/K, and all 512 together about 670 m²/K.
MAX_STATION_M2_PER_K = 100.0
_AREA_OVER_TEMPERATURE = ("A/T", "Aeff/Tsys", "Ae/Tsys", "A/Tsys", "A over T", "AonT", "sensitivity")
_SEFD = ("SEFD", "system equivalent flux density")


def compute_system_temperature_k(frequency_mhz: ArrayLike) -> Any:
    return 100 + 60 * (300 / np.asarray(frequency_mhz)) ** 2.55


def compute_station_area_m2(frequency_mhz: ArrayLike) -> Any:
    return np.pi * 20**2 * np.minimum(1, (110 / np.asarray(frequency_mhz)) ** 2)


def compute_station_sensitivity(frequency_mhz: np.ndarray, settings: ObserveSettings) -> np.ndarray:
    """Return A/T in m²/K at `frequency_mhz`, for one polarisation. A curve is interpolated log-log within its range."""
    curve = load_sensitivity_curve(settings)
    if curve is None:
        return compute_station_area_m2(frequency_mhz) / compute_system_temperature_k(frequency_mhz)
    low, high = np.min(frequency_mhz), np.max(frequency_mhz)
    if low < curve[0, 0] or high > curve[-1, 0]:
        raise EorlabError(
            f"The sensitivity curve covers {curve[0, 0]:g} to {curve[-1, 0]:g} MHz, and the lightcone {low:.1f} to "
            f"{high:.1f} MHz. Extend the curve, or take a narrower redshift range."
        )
    return np.exp(np.interp(np.log(frequency_mhz), *np.log(curve).T))


def load_sensitivity_curve(settings: ObserveSettings) -> np.ndarray | None:
    """Return rows of (MHz, m²/K) in increasing frequency, or None if `settings` selects the analytic model."""
    sensitivity = settings.sensitivity
    if sensitivity is None or _is_named(sensitivity, ANALYTIC):
        return None
    if _is_named(sensitivity, SKAO_MEMO):
        return _load_memo_curve()
    if not isinstance(sensitivity, str | os.PathLike):
        return _validate_curve(sensitivity, "The sensitivity curve")
    if not os.path.lexists(os.path.expanduser(sensitivity)):  # noqa: PTH111
        raise EorlabError(
            f"sensitivity '{sensitivity}' is neither a built-in model nor an existing file. "
            "Give analytic, SKAO or the path of a table."
        )
    return read_sensitivity(sensitivity)


def get_sensitivity_name(settings: ObserveSettings) -> str:
    """Return the display name of the sensitivity model of `settings`, for reports of values that depend on it."""
    curve = load_sensitivity_curve(settings)
    if curve is None:
        return "the analytic sensitivity model"
    if np.array_equal(curve, _load_memo_curve()):
        return "SKAO's sensitivity curve (SKA-TEL-SKO-0000818)"
    return "the user's sensitivity curve"


def read_sensitivity(path: str | os.PathLike[str]) -> np.ndarray:
    """Read one station's sensitivity from a table.

    Parameters
    ----------
    path
        A table of frequency against A/T or SEFD: for one polarisation, or for each of X and Y.

    Returns
    -------
    numpy.ndarray
        Rows of (MHz, m²/K) in increasing frequency, for one polarisation.

    Examples
    --------
    >>> from eorlab.telescope.sensitivity import MEMO_TABLE, read_sensitivity
    >>> read_sensitivity(MEMO_TABLE)[10].tolist()
    [150.0, 1.119]
    """
    table = read_table(path)
    frequency, ratio = read_frequency_column(table), _read_area_over_temperature(table)
    if ratio is None:
        x, y = (_read_area_over_temperature(table, feed) for feed in "xy")
        if x is not None and y is not None:
            # Stokes I is the mean of the two feeds, so their noise powers are averaged.
            ratio = np.where((x > 0) & (y > 0), np.sqrt(2) * x * y / np.maximum(np.hypot(x, y), 1e-30), 0)
    if frequency is None or ratio is None:
        raise EorlabError(
            f"It is not clear what the columns of {table.source} ({', '.join(table.names[:8])}) hold. "
            "Head them 'frequency [MHz]' and either 'A/T [m2/K]' or 'SEFD [Jy]', for one polarisation."
        )
    if ratio.max() > MAX_STATION_M2_PER_K:
        raise EorlabError(
            f"{table.source} reaches A/T = {ratio.max():.4g} m²/K, which is that of a whole array. "
            "Give one station's: divide A/T by the number of stations, or multiply the SEFD by it."
        )
    return _validate_curve(np.column_stack([frequency, ratio]), table.source)


def _is_named(sensitivity: Any, name: str) -> bool:
    return isinstance(sensitivity, str) and sensitivity.casefold() == name.casefold()


@cache
def _load_memo_curve() -> np.ndarray:
    curve = read_sensitivity(MEMO_TABLE)
    curve.flags.writeable = False
    return curve


def _read_area_over_temperature(table: Table, feed: str = "") -> np.ndarray | None:
    """Return A/T in m²/K from the A/T or SEFD column of `table` for `feed`; by default, the column without a feed."""
    ratio, sefd = (
        table.read_quantity([f"{name} {feed * repeats}" for name in names for repeats in (1, 2)], unit)
        for names, unit in ((_AREA_OVER_TEMPERATURE, "m2/K"), (_SEFD, "Jy"))
    )
    if sefd is None:
        return ratio
    sefd_ratio = 2 * BOLTZMANN_JY_M2_PER_K / np.where(sefd > 0, sefd, -1)
    if ratio is None:
        return sefd_ratio
    if (mismatches := np.flatnonzero(~np.isclose(ratio, sefd_ratio, rtol=0.1, atol=0.005))).size:
        raise EorlabError(
            f"Line {table.lines[mismatches[0]]} of {table.source} has A/T = {ratio[mismatches[0]]:.3g} m²/K, "
            f"but its SEFD implies {sefd_ratio[mismatches[0]]:.3g} m²/K. "
            "Keep only the column that is for one station and one polarisation."
        )
    return ratio


def _validate_curve(values: Any, source: str) -> np.ndarray:
    try:
        curve = np.array(values, float)
    except TypeError, ValueError:
        curve = np.empty(0)
    if curve.ndim != 2 or curve.shape[1] != 2 or len(curve) < 2 or not ((curve > 0) & (curve < np.inf)).all():
        raise EorlabError(
            f"{source} must have two or more rows, each with a positive, finite frequency and sensitivity."
        )
    curve = curve[np.argsort(curve[:, 0])]
    if (duplicates := curve[1:, 0][np.diff(curve[:, 0]) == 0]).size:
        raise EorlabError(f"{source} gives {duplicates[0]:g} MHz twice. Keep one row for each frequency.")
    return curve
