"""The synthesis of Hothi et al. (2026), and their validation of it."""

import math
import warnings
from collections.abc import Generator
from pathlib import Path

import numpy as np
import xarray as xr

from eorlab.io.load import load
from eorlab.io.native import save
from eorlab.io.storage import PathLike, expand_user
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.reproduction.directory import iter_stage, open_directory, save_result
from eorlab.reproduction.settings import SynthesisReproductionSettings
from eorlab.reproduction.textured_target import STAND_IN_NAME, simulate_textured_target
from eorlab.runtime.devices import choose_device
from eorlab.runtime.steps import CompletedRun, Progress
from eorlab.synthesis.api import Synthesis, check_inputs
from eorlab.synthesis.ensemble import iter_ensemble
from eorlab.synthesis.published_target import filter_above_nyquist
from eorlab.synthesis.settings import SynthesisSettings
from eorlab.validation.ensemble import Validation, list_realisation_files
from eorlab.validation.settings import ValidationSettings

TARGET_FILE = "target.h5"
# The synthesis settings of each method, by the name of its directory.
METHODS: dict[str, dict[str, str | bool]] = {
    "published": {"match_brightness": "no"},
    "spectra": {"match_brightness": "no", "scattering_spectra": True},
    "brightness": {"match_brightness": "yes"},
    "brightness-spectra": {"match_brightness": "yes", "scattering_spectra": True},
}
# Each row's published error in per cent, and the scores of which ours is the largest.
PUBLISHED_ERRORS = {
    "3D power, tapered": (25, ["power_3d_tapered"]),
    "3D power, untapered": (math.nan, ["power_3d"]),
    "2D power": (15, ["power_xy", "power_xz"]),
    "M0": (1, ["m0_xy", "m0_xz"]),
    "M1": (10, ["m1_xy", "m1_xz"]),
    "M2": (15, ["m2_xy", "m2_xz"]),
}
PUBLISHED_LOSS_ORDERS = 10
PUBLISHED_SURROGATE_COUNT = 30


def reproduce_synthesis(
    output_directory: PathLike,
    target: Lightcone | None = None,
    settings: SynthesisReproductionSettings | None = None,
    *,
    scheduler: str | None = None,
) -> CompletedRun[Progress, xr.DataTree]:
    """Repeat the synthesis and the validation of Hothi et al. (2026), and try the extensions that they propose.

    Parameters
    ----------
    output_directory
        New, empty, or that of the same run, which is resumed. It keeps the target, the realisations and the result.
    target
        By default, a simulated stand-in for their LoReLi II lightcone.
    settings
        The sizes. A rerun may raise ``count``.
    scheduler
        The address of a dask scheduler. By default, the work is done on this machine.

    Returns
    -------
    CompletedRun
        Its ``result`` has the group ``comparison``, with the ``published`` errors and each method's in per cent;
        ``slices``; and under ``validation`` the results of `validate` for the published method.

    Examples
    --------
    >>> eorlab.reproduce_synthesis("synthesis").result["comparison"].error  # doctest: +SKIP
    """
    return CompletedRun(iter_synthesis_reproduction(output_directory, target, settings, scheduler=scheduler))


