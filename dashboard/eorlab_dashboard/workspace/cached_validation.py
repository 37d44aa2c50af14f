"""Validation in cached stages, so that adding one realisation to an ensemble measures only that realisation."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xarray as xr

from eorlab.io.hdf5_probe import probe_hdf5_file
from eorlab.io.settings import LoadSettings
from eorlab.lightcone import Lightcone
from eorlab.validation.ensemble import Validation
from eorlab.validation.settings import ValidationSettings
from eorlab.validation.surrogates import gaussian_twin
from eorlab_dashboard.jobs.cache import RESULT_CACHE
from eorlab_dashboard.workspace.data_directory import load_untrusted


class ValidationInputs(NamedTuple):
    """The arguments of `eorlab validate`. `target` was read from `target_path`, if known, with `load_settings`."""

    target: Lightcone
    z_range: tuple[float, float] | None
    settings: ValidationSettings
    realisations: Sequence[Lightcone] | Sequence[Path]
    overlay: Sequence[Path]
    load_settings: LoadSettings
    target_path: Path | None


def validate_cached(inputs: ValidationInputs) -> dict[str, xr.Dataset]:
    """Return what `eorlab.validate` returns, with its warnings in the scorecard's attribute `notes`."""
    validation = _measure_ensemble(inputs)
    results = validation.results()
    results["scorecard"].attrs["notes"] = " ".join(validation.notes)
    return results


def get_compared_lightcone(inputs: ValidationInputs) -> Lightcone:
    """Return the last realisation that the validation accepts, or a Gaussian twin if it accepts none."""
    if inputs.realisations and (indices := _measure_ensemble(inputs).accepted_indices):
        source = inputs.realisations[indices[-1]]
        return load_untrusted(source) if isinstance(source, Path) else source
    return gaussian_twin(inputs.target.between(*inputs.z_range) if inputs.z_range else inputs.target)


def has_cached_surrogates(inputs: ValidationInputs) -> bool:
    return RESULT_CACHE.contains_call(_measure_target, _select_target_inputs(inputs))


def _select_target_inputs(inputs: ValidationInputs) -> ValidationInputs:
    """Reset the fields that `_measure_target` does not read, since they would be part of its cache key."""
    if inputs.load_settings.z_range and inputs.target_path:
        return inputs._replace(realisations=(), overlay=())
    return inputs._replace(realisations=(), overlay=(), load_settings=LoadSettings(), target_path=None)


def _measure_ensemble(inputs: ValidationInputs) -> Validation:
    paths = [source for source in inputs.realisations if isinstance(source, Path)]
    for path in (*paths, *inputs.overlay):
        RESULT_CACHE.call(probe_hdf5_file, path)
    validation = RESULT_CACHE.call(_measure_target, _select_target_inputs(inputs))
    if inputs.overlay:
        validation = RESULT_CACHE.call(_add_overlay, validation, inputs.overlay, inputs.load_settings)
    for batch in [paths] if paths else [[source] for source in inputs.realisations]:
        validation = RESULT_CACHE.call(_add_realisations, validation, batch)
    return validation


def _measure_target(inputs: ValidationInputs) -> Validation:
    settings = inputs.settings
    if settings.twins > 1:
        validation = copy.copy(RESULT_CACHE.call(_measure_target, inputs._replace(settings=settings.replace(twins=1))))
        validation.settings = settings
    else:
        reopen = partial(_load_range, inputs.target_path, inputs.load_settings) if inputs.target_path else None
        validation = Validation(inputs.target, settings, z_range=inputs.z_range, reopen=reopen)
    validation.add_twins()
    return validation


def _load_range(path: Path, load_settings: LoadSettings, z_min: float, z_max: float) -> Lightcone:
    return load_untrusted(path, **load_settings.replace(z_range=(z_min, z_max)).as_dict())


def _add_realisations(validation: Validation, realisations: Sequence[Lightcone | Path]) -> Validation:
    validation = copy.copy(validation)
    validation.add_all(realisations)
    return validation


def _add_overlay(validation: Validation, paths: Sequence[Path], load_settings: LoadSettings) -> Validation:
    validation = copy.copy(validation)
    validation.add_overlay(paths, **load_settings.as_dict())
    return validation
