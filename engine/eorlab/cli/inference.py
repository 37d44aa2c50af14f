"""`eorlab campaign`, `train`, `infer` and `forecast`."""

import json
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eorlab.cli.ancillary_cubes import (
    NoiseFile,
    OtherHalfFile,
    PrimaryBeamFile,
    PsfFile,
    StationDiameter,
    open_observation,
)
from eorlab.cli.band_powers import CovarianceFile, WindowFile, open_band_powers
from eorlab.cli.options import AsJson, OutputFile, Overwrite, Scheduler, expand_settings_options
from eorlab.cli.reports import Report, write_report
from eorlab.cli.terminal import iter_with_progress, iter_with_stage_progress, log_message
from eorlab.errors import EorlabError
from eorlab.inference.settings import DesignSettings, ForecastSettings, InferSettings, SummarySettings, TrainSettings
from eorlab.io.settings import LoadSettings
from eorlab.runtime.steps import Progress, finish

if TYPE_CHECKING:
    import xarray as xr

    from eorlab.inference.emulator.emulator import Emulator
    from eorlab.lightcone import Lightcone

commands = typer.Typer()

EmulatorFile = Annotated[Path | None, typer.Option(help="A file from `eorlab train`, for your own campaign.")]
Workers = Annotated[int | None, typer.Option(min=0, help="At most this many local processes; 0 runs in this process.")]


