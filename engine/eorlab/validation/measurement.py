"""Measurement of the validation statistics, in bins derived from one target."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from eorlab.cosmology import compute_bin_edges
from eorlab.lightcone import Lightcone
from eorlab.statistics.bispectrum import BispectrumEstimator, compute_shell_edges
from eorlab.statistics.bubbles import compute_size_edges, measure_ray_lengths
from eorlab.statistics.histogram import histogram, measure_channel_statistics
from eorlab.statistics.ionisation import ionised_cells
from eorlab.statistics.minkowski import compute_thresholds, minkowski_functionals
from eorlab.statistics.power import PLANES, TAPERS, ModePower, compute_rfft, planar_power
from eorlab.validation.cross_correlation import HighPassField
from eorlab.validation.settings import ValidationSettings

HISTOGRAM_BINS = 60
SIZE_BINS = 20
BISPECTRUM_BINS = 8
TITLES = {
    "histogram": "Probability density",
    "ionised_cell_fraction": "Share of fully ionised cells",
    "mean_history": "Mean temperature",
    "ionised_cell_history": "Share of fully ionised cells",
    "power_3d": "Δ², 3D",
    "power_xy": "Δ², xy planes",
    "power_xz": "Δ², xz planes",
    "power_cylindrical": "Cylindrical power",
    "m0": "M0 (area)",
    "m1": "M1 (perimeter)",
    "m2": "M2 (Euler characteristic)",
    "bubble_sizes": "R dP/dR",
    "bispectrum": "Normalised bispectrum",
}


@dataclass(frozen=True)
class Measurement:
    statistics: dict[str, xr.DataArray]
    high_pass: HighPassField


class StatisticsMeasurer:
    """Measures lightcones on any grid in the bins and thresholds of `target`, so that the results are comparable."""

    def __init__(self, target: Lightcone, settings: ValidationSettings) -> None:
        cube = target.usable_values("Validation")
        low, high = float(cube.min()), float(cube.max())
        margin = 0.05 * (high - low) or 1.0
        self.temperature_edges = np.linspace(low - margin, high + margin, HISTOGRAM_BINS + 1)
        self.thresholds = compute_thresholds(target, settings.thresholds)
        self.ionised_mk = settings.ionised_mk
        self.size_edges = compute_size_edges(target, SIZE_BINS)
        self.k_edges = _compute_k_edges(target, settings.bins_per_decade)
        self.redshifts = target.redshifts
        self.grid = _get_grid(target)
        self.bispectrum_estimator = BispectrumEstimator(target, compute_shell_edges(target, BISPECTRUM_BINS))
        self._mean_k: dict[str, np.ndarray] = {}
        self.target = self.measure(target)

    def measure(self, lightcone: Lightcone) -> Measurement:
        """Measure every statistic of `lightcone`. Those of ionised cells are omitted if none can be identified."""
        lightcone.usable_values("Validation")
        transform = compute_rfft(lightcone)
        estimator = (
            self.bispectrum_estimator
            if _get_grid(lightcone) == self.grid
            else BispectrumEstimator(lightcone, self.bispectrum_estimator.edges)
        )
        ionised = ionised_cells(lightcone, self.ionised_mk)
        channel_statistics = measure_channel_statistics(lightcone, ionised, self.ionised_mk)
        functionals = minkowski_functionals(lightcone, self.thresholds)
        statistics = {
            "histogram": histogram(lightcone, self.temperature_edges).density,
            "mean_history": self._interpolate_to_target_redshifts(channel_statistics.mean_temperature),
            **self._measure_spectra(lightcone),
            **{name: functionals[name] for name in ("m0", "m1", "m2")},
            "bispectrum": estimator.compute_bispectrum(transform).normalised,
        }
        if ionised is not None:
            statistics |= {
                "ionised_cell_fraction": channel_statistics.ionised_cell_fraction.mean(keep_attrs=True),
                "ionised_cell_history": self._interpolate_to_target_redshifts(channel_statistics.ionised_cell_fraction),
                "bubble_sizes": measure_ray_lengths(ionised, lightcone.cell_sizes_mpc, self.size_edges).distribution,
            }
        return Measurement(statistics, HighPassField(lightcone, transform))

    def _interpolate_to_target_redshifts(self, curve: xr.DataArray) -> xr.DataArray:
        source_redshifts = curve.redshift.values
        low, high = compute_bin_edges(source_redshifts)[[0, -1]]
        covered = (self.redshifts > low) & (self.redshifts < high)
        values = np.where(covered, np.interp(self.redshifts, source_redshifts, curve.values), np.nan)
        return xr.DataArray(values, {"redshift": ("redshift", self.redshifts, curve.redshift.attrs)}, attrs=curve.attrs)

    def _measure_spectra(self, lightcone: Lightcone) -> dict[str, xr.DataArray]:
        mode_powers = [ModePower.from_lightcone(lightcone, taper) for taper in TAPERS]
        spectra = {
            "power_3d": [power.bin_spherical(self.k_edges) for power in mode_powers],
            **{
                f"power_{plane}": [planar_power(lightcone, plane, self.k_edges, taper=taper) for taper in TAPERS]
                for plane in PLANES
            },
            "power_cylindrical": [power.bin_cylindrical(self.k_edges, self.k_edges) for power in mode_powers],
        }
        return {name: self._stack_tapers(name, pair) for name, pair in spectra.items()}

    def _stack_tapers(self, name: str, spectra: list[xr.Dataset]) -> xr.DataArray:
        untapered = spectra[0]
        values, units = np.array([spectrum.power.values for spectrum in spectra]), untapered.power.units
        if "delta2" in untapered:
            # Δ² uses the target's mean k, because another grid has a different mean k in each bin.
            k = self._mean_k.setdefault(name, untapered.k.values)
            values, units = values * (k**3 / (2 * np.pi**2) if name == "power_3d" else k**2 / (2 * np.pi)), "mK^2"
        coordinates = {
            **untapered.coords,
            "modes": untapered.modes.variable,
            "taper": [taper or "none" for taper in TAPERS],
        }
        return xr.DataArray(values, coordinates, ("taper", *untapered.power.dims), attrs={"units": units})


def _get_grid(lightcone: Lightcone) -> tuple[float, ...]:
    return (*lightcone.shape, *lightcone.cell_sizes_mpc)


def _compute_k_edges(target: Lightcone, bins_per_decade: int) -> np.ndarray:
    """Return edges from the fundamental to Nyquist that include 0.1 and 1 h/Mpc, the scorecard's limits."""
    k_limits = np.array([2 * np.pi / max(target.sides_mpc), np.pi / min(target.cell_sizes_mpc)])
    first, last = np.floor(bins_per_decade * np.log10(k_limits / target.cosmology.h))
    return target.cosmology.h * 10 ** (np.arange(first, last + 2) / bins_per_decade)
