"""`eorlab simulate`."""

from typing import Annotated

import typer

from eorlab.cli.options import OutputFile, Overwrite, expand_settings_options
from eorlab.cli.terminal import log_message
from eorlab.simulation.settings import SimulationSettings

commands = typer.Typer()


@commands.command()
@expand_settings_options
def simulate(
    out: OutputFile,
    settings: SimulationSettings,
    seed: Annotated[int, typer.Option(help="Seed of the initial density.")] = 0,
    coeval: Annotated[float | None, typer.Option(help="Write the periodic box at this redshift instead.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Simulate a lightcone of reionisation from M_min, N_ion and R_mfp, by the recipe of 21cmFAST."""
    from eorlab.io.export import LIGHTCONE_SUFFIXES, check_output, export
    from eorlab.simulation import model

    check_output(out, LIGHTCONE_SUFFIXES, overwrite)
    lightcone = model.simulate(settings, seed) if coeval is None else model.coeval_box(coeval, settings, seed)
    export(lightcone, out, overwrite=overwrite)
    neutral_fractions = lightcone.metadata["neutral_fraction"]
    range_text = (
        f"{neutral_fractions[0]:.2f} to {neutral_fractions[-1]:.2f}"
        if coeval is None
        else f"{sum(neutral_fractions) / len(neutral_fractions):.2f}"
    )
    log_message(f"Wrote {out}: {' × '.join(map(str, lightcone.shape))} cells, neutral fraction {range_text}.")
