"""Load measured band powers and upper limits as one xarray Dataset."""

import zipfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from eorlab.cosmology import Cosmology, compute_redshift
from eorlab.errors import EorlabError
from eorlab.inference.band_powers.columns import POWER_UNIT, SPECTRUM_COLUMNS, Columns, read_columns
from eorlab.inference.band_powers.results import extract_columns, load_spectrum, merge_slices, select_result
from eorlab.io.storage import PathLike, validate_input_file
from eorlab.io.tables.reader import read_table
from eorlab.statistics.power import LIMIT_SIGMAS

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".ecsv")
RESULT_SUFFIXES = (".h5", ".hdf5", ".nc", ".npz")
MAX_BINS = 5000


def load_band_powers(
    table: PathLike | xr.Dataset,
    *,
    covariance: ArrayLike | PathLike | None = None,
    window: ArrayLike | PathLike | None = None,
    little_h: float | None = None,
    z_range: tuple[float, float] | None = None,
) -> xr.Dataset:
    """Load spherical or cylindrical band powers, detections or upper limits, for `infer`.

    Parameters
    ----------
    table
        A text table with one bin in each row and units in its headings; a file that `recover` or ``eorlab stats``
        wrote; or a result such as that of `recover` or `evolving_power`.
    covariance
        The covariance between the rows of a text table, in the unit of its power, in place of its errors: a square
        array, or a .npy or text file.
    window
        The matrix that maps the true band powers to the expected ones, in the same forms.
    little_h
        The value of h in units such as h/Mpc. By default, that of Planck 2018.
    z_range
        The redshift range of a spectrum that records none. Otherwise, load only the bands centred within it.

    Returns
    -------
    xarray.Dataset
        Over ``bin``: ``power`` and ``power_error`` in mK² Mpc³ with the noise power subtracted, ``delta2`` and
        ``delta2_error`` in mK², and ``is_upper_limit``. The coordinates are ``redshift`` and ``k`` in 1/Mpc, and the
        edges of each bin. A limit that was given with no error has the limit as its power, and an error of zero.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("hera.csv").write_text("z, k [h/Mpc], upper_limit [mK^2]\\n7.9, 0.34, 457\\n")
    >>> band_powers = eorlab.load_band_powers("hera.csv")
    >>> band_powers.k.values.round(2), band_powers.delta2.values.round(), band_powers.is_upper_limit.values
    (array([0.23]), array([457.]), array([ True]))
    """
    little_h = Cosmology().h if little_h is None else little_h
    if not 0.2 <= little_h <= 1.5:
        raise EorlabError(f"`little_h` must be H0 / (100 km/s/Mpc), such as 0.68, not {little_h!r}.")
    name, columns, units = _read_source(table, little_h)
    if not units and (covariance is not None or window is not None):
        raise EorlabError(f"{name} is a result of eorlab, whose bins are merged. Leave out covariance and window.")
    band_powers = xr.Dataset(coords=_build_coordinates(columns, name, z_range), attrs={"name": name})
    to_power = 2 * np.pi**2 / band_powers.k.values**3
    columns |= {key: columns[key] * to_power for key, (_, is_delta2) in units.items() if is_delta2}
    factor, is_delta2 = units.get("power") or units.get("upper_limit") or (1.0, False)
    row_factors = factor * (to_power if is_delta2 else np.ones_like(to_power))
    if covariance is not None:
        matrix = _load_matrix(covariance, "covariance", len(to_power)) * np.outer(row_factors, row_factors)
        _check_positive_definite(matrix)
        band_powers["covariance"] = ("bin", "other_bin"), matrix, {"units": "mK^4 Mpc^6"}
        columns["power_error"] = np.sqrt(matrix.diagonal())
    if window is not None:
        matrix = _load_matrix(window, "window", len(to_power)) * np.outer(row_factors, 1 / row_factors)
        band_powers["window"] = ("bin", "other_bin"), matrix, {"units": "1"}
    band_powers = band_powers.assign(_build_variables(columns, name, to_power, requires_errors=bool(units)))
    # Of eorlab's results, only those of the quadratic estimator have limits. Its errors include the signal's share.
    is_noise_weighted = not units and "upper_limit" not in columns and band_powers.power_error.any()
    band_powers.attrs["is_noise_weighted"] = int(is_noise_weighted)
    is_selected = np.isfinite(band_powers.power.values)
    if z_range:
        is_selected &= (z_range[0] <= band_powers.redshift.values) & (band_powers.redshift.values <= z_range[1])
    if not is_selected.any():
        raise EorlabError(
            f"{name} has no band power{f' between z = {z_range[0]:g} and {z_range[1]:g}' if z_range else ''}."
        )
    return _select_bins(band_powers, is_selected)


