"""The covariance between the bins of one or more statistics, over an ensemble."""

from collections.abc import Mapping
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from eorlab.errors import EorlabError

MIN_REALISATIONS = 3
# The variant of each statistic that enters the covariance.
DEFAULT_SELECTION = {"taper": "none", "plane": "xy"}
MAX_BINS = 2000
NO_COSMIC_VARIANCE_MESSAGE = (
    "These realisations are all constrained to one lightcone's statistics, so their covariance would be too small. "
    "Synthesise them with `cosmic_variance`."
)


def covariance(results: Mapping[str, xr.Dataset], statistics: str = "power_3d") -> xr.Dataset:
    """Compute the covariance of one statistic, or of several jointly, over the realisations of a validation.

    Parameters
    ----------
    results
        The return value of `validate`, or of `load_results` for a saved validation.
    statistics
        Names of results, joined by "+". Spectra are those with no taper, and functionals those of the xy planes.
        Bins with zero variance are excluded.

    Returns
    -------
    xarray.Dataset
        ``covariance`` and ``correlation`` over (bin, other_bin), and the ``mean`` and ``target`` of each bin, which the
        coordinates ``statistic``, ``place`` and ``unit`` describe. Coordinates such as ``k``, ``k_low`` and ``k_high``
        give its position, and are NaN in the bins of a statistic that has no such axis. Multiply the inverse by the
        attribute ``inverse_factor`` (Hartlap et al. 2007), which is NaN if the realisations are too few for an inverse.

    Examples
    --------
    >>> target, *others = (eorlab.simulate(cells=16, seed=seed) for seed in range(4))
    >>> matrix = eorlab.covariance(eorlab.validate(target, others, twins=0), "power_3d+ionised_cell_fraction")
    >>> matrix.statistic.values[-1].item(), matrix.correlation.dims
    ('ionised_cell_fraction', ('bin', 'other_bin'))
    """
    if error_message := find_covariance_error(results):
        raise EorlabError(error_message)
    names = parse_statistic_names(statistics, [name for name in results if "realisations" in results[name]])
    parts = [_flatten_result(name, results[name]) for name in names]
    axes = {axis: part[axis].attrs for part in parts for axis in part.coords}
    for part in parts:
        missing = np.full(part.sizes["bin"], np.nan)
        part.coords.update({axis: ("bin", missing, attrs) for axis, attrs in axes.items() if axis not in part.coords})
    bins = xr.concat(parts, "bin")
    realisation_count, samples = bins.sizes["realisation"], bins.realisations.values
    bins = bins.isel(bin=np.ptp(samples, axis=0) > 0)
    if bins.sizes["bin"] > MAX_BINS:
        raise EorlabError(
            f"A covariance of {statistics} would have {bins.sizes['bin']} bins; the maximum is {MAX_BINS}. "
            "Use a shorter `z_range`."
        )
    deviations = (bins.realisations - bins["mean"]).values
    matrix = deviations.T @ deviations / (realisation_count - 1)
    std, degrees_of_freedom = np.diag(matrix) ** 0.5, realisation_count - bins.sizes["bin"] - 2
    dims = ("bin", "other_bin")
    return (
        bins.drop_vars("realisations")
        .assign(
            covariance=(dims, matrix, {"long_name": "Covariance, in the product of its bins' units"}),
            correlation=(dims, matrix / np.outer(std, std), {"units": "1", "long_name": "Correlation"}),
        )
        .assign_attrs(
            results["scorecard"].attrs,
            inverse_factor=degrees_of_freedom / (realisation_count - 1) if degrees_of_freedom > 0 else np.nan,
        )
        .assign_attrs(realisation_count=realisation_count)
    )


def tabulate_covariance(matrix: xr.Dataset) -> pd.DataFrame:
    """Return a result of `covariance` with one row per bin: its position, unit, mean, target and row of the matrix.

    The entry of row i in column ``covariance_j`` has the product of the units of bins i and j.
    """
    bin_indices = np.arange(matrix.sizes["bin"])
    columns = {"bin": bin_indices, "statistic": matrix.statistic.values, "place": matrix.place.values}
    for name, axis in matrix.coords.items():
        if unit := axis.attrs.get("units"):
            columns[str(name) if unit == "1" else f"{name} [{unit}]"] = axis.values
    columns |= {name: matrix[name].values for name in ("unit", "mean", "target")}
    columns |= {f"covariance_{index}": matrix.covariance.values[:, index] for index in bin_indices}
    return pd.DataFrame(columns | {name: matrix.attrs[name] for name in ("realisation_count", "inverse_factor")})


def find_covariance_error(results: Mapping[str, xr.Dataset]) -> str | None:
    """Return the reason why the realisations in `results` cannot give a covariance, or None if they can."""
    if results["histogram"].sizes["realisation"] < MIN_REALISATIONS:
        return f"A covariance needs {MIN_REALISATIONS} realisations or more, made with `cosmic_variance`."
    attributes = results["scorecard"].attrs
    # Files that predate the cosmic_variance setting lack this attribute, and none of their syntheses had it.
    if attributes.get("ensemble", "narrow") != "narrow":
        return None
    if names := attributes.get("without_cosmic_variance"):
        return (
            f"Of {results['histogram'].sizes['realisation']} realisations, these have no cosmic variance and would "
            f"make the covariance too small: {names}. Exclude them from the validation."
        )
    return NO_COSMIC_VARIANCE_MESSAGE


def parse_statistic_names(statistics: str, available: list[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in statistics.split("+")))
    if unknown := [name for name in names if name not in available]:
        raise EorlabError(f"There is no statistic {unknown[0]!r}. Valid names, joined by +: {', '.join(available)}.")
    return names


def _flatten_result(name: str, result: xr.Dataset) -> xr.Dataset:
    selection = {axis: value for axis, value in DEFAULT_SELECTION.items() if axis in result.target.dims}
    target, realisations = result.target.sel(selection), result.realisations.sel(selection)
    axis_labels = [
        [f"{axis} = {value:.4g}" if isinstance(value, float) else str(value) for value in target[axis].values.tolist()]
        for axis in target.dims
    ]
    samples = realisations.values.reshape(len(realisations), -1)
    labels = {
        "statistic": [name] * target.size,
        "place": [", ".join(label_parts) for label_parts in product(*axis_labels)],
        "unit": [target.units] * target.size,
    }
    positions = {
        str(axis): ("bin", values.broadcast_like(target).transpose(*target.dims).values.ravel(), values.attrs)
        for axis, values in target.coords.items()
        if values.dims and values.dtype.kind == "f" and axis != "modes"
    }
    return xr.Dataset(
        {
            "realisations": (("realisation", "bin"), samples),
            "mean": ("bin", samples.mean(0)),
            "target": ("bin", target.values.ravel()),
        },
        {label: ("bin", values) for label, values in labels.items()} | positions,
    )
