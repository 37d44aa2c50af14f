"""Summarise a chain as an xarray Dataset, and store it in a file that ArviZ reads."""

import json
from typing import Any

import emcee
import numpy as np
import xarray as xr

from eorlab.inference.posterior.likelihood import Likelihood
from eorlab.inference.posterior.sampler import Chain
from eorlab.inference.prior import Prior
from eorlab.io.results import load_results, save_results
from eorlab.io.storage import PathLike, StoredFormat
from eorlab.provenance import to_json
from eorlab.statistics.evolving import POWER_UNITS

CHAIN = StoredFormat("chain", 1)
# Chain lengths, in units of the longest autocorrelation time.
CONVERGENCE_FACTOR = 50
BURN_IN_FACTOR = 5
MIN_P_VALUE = 1e-3


def summarise_spectrum_fit(chain: Chain, likelihood: Likelihood) -> xr.Dataset:
    """Extend `summarise_chain` with the measured and best-fitting spectra of `likelihood`, and their χ²."""
    spectrum = likelihood.model(_get_best_fit(chain, likelihood.prior)[None])[0]
    chi2 = float(likelihood.compute_chi2(spectrum))
    posterior = summarise_chain(chain, likelihood.prior).assign(
        fitted=("bin", spectrum, POWER_UNITS), **get_data_variables(likelihood)
    )
    return posterior.assign_attrs(
        chi2=chi2, degrees_of_freedom=likelihood.degrees_of_freedom, p_value=likelihood.compute_p_value(chi2)
    )


