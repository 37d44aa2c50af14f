"""`eorlab recover`."""

import hashlib
import os
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from eorlab.cli.ancillary_cubes import (
    NoiseFile,
    OtherHalfFile,
    PrimaryBeamFile,
    PsfFile,
    StationDiameter,
    open_observation,
)
from eorlab.cli.options import LightconeFile, OutputFile, Overwrite, Scheduler, expand_settings_options
from eorlab.cli.reports import Report, write_report
from eorlab.cli.terminal import iter_with_progress, log_message, report_interruption
from eorlab.errors import EorlabError
from eorlab.io.settings import LoadSettings
from eorlab.io.storage import expand_user
from eorlab.recovery.settings import RecoverySettings
from eorlab.runtime.steps import finish

if TYPE_CHECKING:
    from eorlab.recovery.api import RecoveryResult
    from eorlab.recovery.cube_directory import CubeDirectory

commands = typer.Typer()


@commands.command()
@expand_settings_options
def recover(
    context: typer.Context,
    file: LightconeFile,
    out: OutputFile,
    settings: RecoverySettings,
    loading: LoadSettings,
    noise: NoiseFile = None,
    other_half: OtherHalfFile = None,
    psf: PsfFile = None,
    primary_beam: PrimaryBeamFile = None,
    station_diameter_m: StationDiameter = None,
    maps: Annotated[Path | None, typer.Option(help="Also write the maps to this FITS file, with FILE's WCS.")] = None,
    count: Annotated[
        int,
        typer.Option("--count", "-n", min=0, max=1000, help="Also make this many cubes with the signal's statistics."),
    ] = 0,
    cubes: Annotated[Path | None, typer.Option(help="Their directory. By default, OUT's name with -cubes.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the first of them.")] = 0,
    report: Report = None,
    overwrite: Overwrite = False,
) -> None:
    """Recover the signal, its bubbles and its power from noise and foregrounds. Load options apply to every cube."""
    from eorlab.io.export import FITS_SUFFIXES, check_output, export
    from eorlab.io.safety.destinations import check_destinations
    from eorlab.recovery.storage import check_recovery_output, is_same_run, save_recovery

    inputs = [file, noise, other_half, psf, primary_beam, loading]
    directory = expand_user(cubes or out.parent / f"{out.stem}-cubes")
    # A run with --count can be resumed, so whether its outputs may be replaced is decided once its inputs are known.
    check_destinations(
        [out, report, maps], directories=[directory if count else None], inputs=inputs, overwrite=overwrite or count > 0
    )
    check_recovery_output(out, overwrite or count > 0)
    if maps:
        check_output(maps, FITS_SUFFIXES, overwrite or count > 0)
    if settings.spectra_only and (maps or count or report):
        raise EorlabError("--spectra-only makes no maps. Omit it, or omit --maps, --count and --report.")
    settings.get_bins(1.0)  # rejects invalid edges before any file is read
    lightcone, ancillary_cubes = open_observation(
        file, loading, noise, other_half, psf, primary_beam, station_diameter_m
    )
    from eorlab.recovery.api import iter_recovery
    from eorlab.recovery.cube_directory import CubeDirectory, compute_run_id
    from eorlab.recovery.result import summarise_recovery

    run_id = compute_run_id(lightcone, settings, ancillary_cubes)
    run_attributes = {"run_id": run_id, "report_id": _hash_path(report), "maps_id": _hash_path(maps)}
    replaces_output = overwrite or is_same_run(out, {"run_id": run_id})
    replaces_report, replaces_maps = (
        overwrite or is_same_run(out, {"run_id": run_id, key: run_attributes[key]}) for key in ("report_id", "maps_id")
    )
    check_destinations([maps], overwrite=replaces_maps)
    check_destinations([out], overwrite=replaces_output)
    check_destinations([report], overwrite=replaces_report)
    cube_directory = CubeDirectory(directory, run_id, seed, count, overwrite)
    if count:
        for path in {*cube_directory.find_stale_cubes(), *map(cube_directory.get_cube_path, range(count))}:
            check_destinations([out, report, maps, path], inputs=inputs, overwrite=True)

    steps = iter_recovery(lightcone, settings, **ancillary_cubes)
    recovered = finish(steps, partial(iter_with_progress, description="Recovering"))
    save_recovery(recovered.result.assign_attrs(run_attributes), out, overwrite=replaces_output)
    log_message("\n".join([*summarise_recovery(recovered.result), f"Wrote {out}."]))
    if maps:
        export(recovered.result, maps, overwrite=replaces_maps)
        log_message(f"Wrote {maps}.")
    write_report(context, "recovery", recovered, report, replaces_report)
    if count:
        _write_cubes(cube_directory, recovered)
    elif any(directory.glob("realisation-*.h5")):
        log_message(f"The cubes in {directory} are from an earlier run. Give --count and --overwrite to replace them.")


def _hash_path(path: Path | None) -> str:
    """Return a hash that identifies `path` in an output file without disclosing it."""
    return hashlib.sha256(os.fsencode(expand_user(path).resolve())).hexdigest()[:16] if path else ""


def _write_cubes(directory: CubeDirectory, recovered: RecoveryResult) -> None:
    steps = directory.iter_write_cubes(recovered)
    with report_interruption(f"The finished cubes are in {directory.path}"), closing(steps):
        written_count = finish(steps, partial(iter_with_progress, description="Separating"))
    existing_count = len(list(directory.path.glob("realisation-*.h5"))) - written_count
    suffix = f"; {existing_count} already there." if existing_count else "."
    log_message(f"Wrote {written_count} separated cube{'s' * (written_count != 1)} in {directory.path}{suffix}")


@commands.command()
def train_recovery(
    out: OutputFile,
    seeds: Annotated[int, typer.Option(min=1, help="Simulated volumes. Each takes about 25 MB of memory.")] = 120,
    steps: Annotated[int, typer.Option(min=1, help="Optimiser steps.")] = 1600,
    batch: Annotated[int, typer.Option(min=1, help="Mock observations in each step.")] = 2,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
) -> None:
    """Retrain the network that `recover` uses."""
    from eorlab.recovery.storage import check_recovery_output
    from eorlab.recovery.unet.training import retrain_network

    check_recovery_output(out, overwrite)
    training_steps = retrain_network(out, seeds, steps, batch, device, scheduler, overwrite=overwrite)
    finish(training_steps, partial(iter_with_progress, description="Simulating and training"))
    log_message(f"Wrote {out}.")
