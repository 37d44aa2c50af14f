"""The configuration of a campaign and its emulators: grid, band, binning, arrays and prior."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import xarray as xr

from eorlab.cosmology import Cosmology
from eorlab.errors import EorlabError
from eorlab.inference.prior import Prior
from eorlab.inference.settings import SummarySettings
from eorlab.inference.summaries.preprocessing import SummaryPreprocessor
from eorlab.inference.summaries.protocol import split_statistic
from eorlab.inference.summaries.spectra import DataVector
from eorlab.io.stored_cosmology import read_cosmology_record
from eorlab.lightcone import Lightcone
from eorlab.provenance import to_json
from eorlab.statistics.binning import Binning
from eorlab.statistics.maps import Annuli
from eorlab.statistics.power import find_bin_indices
from eorlab.telescope.elevation import compute_track_efficiency, from_unprojected
from eorlab.telescope.noise import compute_sky_wavenumbers, noise_cube, noise_variance
from eorlab.telescope.observation import inline_tables
from eorlab.telescope.sensitivity import get_sensitivity_name
from eorlab.telescope.settings import ObserveSettings

REFERENCE_HOURS = 1000.0


@dataclass(frozen=True, eq=False)
class CampaignConfig:
    """`sampled` masks the sky modes in use: the annuli that all `arrays` sample fully in every channel."""

    cell_size_mpc: float
    sky_shape: tuple[int, int]
    redshifts: np.ndarray
    cosmology: Cosmology
    bins: int
    redshift_bins: int
    sampled: np.ndarray
    arrays: dict[str, ObserveSettings]
    prior: Prior
    summaries: tuple[str, ...] = ()
    summary_hours: tuple[float, ...] = ()
    derived: Prior | None = None

    @classmethod
    def from_lightcone(
        cls, lightcone: Lightcone, prior: Prior, settings: SummarySettings, derived: Prior | None = None
    ) -> Self:
        layouts = [name.strip() for name in settings.layouts.split(",") if name.strip().lower() not in ("", "none")]
        track_settings = {name: getattr(settings, name) for name in ("sensitivity", "declination_deg", "hours_per_day")}
        observation_settings = ObserveSettings(hours=REFERENCE_HOURS, **track_settings)
        arrays = {Path(layout).name: inline_tables(observation_settings.replace(layout=layout)) for layout in layouts}
        k_perp = compute_sky_wavenumbers(lightcone)
        annulus = find_bin_indices(
            k_perp, Binning.from_lightcone(lightcone, settings.bins, settings.redshift_bins).annulus_edges
        )
        sampled = k_perp > 0
        for array in arrays.values():
            sampled &= ~np.isin(annulus, annulus[~np.isfinite(noise_variance(lightcone, array)).all(2)])
        grid = lightcone.cell_size_mpc, lightcone.shape[:2], lightcone.redshifts, lightcone.cosmology
        if derived and not settings.summaries:
            raise EorlabError("Derived quantities require at least one summary (`summaries='power,moments'`).")
        summaries = split_statistic(settings.summaries.replace(",", "+")) if settings.summaries else ()
        try:
            hours = tuple(map(float, settings.summary_hours.replace(",", " ").split())) if arrays and summaries else ()
        except ValueError:
            raise EorlabError(
                f"summary_hours must be comma-separated numbers; got {settings.summary_hours!r}."
            ) from None
        return cls(*grid, settings.bins, settings.redshift_bins, sampled, arrays, prior, summaries, hours, derived)

    @cached_property
    def cases(self) -> dict[str, ObserveSettings | None]:
        """The observations in which the summaries are measured."""
        first_arrays = list(self.arrays.values())[:1]
        return {"no noise": None} | {
            f"{hours:g} h": array.replace(hours=hours * array.hours / REFERENCE_HOURS)
            for array in first_arrays
            for hours in self.summary_hours
        }

    @cached_property
    def preprocessors(self) -> dict[str, SummaryPreprocessor]:
        return {
            case: SummaryPreprocessor(self.empty_lightcone, observation_settings)
            for case, observation_settings in self.cases.items()
            if self.summaries
        }

    @property
    def targets(self) -> Prior:
        """The parameters, then any derived quantities."""
        return self.prior + self.derived if self.derived else self.prior

    @property
    def sensitivity(self) -> str | None:
        """The name of the sensitivity model that the arrays share, if there are any."""
        return next(map(get_sensitivity_name, self.arrays.values()), None)

    @cached_property
    def empty_lightcone(self) -> Lightcone:
        """An empty lightcone on the grid."""
        cube = np.zeros((*self.sky_shape, len(self.redshifts)), np.float32)
        return Lightcone(cube, self.cell_size_mpc, self.redshifts, cosmology=self.cosmology)

    @cached_property
    def spectra(self) -> DataVector:
        return DataVector(
            self.empty_lightcone,
            Binning.from_lightcone(self.empty_lightcone, self.bins, self.redshift_bins),
            self.sampled,
        )

    @property
    def annuli(self) -> Annuli:
        return self.spectra.annuli

    @cached_property
    def noise_power(self) -> np.ndarray:
        """The noise power over (array, annulus, channel), at `REFERENCE_HOURS`."""
        powers = [
            self.annuli.compute_noise_power(noise_variance(self.empty_lightcone, array))
            for array in self.arrays.values()
        ]
        return np.reshape(powers, (-1, len(self.annuli), len(self.redshifts)))

    def sample_noise_cubes(self, seed: int) -> list[np.ndarray]:
        return [noise_cube(self.empty_lightcone, array, seed) for array in self.arrays.values()]

    def describe_grid_mismatch(self, lightcone: Lightcone) -> str | None:
        """Return a clause that describes how the grid or band of `lightcone` differs from this one, or None."""
        if lightcone.shape == (*self.sky_shape, len(self.redshifts)):
            same_band = (abs(lightcone.redshifts - self.redshifts) <= 0.1 * np.gradient(self.redshifts)).all()
            if same_band and abs(lightcone.cell_size_mpc / self.cell_size_mpc - 1) < 1e-3:
                return None
        actual, expected = (
            f"{' × '.join(map(str, grid_lightcone.shape))} cells of {grid_lightcone.cell_size_mpc:.4g} Mpc "
            f"from z = {grid_lightcone.redshifts[0]:.4g} to {grid_lightcone.redshifts[-1]:.4g}"
            for grid_lightcone in (lightcone, self.empty_lightcone)
        )
        return (
            f"{lightcone.name} has {actual}, not {expected}"
            if actual != expected
            else f"{lightcone.name} has a different channel spacing"
        )

    def trim_to_band(self, lightcone: Lightcone) -> Lightcone:
        """Return `lightcone` without its flagged end channels if it then matches this grid, or else unchanged."""
        return lightcone if self.describe_grid_mismatch(lightcone.trimmed) else lightcone.trimmed

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached properties, which are far larger than the fields; workers recompute them."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def to_dataset(self) -> xr.Dataset:
        dataset = self.targets.to_dataset().assign(
            redshifts=("channel", self.redshifts, {"units": "1"}),
            sampled=(("kx", "ky"), self.sampled.astype(np.int8)),
            bin_k=("bin", self.spectra.bins.k.values, {"units": "1/Mpc"}),
        )
        return dataset.assign_attrs(
            cell_size_mpc=self.cell_size_mpc,
            sky_shape=self.sky_shape,
            cosmology=to_json(asdict(self.cosmology)),
            bins=self.bins,
            redshift_bins=self.redshift_bins,
            arrays=to_json(self.arrays),
            track_efficiencies=to_json([compute_track_efficiency(array) for array in self.arrays.values()]),
            summaries=to_json([self.summaries, self.summary_hours, len(self.prior.names)]),
        )

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        nx, ny = map(int, dataset.attrs["sky_shape"])
        targets = Prior.from_dataset(dataset)
        summaries, hours, parameter_count = json.loads(
            dataset.attrs.get("summaries", f"[[], [], {len(targets.names)}]")
        )
        arrays = {name: ObserveSettings(**array) for name, array in json.loads(dataset.attrs["arrays"]).items()}
        if "track_efficiencies" not in dataset.attrs:
            arrays = {name: from_unprojected(array) for name, array in arrays.items()}
        config = cls(
            float(dataset.attrs["cell_size_mpc"]),
            (nx, ny),
            dataset.redshifts.values,
            read_cosmology_record(json.loads(dataset.attrs["cosmology"])),
            int(dataset.attrs["bins"]),
            int(dataset.attrs["redshift_bins"]),
            dataset.sampled.values.astype(bool),
            arrays,
            targets.select(slice(parameter_count)),
            tuple(summaries),
            tuple(hours),
            targets.select(slice(parameter_count, None)) if parameter_count < len(targets.names) else None,
        )
        k = config.spectra.bins.k.values
        if k.shape != dataset.bin_k.shape or not np.allclose(k, dataset.bin_k, 1e-4):
            raise EorlabError(
                "The stored k bins differ from those that this version of eorlab measures. Run the campaign again."
            )
        return config