def is_band_power_file(path: PathLike) -> bool:
    """Return whether `path` is a text table, or a result of `recover` or `eorlab stats`, and so not a lightcone."""
    path = validate_input_file(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/about.npy") for name in archive.namelist())
    with suppress(OSError), path.open("rb") as stream, h5py.File(stream) as file:
        return file.attrs.get("eorlab_format") in ("statistics", "recovery")
    return path.suffix.lower() in TABLE_SUFFIXES


def _select_bins(band_powers: xr.Dataset, is_selected: np.ndarray) -> xr.Dataset:
    """Drop the other bins. With a window function, which refers to every bin, set their power to NaN instead."""
    if "window" in band_powers:
        return band_powers.assign({name: band_powers[name].where(is_selected) for name in ("power", "delta2")})
    return band_powers.isel(bin=is_selected, other_bin=is_selected, missing_dims="ignore")


def _read_source(table: PathLike | xr.Dataset, little_h: float) -> tuple[str, Columns, dict[str, tuple[float, bool]]]:
    """Return the name and the columns of `table`, and for a user's text table the units of its spectrum."""
    if isinstance(table, xr.Dataset):
        name = str(table.attrs.get("source", "the spectrum"))
        return name, merge_slices(extract_columns(table, name)), {}
    path = validate_input_file(table)
    if path.suffix.lower() in RESULT_SUFFIXES:
        return path.name, merge_slices(extract_columns(load_spectrum(path), path.name)), {}
    text = read_table(path)
    if not {"result", "eorlab_version"} <= set(text.names):
        return path.name, *read_columns(text, little_h)
    results = text.get_cells("result")
    selected = select_result(results, path.name)
    rows = [row for row, result in zip(text.rows, results, strict=True) if result == selected]
    columns = read_columns(replace(text, rows=tuple(rows), lines=text.lines[: len(rows)]), little_h)[0]
    return path.name, merge_slices({key: column for key, column in columns.items() if not np.isnan(column).all()}), {}


def _build_coordinates(columns: Columns, name: str, z_range: tuple[float, float] | None) -> dict[str, Any]:
    row_count = len(columns.get("power", columns.get("line", ())))
    if row_count > MAX_BINS:
        raise EorlabError(f"{name} has {row_count} bins, and at most {MAX_BINS} can be fitted. Average them first.")
    if frequencies := _read_axis(columns, "frequency", name):
        centre, low, high = (compute_redshift(values) for values in frequencies)
        frequencies = centre, high, low
    band = np.array([[np.mean(z_range), *z_range]] * row_count).T if z_range else None
    if (redshifts := _read_axis(columns, "redshift", name) or frequencies or band) is None:
        raise EorlabError(f"{name} gives no redshift or frequency. Add such a column, or give the band (`z_range`).")
    axes = {"redshift": tuple(redshifts)}
    perpendicular, parallel = (_read_axis(columns, axis, name) for axis in ("k_perp", "k_par"))
    if perpendicular and parallel:
        axes |= {"k_perp": perpendicular, "k_par": parallel, "k": tuple(np.hypot(perpendicular, parallel))}
    elif spherical := _read_axis(columns, "k", name):
        axes["k"] = spherical
    else:
        raise EorlabError(f"{name} has no column k, nor both k_perp and k_par. Add them, each with its unit.")
    _check_rows(axes["k"][0] > 0, columns, name, "k = 0. Remove that bin")
    coordinates: dict[str, Any] = {}
    for axis, values in axes.items():
        attributes = {"units": "1" if axis == "redshift" else "1/Mpc"}
        coordinates |= {
            axis + end: ("bin", array, attributes) for end, array in zip(("", "_low", "_high"), values, strict=True)
        }
    return coordinates


def _read_axis(columns: Columns, axis: str, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return the centre and the edges of each bin on `axis`, or None. Without edges, a bin is a point."""
    centre, low, high = (columns.get(axis + end) for end in ("", "_low", "_high"))
    if (low is None) != (high is None):
        raise EorlabError(f"{name} has only one of {axis}_low and {axis}_high. Give both edges, or only the centre.")
    if low is None or high is None:
        if centre is None:
            return None
        low = high = centre
    if centre is None and axis == "k":
        # The mean over the modes of a shell, in a form that also holds for equal edges.
        centre = 0.75 * (low + high) * (low**2 + high**2) / (low**2 + low * high + high**2)
    centre = (low + high) / 2 if centre is None else centre
    is_valid = (low >= 0) & (high >= low) & (centre >= 0) & ((axis != "frequency") | (low > 0))
    _check_rows(is_valid, columns, name, f"a blank or negative {axis}, or its edges reversed. Correct it")
    return centre, low, high


def _build_variables(columns: Columns, name: str, to_power: np.ndarray, requires_errors: bool) -> dict[str, Any]:
    if "power" not in columns and "upper_limit" not in columns:
        raise EorlabError(f"{name} has no column power, delta2 or upper_limit. Add one, with its unit.")
    blank = np.full(len(to_power), np.nan)
    power, error, noise, limit = (columns.get(key, blank) for key in SPECTRUM_COLUMNS)
    is_limit = np.isfinite(limit) | columns.get("is_upper_limit", np.zeros(len(blank))).astype(bool)
    if "noise_power" in columns:
        _check_rows(np.isfinite(noise) | np.isnan(power), columns, name, "no noise power. Give one, or 0")
    _check_rows(~(error < 0), columns, name, "a negative error. Give one standard deviation")
    power, modes = power - np.nan_to_num(noise), columns.get("modes", blank)
    if requires_errors:
        has_error = (error > 0) | is_limit | np.isnan(power) | (modes > 0)
        _check_rows(has_error, columns, name, "no error. Give power_error or a covariance, or mark it as upper_limit")
    # Where both a measurement and its limit are given, they imply the error.
    error = np.nan_to_num(np.where(np.isnan(error), (limit - power.clip(0)).clip(0) / LIMIT_SIGMAS, error))
    power = np.where(np.isnan(power) | ((error == 0) & np.isfinite(limit)), limit - LIMIT_SIGMAS * error, power)
    _check_rows(
        ~(is_limit & (error == 0) & (power <= 0)), columns, name, "a limit that is not positive. Give its error"
    )
    variables: dict[str, Any] = {
        "power": ("bin", power, {"units": POWER_UNIT}),
        "power_error": ("bin", error, {"units": POWER_UNIT}),
        "delta2": ("bin", power / to_power, {"units": "mK^2"}),
        "delta2_error": ("bin", error / to_power, {"units": "mK^2"}),
        "is_upper_limit": ("bin", is_limit),
    }
    return variables | ({"modes": ("bin", modes)} if "modes" in columns else {})


def _check_rows(is_valid: np.ndarray, columns: Columns, name: str, problem: str) -> None:
    if not is_valid.all():
        row = int(is_valid.argmin())
        location = f"Line {columns['line'][row]}" if "line" in columns else f"Bin {row}"
        raise EorlabError(f"{location} of {name} has {problem}.")


def _load_matrix(source: Any, description: str, row_count: int) -> np.ndarray:
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        if (path := validate_input_file(source)).suffix.lower() == ".npy":
            try:
                source = np.load(path)
            except ValueError as error:
                raise EorlabError(
                    f"{path.name} is not a NumPy array of numbers. Save the {description} again."
                ) from error
        else:
            table = read_table(path)
            source = np.column_stack([table.parse_column(name) for name in table.numeric_names])
    matrix = np.asarray(source, float)
    if matrix.shape != (row_count, row_count) or not np.isfinite(matrix).all():
        raise EorlabError(
            f"The {description} must be a finite {row_count} × {row_count} matrix, with a row and a column for each "
            f"row of the table; got shape {matrix.shape}."
        )
    return matrix


def _check_positive_definite(covariance: np.ndarray) -> None:
    if (covariance.diagonal() > 0).all():
        correlation = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
        if np.allclose(correlation, correlation.T, atol=1e-3) and np.linalg.eigvalsh(correlation)[0] > 0:
            return
    raise EorlabError("The covariance is not symmetric and positive definite. Check it, or give power_error instead.")
