"""Combine the per-band estimates into spherical, cylindrical and evolving power spectra."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import interpolate

from eorlab.fourier import compute_wavenumbers
from eorlab.lightcone import Lightcone
from eorlab.recovery.quadratic import BandPower
from eorlab.runtime.blas import use_single_blas_thread
from eorlab.statistics.evolving import POWER_UNITS, compute_central_redshifts
from eorlab.statistics.power import (
    LIMIT_SIGMAS,
    Bins,
    build_bin_coordinates,
    compute_bin_edges,
    compute_sky_rings,
    divide_or_nan,
    find_bin_indices,
)

BinIndexFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
# The assumed fractional difference between the power in a band that cannot measure a bin and that in the other bands.
UNMEASURED_BAND_SCATTER = 0.5
DIMENSIONLESS = {"units": "1"}


class BinnedPower(NamedTuple):
    """The `power`, its `error` and the subtracted `leakage`, over (block, bin). The last block is the whole band.

    `cosmic_error` is the fractional sample error. `covariance` and `window`, over (bin, bin), are for the last block.
    """

    power: np.ndarray
    error: np.ndarray
    leakage: np.ndarray
    cosmic_error: np.ndarray
    covariance: np.ndarray
    window: np.ndarray


@use_single_blas_thread()
def compute_recovered_spectra(
    lightcone: Lightcone,
    bands: Sequence[BandPower],
    bins: Bins,
    par_bins: Bins | None = None,
    perp_bins: Bins | None = None,
) -> xr.Dataset:
    """Return the spectra in the bins of `spherical_power` and `cylindrical_power` for `lightcone`.

    `par_bins` and `perp_bins` replace `bins` along k∥ and k⊥; the latter must give as many. Unmeasured bins are NaN.
    """
    k_perp, ring = compute_sky_rings(lightcone.shape[:2], lightcone.cell_size_mpc)
    k_par = compute_wavenumbers(lightcone.shape[2], lightcone.cell_sizes_mpc[2], real=True)
    k = np.hypot(k_perp[:, None], k_par)
    edges, perp_edges = compute_bin_edges(bins, k), compute_bin_edges(bins if perp_bins is None else perp_bins, k_perp)
    par_edges = compute_bin_edges(bins if par_bins is None else par_bins, k_par)
    bin_count, par_count = len(edges) - 1, len(par_edges) - 1

    def get_spherical_indices(perp_values: np.ndarray, par_values: np.ndarray) -> np.ndarray:
        return find_bin_indices(np.hypot(perp_values[:, None], par_values), edges)

    def get_cylindrical_indices(perp_values: np.ndarray, par_values: np.ndarray) -> np.ndarray:
        rows, columns = find_bin_indices(perp_values, perp_edges)[:, None], find_bin_indices(par_values, par_edges)
        return np.where((rows < bin_count) & (columns < par_count), rows * par_count + columns, bin_count * par_count)

    modes = np.broadcast_to(np.bincount(ring)[1:, None], k[1:].shape).ravel()
    totals = (
        np.bincount(get_spherical_indices(k_perp[1:], k_par).ravel(), weights, bin_count + 1)[:-1]
        for weights in (modes * k[1:].ravel(), modes)
    )
    coordinates = build_bin_coordinates("k", edges, divide_or_nan(*totals))
    coordinates |= build_bin_coordinates("k_perp", perp_edges) | build_bin_coordinates("k_par", par_edges)
    spherical = [_estimate_band_power(band, get_spherical_indices, bin_count) for band in bands]
    cylindrical = [_estimate_band_power(band, get_cylindrical_indices, bin_count * par_count) for band in bands]
    evolving = (np.concatenate([estimate[index][:-1] for estimate in spherical]) for index in range(4))
    variables = (
        _build_variables("", {"k": bin_count}, *_average_bands(bands, spherical))
        | _build_variables(
            "cylindrical_", {"k_perp": bin_count, "k_par": par_count}, *_average_bands(bands, cylindrical)
        )
        | _build_variables("evolving_", {"redshift": -1, "k": bin_count}, *evolving)
    )
    spectra = xr.Dataset(variables, coordinates | _build_redshift_coordinates(bands))
    for suffix in ("", "_error", "_upper_limit"):
        delta2 = spectra[f"power{suffix}"] * spectra.k**3 / (2 * np.pi**2)
        spectra[f"delta2{suffix}"] = delta2.assign_attrs(units="mK^2")
    little_h = lightcone.cosmology.h
    return spectra.assign_coords(
        {
            f"{name}_h": (spectra[name] / little_h).assign_attrs(units="h/Mpc").variable
            for name in ("k", "k_perp", "k_par")
        }
    )


def _build_variables(
    prefix: str,
    sizes: dict[str, int],
    power: np.ndarray,
    error: np.ndarray,
    leakage: np.ndarray,
    cosmic_error: np.ndarray,
    covariance: np.ndarray | None = None,
    window: np.ndarray | None = None,
) -> dict[str, Any]:
    """Name the estimates of the bins, whose dimensions are `sizes`. A bin dominated by leakage has only a limit."""
    axes, shape = tuple(sizes), tuple(sizes.values())
    is_measured = np.isfinite(power) & ~(leakage > np.maximum(power, 2 * error))
    # A limit does not rely on the subtraction of the leakage. It constrains a model, so it includes cosmic variance.
    upper_limit = (power + leakage).clip(0) + LIMIT_SIGMAS * np.hypot(error, cosmic_error * power.clip(0))
    columns = {
        "power": np.where(is_measured, power, np.nan),
        "power_error": np.where(is_measured, error, np.nan),
        "power_upper_limit": upper_limit,
        "leakage_power": leakage,
    }
    variables = {prefix + name: (axes, values.reshape(shape), POWER_UNITS) for name, values in columns.items()}
    mode_counts = 2 / np.where(cosmic_error > 0, cosmic_error, np.nan) ** 2
    variables[f"{prefix}modes"] = axes, mode_counts.reshape(shape), DIMENSIONLESS
    variables[f"{prefix}measured"] = axes, is_measured.reshape(shape), DIMENSIONLESS
    if covariance is not None and window is not None:
        pair_axes, is_pair = (*axes, *(f"other_{axis}" for axis in axes)), np.outer(is_measured, is_measured)
        covariance = np.where(is_pair, covariance, np.nan).reshape(2 * shape)
        window = np.where(np.isfinite(power)[:, None], window, np.nan).reshape(2 * shape)
        variables[f"{prefix}power_covariance"] = pair_axes, covariance, {"units": "mK^4 Mpc^6"}
        variables[f"{prefix}window"] = pair_axes, window, DIMENSIONLESS
    return variables


def _build_redshift_coordinates(bands: Sequence[BandPower]) -> dict[str, Any]:
    columns = []
    for power in bands:
        lightcone, edges = power.band.measurement.lightcone, power.band.channels.start + power.band.block_edges
        redshifts = lightcone.redshifts
        columns.append([compute_central_redshifts(lightcone, edges), redshifts[edges[:-1]], redshifts[edges[1:] - 1]])
    names = "redshift", "redshift_low", "redshift_high"
    return {name: ("redshift", values, DIMENSIONLESS) for name, values in zip(names, np.hstack(columns), strict=True)}


def _average_bands(bands: Sequence[BandPower], estimates: Sequence[BinnedPower]) -> BinnedPower:
    """Average the `estimates` of whole `bands` by volume. The result has no block axis.

    A bin is NaN unless the bands that measure it hold half of the unflagged channels. The power in the rest of the
    volume is extrapolated from those bands, with an error of `UNMEASURED_BAND_SCATTER` times its value.
    """
    powers, errors, leakages, cosmic_errors = (
        np.array([estimate[index][-1] for estimate in estimates]) for index in range(4)
    )
    cores = [band.band.unflagged[band.band.block_edges[0] : band.band.block_edges[-1]] for band in bands]
    lengths, unflagged_counts = np.array([(len(core), core.sum()) for core in cores]).T
    is_measured = np.isfinite(powers)
    has_coverage = unflagged_counts @ is_measured >= unflagged_counts.sum() / 2
    measured_lengths = lengths @ is_measured
    weights = lengths[:, None] * is_measured / np.where(has_coverage, measured_lengths, np.nan)
    power, leakage = (np.sum(weights * np.nan_to_num(values), 0) for values in (powers, leakages))
    extrapolation_error = UNMEASURED_BAND_SCATTER * (1 - measured_lengths / lengths.sum()) * power
    error = np.hypot(np.linalg.norm(weights * np.nan_to_num(errors), axis=0), extrapolation_error)
    covariance, window = np.zeros((2, len(power), len(power)))
    for row, estimate in zip(np.nan_to_num(weights), estimates, strict=True):
        covariance += np.outer(row, row) * np.nan_to_num(estimate.covariance)
        window += row[:, None] * np.nan_to_num(estimate.window)
    np.fill_diagonal(covariance, error**2)
    cosmic_error = np.linalg.norm(weights * np.nan_to_num(cosmic_errors), axis=0)
    return BinnedPower(power, error, leakage, cosmic_error, covariance, window)


def _estimate_band_power(band: BandPower, get_bin_indices: BinIndexFunction, bin_count: int) -> BinnedPower:
    """Estimate the power of `band` in mK² Mpc³. The model sets only the spectral shape within a bin."""
    lightcone = band.band.measurement.lightcone
    k_perp, ring_indices = compute_sky_rings(lightcone.shape[:2], lightcone.cell_size_mpc)
    k_perp, counts = k_perp[1:], np.bincount(ring_indices)[1:]
    ring_wavenumbers = np.array([ring.k for ring in band.band.rings])
    model = np.exp(
        interpolate.make_interp_spline(np.log(ring_wavenumbers), np.log(band.power.clip(1e-30)), 1)(np.log(k_perp))
    )
    index, modes = get_bin_indices(k_perp, band.k_par).ravel(), counts[:, None] * band.multiplicities
    total, mode_counts = (np.bincount(index, weights.ravel(), bin_count + 1)[:-1] for weights in (model * modes, modes))
    labels = get_bin_indices(ring_wavenumbers, band.k_par)
    amplitudes, model_power = band.estimate_amplitudes(labels, bin_count), divide_or_nan(total, mode_counts)
    # An interferometer does not sample k⊥ = 0. Those modes are assigned an uncertainty of 100% of the bin's power.
    zero_mode_counts = np.bincount(get_bin_indices(np.zeros(1), band.k_par)[0], band.multiplicities, bin_count + 1)[:-1]
    zero_mode_fractions = zero_mode_counts / (zero_mode_counts + mode_counts).clip(1)
    error = np.hypot(amplitudes.error, amplitudes.value * zero_mode_fractions[:, None])
    edges = band.band.block_edges
    volume_fractions = np.r_[np.diff(edges), np.ptp(edges)] / len(band.band.unflagged)
    scale = model_power * band.envelope[:, None]
    fractions = band.compute_window_fractions(labels, bin_count) * np.isfinite(model_power)
    fractions /= fractions.sum(1, keepdims=True).clip(1e-300)
    # Power that fails a null test is all treated as leakage, which leaves only its upper limit.
    vetoed = np.where(band.has_only_limits & (amplitudes.value > 2 * error), amplitudes.value, 0)
    return BinnedPower(
        (amplitudes.value - vetoed).T * scale,
        error.T * scale,
        (amplitudes.leakage + vetoed).T * scale,
        np.sqrt(2 / (band.band.independent_fraction * np.outer(volume_fractions, mode_counts.clip(1)))),
        amplitudes.covariance * np.outer(scale[-1], scale[-1]),
        fractions * model_power[:, None] / model_power,
    )