def summarise_chain(chain: Chain, prior: Prior) -> xr.Dataset:
    """Summarise `chain`. `samples` over (chain, draw, parameter) has every step; the intervals exclude `burn_in`.

    Only the free parameters of `prior` appear, in the units of their `label`. `warnings` is a list of strings.
    """
    steps, _, parameter_count = chain.unit_coordinates.shape
    times, burn_in, required_steps = np.ones(parameter_count), 0, 1
    if not chain.is_independent:
        times = compute_autocorrelation_times(chain.unit_coordinates)
        burn_in = min(steps // 2, round(BURN_IN_FACTOR * times.max()))
        required_steps = round(CONVERGENCE_FACTOR * times.max())
    samples = prior.from_unit_cube(chain.unit_coordinates)[..., prior.free]
    posterior = prior.to_dataset().isel(parameter=prior.free)
    posterior = posterior.assign(
        samples=(("chain", "draw", "parameter"), samples.swapaxes(0, 1)),
        log_probability=(("chain", "draw"), chain.log_probability.T),
        **compute_intervals(samples[burn_in:].reshape(-1, samples.shape[2]), "parameter"),
        best_fit=("parameter", _get_best_fit(chain, prior)[prior.free]),
        autocorrelation_time=("parameter", times, {"units": "steps"}),
        at_prior_edge=(("parameter", "end"), _detect_prior_edges(chain.unit_coordinates[burn_in:])),
    ).assign_attrs(
        burn_in=burn_in,
        steps_needed=required_steps,
        converged=int(steps >= required_steps),
        acceptance=float(np.diff(chain.unit_coordinates, axis=0).any(2).mean()),
        failures=chain.failures,
        fixed=to_json(prior.fixed),
    )
    return posterior.assign_attrs(warnings=_collect_warnings(posterior))


def compute_intervals(samples: np.ndarray, axis: str) -> dict[str, Any]:
    """Return the median and the 68% and 95% intervals of each column of `samples`, over dimension `axis`."""
    quantiles = np.quantile(samples, [0.5, 0.16, 0.84, 0.025, 0.975], 0)
    ends = axis, "end"
    return {
        "median": (axis, quantiles[0]),
        "interval_68": (ends, quantiles[1:3].T),
        "interval_95": (ends, quantiles[3:].T),
    }


def _get_best_fit(chain: Chain, prior: Prior) -> np.ndarray:
    return prior.from_unit_cube(
        chain.unit_coordinates[np.unravel_index(chain.log_probability.argmax(), chain.log_probability.shape)]
    )


def get_data_variables(likelihood: Likelihood) -> dict[str, Any]:
    errors = np.sqrt(likelihood.covariance.diagonal())
    return {"measured": ("bin", likelihood.data, POWER_UNITS), "error": ("bin", errors, POWER_UNITS)}


def compute_autocorrelation_times(unit_coordinates: np.ndarray) -> np.ndarray:
    """Return each parameter's time in steps, or the chain length if a walker never moved."""
    with np.errstate(invalid="ignore", divide="ignore"):
        times = emcee.autocorr.integrated_time(unit_coordinates, tol=0)
    # The estimate is biased low for a short chain. The stretch move never decorrelates in under ten steps.
    return np.nan_to_num(times, nan=len(unit_coordinates)).clip(10)


def get_post_burn_in_samples(posterior: xr.Dataset) -> xr.DataArray:
    return posterior.samples.isel(draw=slice(posterior.attrs["burn_in"], None))


def to_json_values(posterior: xr.Dataset) -> dict[str, Any]:
    """Return the content of `eorlab infer --json` for `posterior`."""
    columns = ("median", "interval_68", "interval_95", "best_fit", "autocorrelation_time", "at_prior_edge")
    values: dict[str, Any] = {
        str(name): {column: posterior[column].sel(parameter=name).values.tolist() for column in columns}
        for name in posterior.parameter.values
    }
    for name in posterior.derived.values if "derived" in posterior.dims else ():
        values[str(name)] = {
            column: posterior[f"derived_{column}"].sel(derived=name).values.tolist() for column in columns[:3]
        }
    if "neutral_fraction" in posterior:
        history = {"redshift": "redshift", "median": "neutral_fraction"}
        history |= {f"interval_{level}": f"neutral_fraction_{level}" for level in (68, 95)}
        values["neutral_fraction"] = {key: posterior[name].values.tolist() for key, name in history.items()}
    attributes = posterior.attrs
    for name, value in json.loads(attributes["fixed"]).items():
        values[name] = {"median": value, "interval_68": [value] * 2, "interval_95": [value] * 2, "fixed": True}
    if "log_cmb_over_spin" in posterior:
        history = {"median": "log_cmb_over_spin"} | {f"interval_{n}": f"log_cmb_over_spin_{n}" for n in (68, 95)}
        columns_by_redshift = {key: posterior[name].values.tolist() for key, name in history.items()}
        columns_by_redshift = {"redshift": posterior.redshift.values.tolist()} | columns_by_redshift
        values["log_cmb_over_spin_history" if "log_cmb_over_spin" in values else "log_cmb_over_spin"] = (
            columns_by_redshift
        )
    if "heating" in attributes:
        values["heating"] = attributes["heating"]
    numeric_names = ("burn_in", "steps_needed", "acceptance", "chi2", "degrees_of_freedom", "p_value", "failures")
    values["diagnostics"] = {
        "converged": bool(attributes["converged"]),
        "good_fit": bool(attributes["p_value"] >= MIN_P_VALUE),
        "steps": posterior.sizes["draw"],
        **{name: np.asarray(attributes[name]).item() for name in numeric_names},
        "warnings": attributes["warnings"],
    }
    extra_settings = {name: attributes[name] for name in ("sensitivity", "eorlab_version") if name in attributes}
    values["settings"] = json.loads(attributes["settings"]) | extra_settings
    return values


def save_posterior(posterior: xr.Dataset, path: PathLike, *, overwrite: bool = False) -> None:
    """Save a posterior to a file that `load_posterior` and `arviz.from_netcdf` open.

    Parameters
    ----------
    posterior
        From `infer` or `load_posterior`.
    path
        The file, usually named ``.h5``. The summary statistics are stored in its group ``summary``.
    overwrite
        Replace an existing file.

    Examples
    --------
    >>> eorlab.save_posterior(eorlab.infer(eorlab.simulate()), "chain.h5")  # doctest: +SKIP
    """
    numbered = posterior.assign_coords({axis: np.arange(posterior.sizes[axis]) for axis in ("chain", "draw")})
    draws = numbered.samples.drop_vars("label").to_dataset("parameter")
    for name, label in zip(posterior.parameter.values, posterior.label.values, strict=True):
        draws[name].attrs["long_name"] = str(label)
    summary = posterior.drop_dims("draw").assign_attrs(warnings=to_json(posterior.attrs["warnings"]))
    groups, burn_in = {"summary": summary}, posterior.attrs["burn_in"]
    for prefix, part in (("", slice(burn_in, None)), ("warmup_", slice(burn_in))):
        groups[f"{prefix}posterior"] = draws.isel(draw=part)
        groups[f"{prefix}sample_stats"] = xr.Dataset({"lp": numbered.log_probability.isel(draw=part)})
    record = {name: posterior.attrs[name] for name in ("eorlab_version", "settings")}
    save_results(path, groups, CHAIN, attributes=record, overwrite=overwrite)


def load_posterior(path: PathLike) -> xr.Dataset:
    """Load a posterior that `save_posterior` or ``eorlab infer --out`` wrote.

    Parameters
    ----------
    path
        The file.

    Returns
    -------
    xarray.Dataset
        The posterior, as returned by `infer`.

    Examples
    --------
    >>> eorlab.load_posterior("chain.h5").interval_68  # doctest: +SKIP
    """
    tree = load_results(path, CHAIN)
    summary = tree["summary"].to_dataset().assign_attrs(warnings=json.loads(tree["summary"].attrs["warnings"]))
    draws, statistics = (
        xr.concat([tree[f"warmup_{group}"].to_dataset(), tree[group].to_dataset()], "draw")
        for group in ("posterior", "sample_stats")
    )
    samples = np.stack([draws[name].values for name in summary.parameter.values], -1)
    return summary.assign(
        samples=(("chain", "draw", "parameter"), samples), log_probability=(("chain", "draw"), statistics.lp.values)
    )


def _detect_prior_edges(unit_coordinates: np.ndarray) -> np.ndarray:
    """Return, over (parameter, end), whether the marginal density at the prior's edge is at least half its peak."""
    counts = np.array([np.histogram(column, 20, (0, 1))[0] for column in np.moveaxis(unit_coordinates, -1, 0)])
    return counts[:, [0, -1]] >= counts.max(1, keepdims=True) / 2


def _collect_warnings(posterior: xr.Dataset) -> list[str]:
    attributes, warnings = posterior.attrs, []
    if not attributes["converged"]:
        warnings.append(
            f"The chain has not converged in {posterior.sizes['draw']} steps. "
            f"Run at least {attributes['steps_needed']} (`steps`); a short chain may underestimate that."
        )
    for name, (low, high) in zip(posterior.parameter.values, posterior.at_prior_edge.values, strict=True):
        if low and high:
            warnings.append(f"{name} fills its prior: it is unconstrained, and the prior sets its interval.")
        elif low or high:
            side = "lower" if low else "upper"
            warnings.append(
                f"{name} is pressed against the {side} end of its prior, which sets that end of its interval."
            )
    if attributes["failures"]:
        warnings.append(f"The model was not finite at {attributes['failures']} proposed points, which were rejected.")
    return warnings
