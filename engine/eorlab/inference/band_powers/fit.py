"""Fit the emulator to a table of band powers, and summarise the posterior beside the prior."""

import hashlib
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from eorlab.errors import EorlabError
from eorlab.inference.band_powers.constraints import HISTORY_REDSHIFTS, compute_optical_depth, parse_constraints
from eorlab.inference.band_powers.likelihood import TableLikelihood
from eorlab.inference.band_powers.model import (
    FIT_PRIOR,
    HEATING_PARAMETERS,
    K_NODES,
    REDSHIFT_RANGE,
    REPORTED_PARAMETERS,
    emulate_state,
)
from eorlab.inference.band_powers.table import load_band_powers
from eorlab.inference.posterior.chain_summary import MIN_P_VALUE, compute_intervals, summarise_chain
from eorlab.inference.posterior.sampler import Chain
from eorlab.inference.posterior.tempering import iter_tempered_chain
from eorlab.inference.prior import Prior, Range
from eorlab.inference.settings import InferSettings
from eorlab.provenance import build_provenance
from eorlab.runtime.steps import Progress, finish

# The walkers and the steps per stage of the preliminary fits, which set the covariance.
PRELIMINARY_SAMPLING = 256, 12
# The final fit has as many walkers as this many evaluations of the emulator in each step allow.
EVALUATION_BUDGET = 24_000
WALKER_RANGE = 1024, 4096
STEPS_PER_STAGE = 24
PRELIMINARY_FIT_COUNT = 2
CHAIN_COUNT = 4
LIGHTCONE_SETTINGS = ("statistic", "mocks", "hours")
DEFAULT_SKY_AREA_DEG2 = 16.0
# A fit below MIN_P_VALUE is refused if its χ² per degree of freedom exceeds this, and otherwise has its errors scaled.
MAX_REDUCED_CHI2 = 1.5
# A quantity is unconstrained if its 68% interval is at least this fraction of the prior's.
UNCONSTRAINED_WIDTH = 0.8
DERIVED_PRIOR = Prior(
    ("n_ion", "mean_neutral_fraction", "log_cmb_over_spin"),
    ("N_ion", "mean x_HI", "log₁₀ T_CMB / T_S"),
    np.array([1, 0, -4.0]),
    np.array([1000, 1, 1.5]),
    logarithmic=("n_ion",),
)


