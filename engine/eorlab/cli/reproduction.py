"""`eorlab reproduce`."""

from collections.abc import Generator
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from eorlab.cli.options import Scheduler, expand_settings_options
from eorlab.cli.terminal import iter_with_stage_progress, log_message, open_lightcone, report_interruption
from eorlab.io.safety.destinations import check_destinations
from eorlab.io.settings import LoadSettings
from eorlab.reproduction.settings import InferenceReproductionSettings, SynthesisReproductionSettings
from eorlab.runtime.steps import Progress, finish

if TYPE_CHECKING:
    import xarray as xr

REPORT_FILE = "report.html"
OutputDirectory = Annotated[Path, typer.Option("--out", help="The output directory.", show_default=False)]

commands, reproduce = typer.Typer(), typer.Typer(no_args_is_help=True)
commands.add_typer(reproduce, name="reproduce", help="Repeat the analysis of a source paper, and write a report.")


@reproduce.command("synthesis")
@expand_settings_options
def run_synthesis_reproduction(
    context: typer.Context,
    out: OutputDirectory,
    settings: SynthesisReproductionSettings,
    loading: LoadSettings,
    file: Annotated[Path | None, typer.Argument(help="The target. By default, a stand-in for LoReLi II.")] = None,
    scheduler: Scheduler = None,
) -> None:
    """Repeat the synthesis and validation of Hothi et al. (2026). Repeating the command resumes it."""
    check_destinations(directories=[out])
    target = open_lightcone(file, loading) if file else None
    from eorlab.reproduction.synthesis import iter_synthesis_reproduction

    _run_and_report(context, "synthesis", iter_synthesis_reproduction(out, target, settings, scheduler=scheduler), out)


@reproduce.command("inference")
@expand_settings_options
def run_inference_reproduction(
    context: typer.Context,
    out: OutputDirectory,
    settings: InferenceReproductionSettings,
    loading: LoadSettings,
    file: Annotated[Path | None, typer.Argument(help="A noise-free lightcone to fit, which sets the grid.")] = None,
    scheduler: Scheduler = None,
    workers: Annotated[int | None, typer.Option(min=0, help="The most local processes. 0 uses this one.")] = None,
) -> None:
    """Repeat the published comparison of the ePS, sPS and cPS. Repeating the command resumes it."""
    check_destinations(directories=[out])
    target = open_lightcone(file, loading) if file else None
    from eorlab.reproduction.inference import iter_inference_reproduction

    steps = iter_inference_reproduction(out, target, settings, scheduler=scheduler, workers=workers)
    _run_and_report(context, "inference", steps, out)


def _run_and_report(
    context: typer.Context, paper: str, steps: Generator[Progress, None, xr.DataTree], output_directory: Path
) -> None:
    """Exhaust `steps` with a progress bar for each stage, then write the report and print its first table."""
    with report_interruption(f"The finished stages are in {output_directory}"), closing(steps):
        result = finish(steps, iter_with_stage_progress)
    # The reports are in the package that holds the module named by `context.obj`, since the engine does not plot.
    report = import_module(f"{context.obj.partition('.')[0]}.reproduction.{paper}")
    report.write_reproduction_report(result, output_directory / REPORT_FILE)
    print(report.tabulate_comparison(result).to_string(na_rep="–"))
    log_message(f"Wrote {output_directory / REPORT_FILE}.")