@commands.command()
@expand_settings_options
def campaign(
    out: Annotated[Path, typer.Option(help="The campaign directory. A rerun resumes it.", show_default=False)],
    design: DesignSettings,
    summary: SummarySettings,
    loading: LoadSettings,
    table: Annotated[
        Path | None, typer.Option(help="Use your own lightcones: a table of files and parameters.")
    ] = None,
    lightcones: Annotated[Path | None, typer.Option(help="Their directory. By default, the table's.")] = None,
    parameters: Annotated[str | None, typer.Option(help="The table's columns to infer, comma-separated.")] = None,
    derived: Annotated[str | None, typer.Option(help="Columns derived from those, comma-separated.")] = None,
    simulator: Annotated[str | None, typer.Option(help="Call your own Python function: MODULE:FUNCTION.")] = None,
    ranges: Annotated[
        list[str] | None, typer.Option("--range", help="One of its parameters: NAME=LOW:HIGH. Repeat for more.")
    ] = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Run the simulations that an emulator learns from, or measure your own."""
    from eorlab.inference.datasets.campaign import iter_campaign
    from eorlab.inference.datasets.simulations import Simulations, SimulationSource
    from eorlab.inference.datasets.user_lightcones import OwnLightcones
    from eorlab.inference.datasets.user_simulator import OwnSimulator
    from eorlab.io.safety.destinations import check_destinations

    if table is None and (lightcones or parameters or derived or loading.as_dict() != LoadSettings().as_dict()):
        raise EorlabError("Custom lightcones need a table of their parameters. Specify it with --table.")
    if table is not None and design.as_dict() != DesignSettings().as_dict():
        raise EorlabError("With --table, the lightcones set the grid and the prior. Omit the design options.")
    columns = [name.strip() for name in parameters.split(",")] if parameters else None
    check_destinations(directories=[out])
    source: SimulationSource
    if simulator or ranges:
        if table or not simulator or design.as_dict() != DesignSettings(points=design.points).as_dict():
            raise EorlabError("Specify --simulator with --range and --points, and no table or other design options.")
        source = OwnSimulator(_import_function(simulator), _parse_ranges(ranges), design.points)
    elif table:
        derived_columns = [name.strip() for name in derived.split(",")] if derived else []
        source = OwnLightcones(lightcones or table.parent, table, columns, loading, derived_columns)
    else:
        source = Simulations(design)
    prior = source.prior
    for name, low, high in zip(prior.names, prior.low, prior.high, strict=True):
        log_message(f"{name} runs from {low:g} to {high:g}.")
    steps = iter_campaign(out, source, summary, scheduler=scheduler, workers=workers)
    completed_campaign = finish(steps, partial(iter_with_progress, description="Campaign"))
    runs = completed_campaign.runs
    if completed_campaign.setup.sensitivity:
        log_message(f"The noise follows {completed_campaign.setup.sensitivity}.")
    log_message(f"{out} holds the statistics of {runs.sizes['run']} lightcones, {int(runs.mock.sum())} of them mocks.")


@commands.command()
@expand_settings_options
def train(
    folder: Annotated[Path, typer.Argument(help="A directory from `eorlab campaign`.", show_default=False)],
    out: OutputFile,
    settings: TrainSettings,
    overwrite: Overwrite = False,
) -> None:
    """Train an emulator of each statistic on a campaign. Repeating the command resumes an interrupted run."""
    from eorlab.inference.datasets.campaign import CAMPAIGN_FILE, PLAN_FILE, Campaign
    from eorlab.inference.emulator import training
    from eorlab.inference.tables import format_emulator_table
    from eorlab.io.safety.destinations import check_destinations

    check_destinations([out], inputs=[folder, folder / CAMPAIGN_FILE, folder / PLAN_FILE], overwrite=overwrite)
    steps = training.iter_training(Campaign.load(folder), settings, out, overwrite=overwrite)
    emulator = finish(
        steps, lambda steps: iter_with_progress(_iter_with_loss_logging(steps, settings.epochs), "Training")
    )
    print(format_emulator_table(emulator))


@commands.command()
@expand_settings_options
def infer(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A lightcone, or a table of band powers.", show_default=False)],
    settings: InferSettings,
    loading: LoadSettings,
    noise: NoiseFile = None,
    other_half: OtherHalfFile = None,
    psf: PsfFile = None,
    primary_beam: PrimaryBeamFile = None,
    station_diameter_m: StationDiameter = None,
    covariance: CovarianceFile = None,
    window: WindowFile = None,
    emulator: EmulatorFile = None,
    fix: Annotated[list[str] | None, typer.Option(help="Fix a parameter: NAME=VALUE. Repeat for more.")] = None,
    prior: Annotated[list[str] | None, typer.Option(help="Narrow a prior: NAME=LOW:HIGH. Repeat for more.")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the chain, for ArviZ. A rerun resumes it.")] = None,
    report: Report = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Infer reionisation and heating from a lightcone or band powers. A new grid takes a few minutes, once."""
    from eorlab.inference.api import iter_inference
    from eorlab.inference.emulator.emulator import PRETRAINED_EMULATOR_PATH
    from eorlab.inference.posterior.chain_summary import to_json_values
    from eorlab.inference.tables import format_posterior_table
    from eorlab.io.safety.destinations import check_destinations
    from eorlab.lightcone.observation_record import ObservationRecord

    # The fit decides whether an existing chain can be resumed.
    inputs = [
        file,
        noise,
        other_half,
        psf,
        primary_beam,
        covariance,
        window,
        emulator or PRETRAINED_EMULATOR_PATH,
        loading,
    ]
    check_destinations([out, report], inputs=inputs, overwrite=True)
    check_destinations([report], overwrite=overwrite)
    fixed = {name: value for name, (value,) in _parse_assignments(fix, "NAME=VALUE").items()}
    ranges = _parse_ranges(prior)
    data: Lightcone | xr.Dataset | None = open_band_powers(file, loading, covariance, window)
    cubes = {"noise": noise, "other_half": other_half, "psf": psf, "primary_beam": primary_beam or station_diameter_m}
    ancillary_cubes: dict[str, Any] = {name: cube for name, cube in cubes.items() if cube is not None}
    if data is None:
        data, ancillary_cubes = open_observation(
            file, loading, noise, other_half, psf, primary_beam, station_diameter_m
        )
        if settings.hours and ObservationRecord.from_metadata(data.metadata) is None:
            log_message(f"{data.name} records no observation, so the noise of {settings.hours:g} hours is added to it.")
    steps = iter_inference(
        data,
        settings,
        _load_emulator(emulator),
        ancillary_cubes=ancillary_cubes,
        fix=fixed,
        prior=ranges,
        output_path=out,
        overwrite=overwrite,
        scheduler=scheduler,
        workers=workers,
    )
    posterior = finish(steps, iter_with_stage_progress)
    print(json.dumps(to_json_values(posterior), indent=2) if as_json else format_posterior_table(posterior))
    for warning in posterior.attrs["warnings"]:
        log_message(warning)
    write_report(context, "inference", posterior, report, overwrite)


@commands.command()
@expand_settings_options
def forecast(
    settings: ForecastSettings,
    emulator: EmulatorFile = None,
    out: Annotated[Path | None, typer.Option(help="Save the widths, the coverage and every mock's rank.")] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Compare the statistics' interval widths and coverage, and show what each summary adds."""
    from eorlab.inference import forecast as forecasts
    from eorlab.inference.tables import format_forecast_table
    from eorlab.io.export import RESULT_SUFFIXES, check_output, export_results

    if out:
        check_output(out, RESULT_SUFFIXES, overwrite, inputs=[emulator])
    steps = forecasts.iter_forecast(_load_emulator(emulator), settings, scheduler=scheduler, workers=workers)
    result = finish(steps, partial(iter_with_progress, description="Mocks"))
    print(format_forecast_table(result))
    if out:
        exported = result.drop_dims("mock", errors="ignore") if out.suffix == ".csv" else result
        export_results(out, {"forecast": exported}, forecasts.FORECAST, overwrite=overwrite)


def _load_emulator(path: Path | None) -> Emulator | None:
    from eorlab.inference.emulator.emulator import Emulator

    return Emulator.load(path) if path else None


def _iter_with_loss_logging(steps: Iterable[Progress], epochs: int) -> Iterator[Progress]:
    for step in steps:
        if step.epoch % 500 == 0 or step.done % epochs == 0:
            log_message(
                f"{step.statistic}, epoch {step.epoch}: loss {step.training_loss:.2e}, test {step.test_loss:.2e}"
            )
        yield step


def _import_function(name: str) -> Any:
    """Import `name` (MODULE:FUNCTION), searching the working directory too, as `python` does."""
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise EorlabError(
            f"Cannot import {name!r}: {error}. Expected MODULE:FUNCTION, such as my_code:simulate."
        ) from error


def _parse_ranges(texts: list[str] | None) -> dict[str, tuple[float, float]]:
    return {name: (low, high) for name, (low, high) in _parse_assignments(texts, "NAME=LOW:HIGH").items()}


def _parse_assignments(texts: list[str] | None, syntax: str) -> dict[str, list[float]]:
    assignments: dict[str, list[float]] = {}
    for text in texts or ():
        name, _, numbers = text.partition("=")
        try:
            values = [float(number) for number in numbers.split(":")]
        except ValueError:
            values = []
        if len(values) != syntax.count(":") + 1 or name in assignments:
            raise EorlabError(f"Cannot parse {text!r}. Expected {syntax}, once for each parameter.")
        assignments[name] = values
    return assignments