def iter_table_fit(
    band_powers: xr.Dataset,
    settings: InferSettings,
    fix: Mapping[str, float] | None = None,
    ranges: Mapping[str, Range] | None = None,
) -> Generator[Progress, None, xr.Dataset]:
    """Return the posterior of `band_powers`, from `load_band_powers` or any spectrum that it accepts."""
    if names := [name for name in LIGHTCONE_SETTINGS if getattr(settings, name) != InferSettings.param[name].default]:
        raise EorlabError(f"{names[0]}={getattr(settings, names[0])!r} applies only to a lightcone. Leave it out.")
    table = band_powers if "is_upper_limit" in band_powers else load_band_powers(band_powers)
    name, rng = table.attrs.get("name", "the table"), np.random.default_rng(settings.seed)
    table, is_fitted, warnings = _select_bins(table, name)
    prior, is_heated = _restrict_prior(fix, ranges, settings.assume_heated), settings.assume_heated
    likelihood = TableLikelihood(
        table,
        is_fitted,
        prior,
        parse_constraints(settings.constraints or ""),
        assume_heated=is_heated,
        sky_area_deg2=settings.sky_area_deg2 or DEFAULT_SKY_AREA_DEG2,
    )
    yield Progress(0, 1, "Sampling")
    variance_scale = 1.0
    for _ in range(PRELIMINARY_FIT_COUNT if likelihood.is_detection.any() else 0):
        chain = finish(iter_tempered_chain(likelihood, *PRELIMINARY_SAMPLING, rng))
        likelihood.set_reference_power(
            likelihood.predict_power(prior.from_unit_cube(chain.unit_coordinates[-1])).mean(0)
        )
        goodness = _test_fit(likelihood, chain)
        reduced_chi2 = goodness["chi2"] / goodness["degrees_of_freedom"]
        variance_scale = reduced_chi2 if goodness["p_value"] < MIN_P_VALUE and reduced_chi2 < MAX_REDUCED_CHI2 else 1
    if variance_scale > 1:
        likelihood.variance_scale = variance_scale
        warnings.append(
            f"The bins scatter more than their errors allow, so those are scaled by {variance_scale**0.5:.2f}."
        )
    walkers = CHAIN_COUNT * (int(np.clip(EVALUATION_BUDGET / likelihood.redshift_count, *WALKER_RANGE)) // CHAIN_COUNT)
    chain = yield from iter_tempered_chain(likelihood, walkers, STEPS_PER_STAGE, rng)
    likelihood.variance_scale = 1
    goodness = _test_fit(likelihood, chain)
    if goodness["p_value"] < MIN_P_VALUE and goodness["chi2"] >= MAX_REDUCED_CHI2 * goodness["degrees_of_freedom"]:
        raise EorlabError(
            f"No model fits {name} (χ² = {goodness['chi2']:.0f} for {goodness['degrees_of_freedom']} degrees of "
            "freedom), so there are no intervals. Check its units and errors and that the noise power is subtracted, "
            f"and mark bins with foregrounds as upper limits{', or leave out `assume_heated`' if is_heated else ''}."
        )
    posterior = _summarise_samples(likelihood, chain, is_heated, rng)
    fitted = table.drop_dims("other_bin", errors="ignore").isel(bin=is_fitted)
    posterior = posterior.assign(_summarise_predictions(likelihood, chain, is_fitted, fitted))
    identity = {
        "table": name,
        "band_powers": hashlib.sha256(fitted.power.values.tobytes()).hexdigest()[:16],
        **{key: getattr(settings, key) for key in ("assume_heated", "constraints", "sky_area_deg2", "seed")},
        "prior": dict(zip(prior.names, np.column_stack([prior.low, prior.high]), strict=True)),
    }
    return posterior.assign_attrs(
        build_provenance(**identity),
        **goodness,
        statistic="band powers",
        heating="assumed saturated" if is_heated else "marginalised",
        warnings=warnings + _collect_warnings(posterior, fitted) + posterior.attrs["warnings"],
    )


def _select_bins(table: xr.Dataset, name: str) -> tuple[xr.Dataset, np.ndarray, list[str]]:
    """Return `table`, the mask of its bins that the emulator covers, and a warning about any others."""
    k, redshifts, is_measured = table.k.values, table.redshift.values, np.isfinite(table.power.values)
    is_fitted = is_measured & (K_NODES[0] <= k) & (k <= K_NODES[-1])
    is_fitted &= (REDSHIFT_RANGE[0] <= redshifts) & (redshifts <= REDSHIFT_RANGE[1])
    limits = f"k = {K_NODES[0]:g} to {K_NODES[-1]:g} /Mpc and z = {REDSHIFT_RANGE[0]:g} to {REDSHIFT_RANGE[1]:g}"
    if not is_fitted.any():
        raise EorlabError(f"{name} has no bin within {limits}, which the emulator covers. Check its units.")
    count = (is_measured & ~is_fitted).sum()
    warnings = [f"Left out {count} of {is_measured.sum()} bins: the emulator covers only {limits}."] if count else []
    if "window" not in table:  # a window function refers to every bin
        table, is_fitted = table.isel(bin=is_fitted, other_bin=is_fitted, missing_dims="ignore"), is_fitted[is_fitted]
    return table, is_fitted, warnings


def _restrict_prior(fix: Mapping[str, float] | None, ranges: Mapping[str, Range] | None, assume_heated: bool) -> Prior:
    if not assume_heated:
        return FIT_PRIOR.restrict(fix, ranges)
    if names := [name for name in HEATING_PARAMETERS if name in {**(fix or {}), **(ranges or {})}]:
        raise EorlabError(f"{names[0]} has no effect on saturated heating. Leave it out, or `assume_heated`.")
    unused = {name: float(FIT_PRIOR.low[FIT_PRIOR.names.index(name)]) for name in HEATING_PARAMETERS}
    return FIT_PRIOR.restrict(unused | dict(fix or {}), ranges)


def _test_fit(likelihood: TableLikelihood, chain: Chain) -> dict[str, Any]:
    """Return the least χ² in the last step of `chain`, with its p-value. A limit counts only where it is exceeded."""
    residuals, excesses = likelihood.compute_residuals(likelihood.prior.from_unit_cube(chain.unit_coordinates[-1]))
    chi2 = (residuals**2).sum(1) + (excesses.clip(0) ** 2).sum(1)
    # The best of a finite sample is above the true minimum, so no degree of freedom is subtracted for the parameters.
    count = max(1, likelihood.constraint_count + int((excesses[chi2.argmin()] > 0).sum()))
    return {"chi2": float(chi2.min()), "degrees_of_freedom": count, "p_value": float(special.chdtrc(count, chi2.min()))}


def _summarise_samples(
    likelihood: TableLikelihood, chain: Chain, assume_heated: bool, rng: np.random.Generator
) -> xr.Dataset:
    """Summarise the last step of `chain`, and a sample of the prior under names that begin with ``prior_``."""
    prior, (_, walkers, dimensions) = likelihood.prior, chain.unit_coordinates.shape
    indices = [prior.names.index(name) for name in REPORTED_PARAMETERS if not (assume_heated and name == "log_lx")]
    reported = replace(
        prior,
        names=tuple(prior.names[index] for index in indices),
        labels=tuple(prior.labels[index] for index in indices),
        low=prior.low[indices],
        high=prior.high[indices],
    ) + DERIVED_PRIOR.select(slice(2 if assume_heated else 3))
    variables: dict[str, Any] = {}
    order = rng.permutation(walkers)
    for prefix, coordinates in ("prior_", rng.random((walkers, dimensions))), ("", chain.unit_coordinates[-1, order]):
        values = prior.from_unit_cube(coordinates)
        histories, derived = _compute_histories(likelihood, values, assume_heated)
        samples = np.column_stack([values[:, indices], derived])[:, : len(reported.names)].clip(
            reported.low, reported.high
        )
        variables |= {
            prefix + key: item for key, item in compute_intervals(samples[:, reported.free], "parameter").items()
        }
        optical_depth = compute_optical_depth(emulate_state(values, HISTORY_REDSHIFTS, assume_heated).neutral_fraction)
        for name, history in (histories | {"optical_depth": optical_depth}).items():
            variables |= _name_intervals(prefix + name, history, ("redshift",) * (history.ndim - 1))
    unit_coordinates = reported.to_unit_cube(samples).reshape(-1, CHAIN_COUNT, int(reported.free.sum()))
    log_probability = chain.log_probability[-1, order].reshape(-1, CHAIN_COUNT)
    posterior = summarise_chain(Chain(unit_coordinates, log_probability, 0, is_independent=True), reported)
    centres, low, high = likelihood.geometry.band_redshifts.T
    neutral_fraction = histories["neutral_fraction"]
    return posterior.assign(
        **variables,
        neutral_fraction_samples=(("sample", "redshift"), neutral_fraction),
        neutral_fraction_correlation=(("redshift", "other_redshift"), np.atleast_2d(np.corrcoef(neutral_fraction.T))),
        truth=("parameter", np.full(posterior.sizes["parameter"], np.nan)),
    ).assign_coords(redshift=centres, redshift_low=("redshift", low), redshift_high=("redshift", high))


def _compute_histories(
    likelihood: TableLikelihood, values: np.ndarray, assume_heated: bool
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the gas's state in each band, and the quantities of `DERIVED_PRIOR`, for each row of `values`."""
    weights = likelihood.geometry.band_weights.T
    state = emulate_state(values, likelihood.geometry.redshift_nodes, assume_heated)
    neutral_fraction = state.neutral_fraction @ weights
    cold_fraction = (state.neutral_fraction * 10**state.log_cmb_over_spin) @ weights
    log_ratio = np.log10(cold_fraction / neutral_fraction)
    mean_log_ratio = np.log10(cold_fraction.sum(1) / neutral_fraction.sum(1))
    histories = {"neutral_fraction": neutral_fraction} | ({} if assume_heated else {"log_cmb_over_spin": log_ratio})
    return histories, np.column_stack([(state.n_ion @ weights).mean(1), neutral_fraction.mean(1), mean_log_ratio])


def _summarise_predictions(
    likelihood: TableLikelihood, chain: Chain, is_fitted: np.ndarray, fitted: xr.Dataset
) -> dict[str, Any]:
    """Return the data in `fitted` and the posterior of their expected Δ², over ``bin``."""
    power = likelihood.predict_power(likelihood.prior.from_unit_cube(chain.unit_coordinates[-1]))[:, is_fitted]
    names = [name for name in ("k", "k_perp", "k_par", "delta2", "delta2_error", "is_upper_limit") if name in fitted]
    return {
        **{name: fitted[name].variable for name in names},
        "band": ("bin", likelihood.geometry.band_indices[is_fitted]),
        **_name_intervals("predicted_delta2", power * fitted.k.values**3 / (2 * np.pi**2), ("bin",), units="mK^2"),
    }


def _name_intervals(name: str, samples: np.ndarray, dims: tuple[str, ...], **attributes: str) -> dict[str, Any]:
    """Return the median of `samples` as `name`, and their intervals as `name`_68 and `name`_95."""
    intervals = compute_intervals(samples, "")
    return {name: (dims, intervals["median"][1], attributes)} | {
        f"{name}_{level}": ((*dims, "end"), intervals[f"interval_{level}"][1], attributes) for level in (68, 95)
    }


def _collect_warnings(posterior: xr.Dataset, fitted: xr.Dataset) -> list[str]:
    warnings = []
    if fitted.is_upper_limit.all():
        warnings.append("The table has only upper limits: they exclude models, and the prior shapes what remains.")
    for name, label in ("neutral_fraction", "x_HI"), ("log_cmb_over_spin", "T_CMB / T_S"):
        if name in posterior:
            width, prior_width = (
                posterior[f"{prefix}{name}_68"].diff("end").squeeze("end") for prefix in ("", "prior_")
            )
            if len(redshifts := posterior.redshift.values[width >= UNCONSTRAINED_WIDTH * prior_width]):
                listed = ", ".join(f"{redshift:.3g}" for redshift in redshifts)
                warnings.append(
                    f"The data say little about {label} at z = {listed}: its interval is about the prior's."
                )
    return warnings
