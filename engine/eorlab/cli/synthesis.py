"""`eorlab synth`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from eorlab.cli.options import LightconeFile, Scheduler, expand_settings_options
from eorlab.cli.terminal import iter_with_progress, log_message, open_lightcone, report_interruption
from eorlab.io.safety.destinations import check_destinations
from eorlab.io.settings import LoadSettings
from eorlab.synthesis.settings import SynthesisSettings

commands = typer.Typer()


@commands.command()
@expand_settings_options
def synth(
    file: LightconeFile,
    out: Annotated[Path, typer.Option(help="The output directory.", show_default=False)],
    settings: SynthesisSettings,
    loading: LoadSettings,
    count: Annotated[int, typer.Option("--count", "-n", help="How many, with consecutive seeds from --seed.")] = 1,
    scheduler: Scheduler = None,
) -> None:
    """Synthesise lightcones with the statistics of FILE. Repeating the command resumes an interrupted run."""
    check_destinations(directories=[out])
    lightcone = open_lightcone(file, loading)
    from eorlab.synthesis.ensemble import iter_ensemble

    steps = iter_ensemble(lightcone, out, count, settings, scheduler)
    with report_interruption(f"The finished realisations are in {out}"), closing(steps):
        written_count = sum(step.written is not None for step in iter_with_progress(steps, "Synthesising"))
    log_message(
        f"Made {written_count} of {count} in {out}"
        + (f"; {count - written_count} already there." if written_count < count else ".")
    )
    if (stored_count := len(list(out.glob("realisation-*.h5")))) > count:
        log_message(f"{out} holds {stored_count} realisations in all, and `eorlab validate` uses every one.")
    if not settings.cosmic_variance:
        log_message("These realisations vary too little for error bars. For a covariance, use --cosmic-variance.")
