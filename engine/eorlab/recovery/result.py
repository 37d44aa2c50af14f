"""Assemble the result of a recovery from its sub-bands, and summarise it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.lightcone.recovered_maps import build_grid_attributes
from eorlab.provenance import build_provenance
from eorlab.recovery.power import compute_recovered_spectra
from eorlab.recovery.quadratic import DETECTION_SIGMAS, BandPower
from eorlab.recovery.settings import GAUSSIAN_PROCESS, RecoverySettings
from eorlab.statistics.power import get_bin_edges

# The prefix in a result of each spectrum, by its name in `eorlab stats`.
SPECTRUM_PREFIXES = {"power_3d": "", "power_cylindrical": "cylindrical_", "eps": "evolving_"}


@dataclass(frozen=True, eq=False)
class SubBandResult:
    """One sub-band's estimators, its `significance` and `null_tests`, and its `maps` unless they are skipped."""

    powers: list[BandPower]
    significance: float
    null_tests: xr.Dataset
    maps: xr.Dataset | None
    warnings: list[str]

    @property
    def lightcone(self) -> Lightcone:
        return self.powers[0].band.measurement.lightcone


def build_result(lightcone: Lightcone, parts: Sequence[SubBandResult], settings: RecoverySettings) -> xr.Dataset:
    """Combine `parts`, the consecutive sub-bands of `lightcone`, into the result of `recover`."""
    powers = [power for part in parts for power in part.powers]
    measurement, significance = powers[0].band.measurement, max(part.significance for part in parts)
    result = compute_recovered_spectra(parts[0].lightcone, powers, *settings.get_bins(lightcone.cosmology.h))
    _check_noise_level(powers, result)
    if len(parts) > 1 or settings.band_width_mhz:
        result = result.merge(_compute_sub_band_spectra(parts, result))
    if len(maps := [part.maps for part in parts if part.maps is not None]) == len(parts):
        result = _join_maps(lightcone, maps).merge(result)
    null_tests = xr.concat([part.null_tests for part in parts], "part")
    result = result.merge(null_tests.isel(part=abs(null_tests.null_test_sigmas).fillna(-1).argmax("part")))
    warnings = [*measurement.notes]
    for part in parts:
        low, high = part.lightcone.frequencies_mhz[[-1, 0]]
        warnings += [f"{low:.1f} to {high:.1f} MHz: " * (len(parts) > 1) + warning for warning in part.warnings]
    result.attrs = build_provenance(**settings.as_dict()) | build_grid_attributes(lightcone)
    return result.assign_attrs(
        source=lightcone.name,
        noise_from=measurement.noise_source,
        foregrounds=int(any(power.model.has_foregrounds for power in powers)),
        detected=int(significance >= DETECTION_SIGMAS),
        significance=significance,
        warnings="\n".join(warnings),
    )


def summarise_recovery(result: xr.Dataset) -> list[str]:
    """Return a summary paragraph of `result`, followed by its warnings."""
    cleaning = json.loads(result.settings)["cleaning"]
    lines = [f"The noise is from {result.noise_from}."]
    if cleaning == GAUSSIAN_PROCESS:
        lines.append("Foregrounds were found and removed." if result.foregrounds else "No foregrounds were found.")
    if result.detected and "band" in result.dims:
        count, significance = int(result.band_detected.sum()), result.significance
        lines.append(
            f"The signal is detected in {count} of {result.sizes['band']} bands, at up to {significance:.0f}σ."
        )
    elif result.detected:
        lines.append(f"The signal is detected at {result.significance:.0f}σ.")
        if "signal" in result and np.isfinite(fraction := result.ionised_probability.values.mean(dtype=float)):
            lines.append(f"About {fraction:.0%} of the cells are fully ionised.")
    if "null_test" in result.dims:  # absent from the files of earlier versions
        applies = result.null_test_sigmas.notnull()
        lines.append(f"Null tests passed: {int((result.null_test_passed & applies).sum())} of {int(applies.sum())}.")
    lines.append(f"The power is measured in {int(result.measured.sum())} of {result.sizes['k']} bins in k.")
    return [" ".join(lines), *result.warnings.splitlines()]


def split_spectra(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """Return each spectrum of `result` as a dataset of its own, named as in `eorlab stats`."""
    spectra = {}
    for statistic, prefix in SPECTRUM_PREFIXES.items():
        names = ("power", "power_error", "power_upper_limit", "leakage_power", "modes", "delta2", "delta2_error")
        renames = {prefix + name: name for name in names if prefix + name in result}
        spectra[statistic] = result[list(renames)].rename(renames).assign_attrs(noise_subtracted=1)
    return spectra


def _join_maps(lightcone: Lightcone, parts: Sequence[xr.Dataset]) -> xr.Dataset:
    maps = xr.concat([part.drop_vars("map_weight") for part in parts], "channel") if len(parts) > 1 else parts[0]
    maps["map_weight"] = xr.concat([part.map_weight for part in parts], "part").mean("part", keep_attrs=True)
    coordinates = {
        name: (name, (np.arange(cell_count) + 0.5) * lightcone.cell_size_mpc, {"units": "Mpc"})
        for name, cell_count in zip("xy", lightcone.shape, strict=False)
    }
    channels = {"channel_redshift": (lightcone.redshifts, "1"), "frequency": (lightcone.frequencies_mhz, "MHz")}
    return maps.assign_coords(
        coordinates | {name: ("channel", values, {"units": unit}) for name, (values, unit) in channels.items()}
    )


def _compute_sub_band_spectra(parts: Sequence[SubBandResult], whole: xr.Dataset) -> xr.Dataset:
    """Return the spectra of each of `parts` in the bins of `whole`, with names that begin ``band_``."""
    edges, perp_edges, par_edges = (get_bin_edges(whole, name) for name in ("k", "k_perp", "k_par"))
    datasets = []
    for part in parts:
        spectra = compute_recovered_spectra(part.lightcone, part.powers, edges, par_edges, perp_edges)
        low, high = part.lightcone.frequencies_mhz[[-1, 0]]
        spectra = spectra.drop_dims("redshift").assign(
            mean_k=spectra.k.variable.to_base_variable(),
            significance=((), part.significance, {"units": "1"}),
            detected=((), part.significance >= DETECTION_SIGMAS, {"units": "1"}),
            redshift=((), part.lightcone.central_redshift, {"units": "1"}),
            frequency_low=((), low, {"units": "MHz"}),
            frequency_high=((), high, {"units": "MHz"}),
        )
        datasets.append(spectra.drop_vars(list(spectra.coords)).rename({name: f"band_{name}" for name in spectra}))
    return xr.concat(datasets, "band").set_coords(["band_redshift", "band_frequency_low", "band_frequency_high"])


def _check_noise_level(powers: Sequence[BandPower], spectra: xr.Dataset) -> None:
    """Reject a noise model whose subtraction leaves a significantly negative power in any band or bin."""
    ratios = [spectra[f"{prefix}power"] / spectra[f"{prefix}power_error"] for prefix in ("", "cylindrical_")]
    significances = np.concatenate([[power.significance for power in powers], *ratios], axis=None)
    if (min_significance := np.nanmin(significances)) <= -DETECTION_SIGMAS:
        measurement = powers[0].band.measurement
        raise EorlabError(
            f"The noise from {measurement.noise_source} has more power than {measurement.lightcone.name} itself: "
            f"subtracting it leaves {min_significance:.0f}σ. Check that it has the data's unit, weighting, "
            "smoothing and integration time."
        )