def iter_synthesis_reproduction(
    output_directory: PathLike,
    target: Lightcone | None = None,
    settings: SynthesisReproductionSettings | None = None,
    *,
    scheduler: str | None = None,
) -> Generator[Progress, None, xr.DataTree]:
    """Run `reproduce_synthesis` one step at a time. Each stage counts its own steps."""
    directory, settings = expand_user(output_directory), (settings or SynthesisReproductionSettings()).fill_sizes()
    common = SynthesisSettings(preset="paper", seed=settings.seed, device=settings.device)
    if scheduler is None:
        choose_device(settings.device)
    if target is not None:
        check_inputs(target, common)
    identity = {name: getattr(settings, name) for name in ("seed", "iterations", "extension_iterations")}
    identity |= {"cells": settings.cells} if target is None else {"target_fingerprint": target.fingerprint}
    with open_directory(directory, build_provenance(paper="synthesis", **identity)):
        if not (directory / TARGET_FILE).exists():
            yield Progress(0, 1, "Preparing the target")
            original = simulate_textured_target(settings.cells, settings.seed) if target is None else target.trimmed
            save(filter_above_nyquist(original), directory / TARGET_FILE)
            yield Progress(1, 1, "Preparing the target")
        filtered, scorecards, loss_orders, realisations, groups = load(directory / TARGET_FILE), [], [], {}, {}
        for method, options in METHODS.items():
            is_published = method == "published"
            count, iterations = (
                (settings.count, settings.iterations) if is_published else (1, settings.extension_iterations)
            )
            method_settings = common.replace(iterations=iterations, **options)
            steps = iter_ensemble(filtered, directory / method, count, method_settings, scheduler)
            yield from iter_stage(f"Synthesising: {method}", steps)
            files = list_realisation_files(directory / method)[:count]
            twin_count = min(PUBLISHED_SURROGATE_COUNT, count) * is_published
            results = yield from iter_stage(f"Validating: {method}", _iter_validation(filtered, files, twin_count))
            if is_published:
                groups = {f"validation/{key}": result for key, result in results.items()}
            scorecards.append(results["scorecard"])
            realisations[method] = load(files[0])
            loss_orders.append(_measure_loss_reduction(filtered, realisations[method], method_settings))
        groups["comparison"] = _build_comparison(scorecards, loss_orders)
        groups["slices"] = _extract_slices({"target": filtered} | realisations)
        name = STAND_IN_NAME if target is None else target.name
        provenance = build_provenance(**identity, target=name, grid=filtered.grid_summary, count=settings.count)
        return save_result(directory, groups, provenance)


def _iter_validation(
    target: Lightcone, files: list[Path], twin_count: int
) -> Generator[Progress, None, dict[str, xr.Dataset]]:
    validation = Validation(target, ValidationSettings(twins=twin_count))
    yield from validation.iter_add_all(files)
    yield from validation.iter_add_twins()
    return validation.results()


def _measure_loss_reduction(target: Lightcone, realisation: Lightcone, settings: SynthesisSettings) -> float:
    """Return the orders of magnitude by which the loss fell for `realisation`, the first with `settings`."""
    with warnings.catch_warnings(action="ignore"):  # the synthesis has issued them
        initial_loss = next(Synthesis(target, settings.replace(device="cpu")).steps()).loss
    return math.log10(initial_loss / realisation.metadata["synthesis"]["loss"])


def _build_comparison(scorecards: list[xr.Dataset], loss_orders: list[float]) -> xr.Dataset:
    errors = [
        [float(scorecard.error.sel(score=scores).max()) for scorecard in scorecards]
        for _, scores in PUBLISHED_ERRORS.values()
    ]
    return xr.Dataset(
        {
            "published": ("score", [error for error, _ in PUBLISHED_ERRORS.values()], {"units": "%"}),
            "error": (("score", "variant"), errors, {"units": "%"}),
            "loss_orders": ("variant", loss_orders, {"units": "1", "published": PUBLISHED_LOSS_ORDERS}),
        },
        {"score": list(PUBLISHED_ERRORS), "variant": list(METHODS)},
    )


def _extract_slices(lightcones: dict[str, Lightcone]) -> xr.Dataset:
    """Return the central sky plane and line-of-sight plane of each of `lightcones`, which share a grid."""
    cubes, grid = np.array([lightcone.brightness_temp for lightcone in lightcones.values()]), lightcones["target"]
    axes = zip(("x", "y", "distance"), grid.shape, grid.cell_sizes_mpc, strict=True)
    return xr.Dataset(
        {
            "sky": (("cube", "y", "x"), cubes[..., grid.shape[2] // 2].mT, {"units": "mK"}),
            "line_of_sight": (("cube", "x", "distance"), cubes[:, :, grid.shape[1] // 2], {"units": "mK"}),
        },
        {"cube": list(lightcones)}
        | {name: (name, (np.arange(size) + 0.5) * step, {"units": "Mpc"}) for name, size, step in axes},
    )
