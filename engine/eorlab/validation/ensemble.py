"""Validation of an ensemble of realisations against its target."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.io.load import list_lightcone_files, load
from eorlab.io.storage import PathLike, StoredFormat
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.runtime.memory import get_memory_budget, require_memory
from eorlab.runtime.steps import CompletedRun, Progress
from eorlab.statistics.ionisation import format_no_bubbles_message
from eorlab.validation.covariance import covariance, find_covariance_error, parse_statistic_names
from eorlab.validation.cross_correlation import HighPassField
from eorlab.validation.measurement import TITLES, StatisticsMeasurer
from eorlab.validation.scorecard import build_scorecard
from eorlab.validation.settings import ValidationSettings
from eorlab.validation.surrogates import gaussian_twin

VALIDATION_FORMAT = StoredFormat("validation", 1)
BYTES_PER_CELL = 48
MAX_THREADS = 8

type LightconeSource = Lightcone | PathLike
# Loads the target's channels between two redshifts, which may lie outside the compared range.
type RangeLoader = Callable[[float, float], Lightcone]


@dataclass(frozen=True)
class _RealisationStatistics:
    """The statistics retained for one lightcone: a few kilobytes."""

    name: str
    fingerprint: str
    values: dict[str, np.ndarray]
    cross_correlations: dict[str, float]
    # None unless the lightcone was generated from another.
    has_cosmic_variance: bool | None = None
    synthesis_settings: Mapping[str, Any] = field(default_factory=dict)

    def has_reused_seed(self, other: _RealisationStatistics) -> bool:
        """Return whether both were synthesised from one seed with different settings, and so are correlated."""
        settings, other_settings = self.synthesis_settings, other.synthesis_settings
        return "seed" in settings and settings["seed"] == other_settings.get("seed") and settings != other_settings


class Validation:
    """Measure a target once, and then each lightcone as it is added.

    Added lightcones are cropped to the target's redshifts. A realisation is excluded, with a message in `notes`, if it
    is a duplicate, if it reuses the seed of an earlier one, or if its metadata names a different target.

    Parameters
    ----------
    target
        The lightcone that the realisations should resemble.
    settings
        The bins, and the Gaussian twins.
    z_range
        Compare only the channels between these redshifts.
    reopen
        For a target that is already cropped: a function that loads its channels between two redshifts. Without it, the
        target of a longer realisation cannot be verified, and the realisation is accepted.

    Examples
    --------
    >>> target = eorlab.simulate(cells=16)
    >>> validation = eorlab.Validation(target)
    >>> validation.add(eorlab.gaussian_twin(target))
    >>> validation.results()["scorecard"].verdict.sel(score="power_3d").item()
    'met'
    """

    def __init__(
        self,
        target: Lightcone,
        settings: ValidationSettings | None = None,
        *,
        z_range: tuple[float, float] | None = None,
        reopen: RangeLoader | None = None,
    ) -> None:
        self._reopen = cache(reopen) if reopen else target.between
        self.target = target = (target.between(*z_range) if z_range else target).trimmed
        self.settings = settings or ValidationSettings()
        self._bytes_per_lightcone = BYTES_PER_CELL * target.brightness_temp.size
        require_memory(self._bytes_per_lightcone, f"Validating {target.name}", "Crop it or take a redshift range.")
        self.notes: list[str] = []
        self._measurer = StatisticsMeasurer(target, self.settings)
        parse_statistic_names(self.settings.covariance, list(self._measurer.target.statistics))
        self._octants = list(self._map_parallel(self._measure_octant, _iter_octants(target)))
        self._realisations: list[_RealisationStatistics] = []
        self._twins: list[_RealisationStatistics] = []
        self._overlays: list[_RealisationStatistics] = []
        self._first_high_pass: HighPassField | None = None
        self._is_accepted: list[bool] = []

    def __copy__(self) -> Validation:
        """Return a copy that shares the existing measurements but accumulates new lightcones independently."""
        duplicate = object.__new__(Validation)
        vars(duplicate).update(
            {key: list(value) if isinstance(value, list) else value for key, value in vars(self).items()}
        )
        return duplicate

    @property
    def count(self) -> int:
        """The number of accepted realisations."""
        return len(self._realisations)

    @property
    def accepted_indices(self) -> list[int]:
        """The indices, in order of addition, of the accepted realisations."""
        return [index for index, is_accepted in enumerate(self._is_accepted) if is_accepted]

    def add(self, realisation: LightconeSource) -> None:
        """Measure one realisation.

        Parameters
        ----------
        realisation
            A lightcone or its file. After cropping to the target's redshifts, it must be on the target's grid.
        """
        self._record_realisation(self._measure_realisation(realisation))

    def add_all(self, realisations: Sequence[LightconeSource]) -> CompletedRun[Progress, None]:
        """Measure realisations in parallel.

        Parameters
        ----------
        realisations
            Lightcones or their files, as for `add`.
        """
        return CompletedRun(self.iter_add_all(realisations))

    def iter_add_all(self, realisations: Sequence[LightconeSource]) -> Generator[Progress]:
        """Run `add_all` one realisation at a time, as the caller iterates.

        Parameters
        ----------
        realisations
            Lightcones or their files, as for `add`.
        """
        # Later realisations are compared with the first, so the first is measured serially.
        serial_count = 0
        while serial_count < len(realisations) and not self.count:
            self.add(realisations[serial_count])
            serial_count += 1
            yield Progress(serial_count, len(realisations))
        for completed, member in enumerate(
            self._map_parallel(self._measure_realisation, realisations[serial_count:]), serial_count + 1
        ):
            self._record_realisation(member)
            yield Progress(completed, len(realisations))

    def require_realisations(self) -> None:
        """Raise `EorlabError` if no realisation has been accepted."""
        if not self.count:
            raise EorlabError(
                self.notes[0] if self.notes else "There are no realisations to validate. At least one is required."
            )

    def add_twins(self) -> CompletedRun[Progress, None]:
        """Measure the Gaussian twins that have not been measured yet."""
        return CompletedRun(self.iter_add_twins())

    def iter_add_twins(self) -> Generator[Progress]:
        """Run `add_twins` one twin at a time, as the caller iterates."""
        seeds = [(self.settings.seed, index) for index in range(len(self._twins), self.settings.twins)]
        for member in self._map_parallel(
            lambda seed: self._measure_member(gaussian_twin(self.target, seed), fill_value=0), seeds
        ):
            self._twins.append(member)
            yield Progress(len(self._twins), self.settings.twins)

    def add_overlay(self, others: Sequence[LightconeSource], **load_options: Any) -> CompletedRun[Progress, None]:
        """Measure other lightcones for comparison with the target.

        Parameters
        ----------
        others
            Lightcones or their files, on any grid. An invalid one is skipped, with a message in `notes`.
        **load_options
            Options for opening the files, as for `load`.
        """
        return CompletedRun(self.iter_add_overlay(others, **load_options))

    def iter_add_overlay(self, others: Sequence[LightconeSource], **load_options: Any) -> Generator[Progress]:
        """Run `add_overlay` one lightcone at a time, as the caller iterates.

        Parameters
        ----------
        others, **load_options
            As for `add_overlay`.
        """

        def measure_overlay(source: LightconeSource) -> tuple[list[_RealisationStatistics], Sequence[str]]:
            try:
                lightcone = self._crop_to_target_range(_load_source(source, **load_options)).trimmed
                return [self._measure_member(lightcone)], lightcone.notes
            except EorlabError as error:
                return [], [f"Left out of the overlay: {error}"]

        for completed, (members, notes) in enumerate(self._map_parallel(measure_overlay, others), 1):
            self._overlays += members
            self.notes += [note for note in notes if note not in self.notes]
            yield Progress(completed, len(others))

    def results(self) -> dict[str, xr.Dataset]:
        """Compare the lightcones added so far with the target.

        Returns
        -------
        dict of xarray.Dataset
            One for each statistic, with the ``target``, the realisations' ``mean`` and ``scatter``, and their units.
            The ``"scorecard"`` is in per cent, and its attribute ``left_out`` gives the reason for a missing statistic.
            ``"covariance"``, as from `covariance`, is included if the realisations are suitable for one.
        """
        measurement = self._measurer.target
        results = {name: self._compare_statistic(name) for name in TITLES if name in measurement.statistics}
        cross_correlations: dict[str, float] = {}
        for member in self._realisations:
            cross_correlations |= {
                name: max(value, cross_correlations.get(name, 0)) for name, value in member.cross_correlations.items()
            }
        cosmic_variance_flags = {member.has_cosmic_variance for member in self._realisations}
        ensemble = (
            "narrow"
            if False in cosmic_variance_flags
            else "cosmic variance"
            if cosmic_variance_flags == {True}
            else "other"
        )
        false_alarm_threshold = measurement.high_pass.compute_false_alarm_threshold()
        results["scorecard"] = build_scorecard(
            results, cross_correlations, false_alarm_threshold, self.target, ensemble == "cosmic variance"
        )
        results["scorecard"].attrs["ensemble"] = ensemble
        if False in cosmic_variance_flags and len(cosmic_variance_flags) > 1:
            names = [member.name for member in self._realisations if member.has_cosmic_variance is False]
            results["scorecard"].attrs["without_cosmic_variance"] = "; ".join(names)
        if "bubble_sizes" not in results:
            results["scorecard"].attrs["left_out"] = format_no_bubbles_message(self.target)
        attributes = build_provenance(
            **self.settings.as_dict(),
            target=self.target.name,
            target_fingerprint=self.target.fingerprint,
            z_range=self.target.redshifts[[0, -1]],
            realisations=self.count,
        )
        if not find_covariance_error(results):
            results["covariance"] = covariance(results, self.settings.covariance)
        return {name: result.assign_attrs(attributes) for name, result in results.items()}

    def _compare_statistic(self, name: str) -> xr.Dataset:
        target = self._measurer.target.statistics[name]
        realisations, twins, overlays, octants = (
            np.reshape([member.values[name] for member in members], (len(members), *target.shape))
            for members in (self._realisations, self._twins, self._overlays, self._octants)
        )
        # The near and far octants also differ by evolution, which is not cosmic variance.
        octant_variance = _compute_finite_mean(
            np.array([_compute_finite_std(octants[half::2]) ** 2 for half in (0, 1)])
        )
        curves = {
            "target": target.values,
            "octant_scatter": _compute_finite_std(octants),
            "cosmic_scatter": np.sqrt(octant_variance / (4 if "redshift" in target.dims else 8)),
            "mean": _compute_finite_mean(realisations),
            "scatter": _compute_finite_std(realisations),
            "twin_mean": _compute_finite_mean(twins),
            "twin_scatter": _compute_finite_std(twins),
        }
        attributes = {"units": target.units, "long_name": TITLES[name]}
        ratio = curves["mean"] / np.where(target.values == 0, np.nan, target.values)
        return xr.Dataset(
            {key: (target.dims, values, attributes) for key, values in curves.items()}
            | {
                "ratio": (target.dims, ratio, {"units": "1", "long_name": "Ensemble over target"}),
                "realisations": (("realisation", *target.dims), realisations, attributes),
                "overlay": (("other", *target.dims), overlays, attributes),
            },
            {
                **target.coords,
                "realisation_name": ("realisation", np.array([member.name for member in self._realisations], str)),
                "other_name": ("other", np.array([member.name for member in self._overlays], str)),
            },
        )

    def _measure_member(self, lightcone: Lightcone, fill_value: float = np.nan) -> _RealisationStatistics:
        return _RealisationStatistics(
            lightcone.name, "", self._extract_values(self._measurer.measure(lightcone).statistics, fill_value), {}
        )

    def _measure_octant(self, octant: Lightcone) -> _RealisationStatistics:
        """Measure `octant`. One with a fully ionised channel appears flagged, and is excluded from the scatter."""
        return (
            _RealisationStatistics(octant.name, "", self._extract_values({}, np.nan), {})
            if octant.flagged.any()
            else self._measure_member(octant)
        )

    def _extract_values(self, statistics: dict[str, xr.DataArray], fill_value: float) -> dict[str, np.ndarray]:
        """Select the target's statistics. Missing ones get `fill_value`: 0 for realisations and twins, else NaN."""
        return {
            name: statistics[name].values if name in statistics else np.full(target_statistic.shape, fill_value)
            for name, target_statistic in self._measurer.target.statistics.items()
        }

    def _record_realisation(self, member: _RealisationStatistics | str) -> None:
        previous_count = self.count
        if isinstance(member, str):
            self.notes.append(member)
        elif duplicates := [
            accepted.name for accepted in self._realisations if accepted.fingerprint == member.fingerprint
        ]:
            self.notes.append(f"{member.name} holds the same cube as {duplicates[0]}, so it is counted once.")
        elif duplicates := [accepted.name for accepted in self._realisations if member.has_reused_seed(accepted)]:
            self.notes.append(
                f"{member.name} is left out, because it has the seed of {duplicates[0]} with different settings, "
                "so the two are not independent. Validate each group of settings separately."
            )
        else:
            self._realisations.append(member)
        self._is_accepted.append(self.count > previous_count)

    def _measure_realisation(self, source: LightconeSource) -> _RealisationStatistics | str:
        """Return the statistics of `source`, or the reason for excluding it."""
        uncropped, target = _load_source(source), self.target
        lightcone = self._crop_to_target_range(uncropped)
        if lightcone.shape != target.shape or not np.allclose(
            lightcone.cell_sizes_mpc, target.cell_sizes_mpc, rtol=0.01
        ):
            raise EorlabError(
                f"{lightcone.name} has {lightcone.grid_summary}, but the target has {target.grid_summary}. "
                "Open the target with the options used for the synthesis, or pass these lightcones as an overlay."
            )
        if self._has_different_target(uncropped):
            return (
                f"{lightcone.name} is left out, because it was made from another lightcone than {target.name}. "
                "Open its target with the options used for the synthesis, or pass it as an `overlay`."
            )
        measurement = self._measurer.measure(lightcone)
        cross_correlations = {
            "likeness_to_target": measurement.high_pass.compute_max_correlation(self._measurer.target.high_pass)
        }
        if self._first_high_pass is None:
            self._first_high_pass = measurement.high_pass
        else:
            cross_correlations["likeness_to_sibling"] = measurement.high_pass.compute_max_correlation(
                self._first_high_pass
            )
        values, record = self._extract_values(measurement.statistics, fill_value=0), uncropped.metadata.get("synthesis")
        settings = record.get("settings", {}) if record else {}
        has_cosmic_variance = bool(settings.get("cosmic_variance")) if record else None
        # Twins have their target's spectrum, and separated cubes are conditioned on one observation.
        if uncropped.metadata.keys() & {"gaussian_twin", "separation"}:
            has_cosmic_variance = False
        return _RealisationStatistics(
            lightcone.name, uncropped.fingerprint, values, cross_correlations, has_cosmic_variance, settings
        )

    def _has_different_target(self, realisation: Lightcone) -> bool:
        """Return whether the target fingerprint in `realisation` differs from the target's over the same redshifts."""
        record = realisation.metadata.get("synthesis") or realisation.metadata.get("gaussian_twin") or {}
        if record.get("target", self.target.fingerprint) == self.target.fingerprint:
            return False
        original = self._reopen(*_compute_redshift_bounds(realisation))
        return original.shape == realisation.shape and original.fingerprint != record["target"]

    def _crop_to_target_range(self, lightcone: Lightcone) -> Lightcone:
        z, (z_min, z_max) = self.target.redshifts, _compute_redshift_bounds(self.target)
        if lightcone.redshifts[-1] < z_min or lightcone.redshifts[0] > z_max:
            raise EorlabError(
                f"{lightcone.name} spans z = {lightcone.redshifts[0]:.4g} to {lightcone.redshifts[-1]:.4g} "
                f"and the target {z[0]:.4g} to {z[-1]:.4g}. The redshift ranges must overlap."
            )
        return (
            lightcone
            if z_min <= lightcone.redshifts[0] and lightcone.redshifts[-1] <= z_max
            else lightcone.between(z_min, z_max)
        )

    def _map_parallel[Item](self, task: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[Any]:
        """Yield `task(item)` for each of `items`, in order. Each thread holds one lightcone at a time."""
        thread_count = max(
            1, min(os.process_cpu_count() or 1, MAX_THREADS, int(get_memory_budget() // self._bytes_per_lightcone))
        )
        with ThreadPoolExecutor(thread_count) as pool:
            yield from pool.map(task, items)


def validate(
    target: Lightcone,
    realisations: PathLike | Iterable[LightconeSource],
    *,
    overlay: PathLike | Iterable[LightconeSource] = (),
    z_range: tuple[float, float] | None = None,
    **settings: Any,
) -> dict[str, xr.Dataset]:
    """Compare realisations with their target.

    Parameters
    ----------
    target
        The lightcone that they should resemble.
    realisations
        A directory, or lightcones or their files. A duplicate, or a realisation of a different target, is excluded
        with a warning. `EorlabError` is raised if none remains.
    overlay
        Other lightcones, on any grid, to measure alongside.
    z_range
        Compare only the channels between these redshifts.
    **settings
        Fields of `ValidationSettings`.

    Returns
    -------
    dict of xarray.Dataset
        One for each statistic, and the ``"scorecard"``, whose errors and goals are in per cent.

    Examples
    --------
    >>> target = eorlab.simulate(cells=16)
    >>> scorecard = eorlab.validate(target, [eorlab.gaussian_twin(target)], twins=0)["scorecard"]
    >>> scorecard.verdict.sel(score=["power_3d", "histogram"]).values.tolist()
    ['met', 'over']
    """
    validation = Validation(target, ValidationSettings(**settings), z_range=z_range)
    if isinstance(realisations, str | os.PathLike):
        realisations = list_realisation_files(realisations)
    if isinstance(realisations, Sequence):
        validation.add_all(realisations)
    else:
        for realisation in [realisations] if isinstance(realisations, Lightcone) else realisations:
            validation.add(realisation)
    validation.require_realisations()
    validation.add_twins()
    overlay = [overlay] if isinstance(overlay, Lightcone) else overlay
    validation.add_overlay(list_lightcone_files(overlay) if isinstance(overlay, str | os.PathLike) else list(overlay))
    for note in validation.notes:
        warnings.warn(note, stacklevel=2)
    return validation.results()


def list_realisation_files(directory: PathLike) -> list[Path]:
    """List the realisations that `synth` wrote in `directory` or, if there are none, every lightcone in it."""
    files = list_lightcone_files(directory)
    return [file for file in files if file.match("realisation-*.h5")] or files


def _load_source(source: LightconeSource, **load_options: Any) -> Lightcone:
    return source if isinstance(source, Lightcone) else load(source, **load_options)


def _iter_octants(lightcone: Lightcone) -> Iterator[Lightcone]:
    """Yield eight equal octants, alternating near and far, or none if an axis has fewer than 4 cells."""
    if min(lightcone.shape) < 4:
        return
    for corner in product(*[(slice(n // 2), slice(n - n // 2, n)) for n in lightcone.shape]):
        yield lightcone.replace(
            brightness_temp=lightcone.brightness_temp[corner], redshifts=lightcone.redshifts[corner[2]]
        )


def _compute_redshift_bounds(lightcone: Lightcone) -> tuple[float, float]:
    """Return the redshifts of the near and far faces of `lightcone`."""
    z = lightcone.redshifts
    return float(z[0] - (z[1] - z[0]) / 2), float(z[-1] + (z[-1] - z[-2]) / 2)


def _compute_finite_mean(members: np.ndarray, ddof: int = 0) -> np.ndarray:
    """Sum `members` over axis 0, ignoring NaN, and divide by count − `ddof`. Return NaN where that is below 1."""
    count = np.isfinite(members).sum(0) - ddof
    return np.nansum(members, 0) / np.where(count > 0, count, np.nan)


def _compute_finite_std(members: np.ndarray) -> np.ndarray:
    return np.sqrt(_compute_finite_mean((members - _compute_finite_mean(members)) ** 2, ddof=1))
