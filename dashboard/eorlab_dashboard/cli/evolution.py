"""`eorlab evolution`: the lightcone effect on each spectrum, as a mean over seeds."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from eorlab.cli.options import Overwrite, expand_settings_options
from eorlab.cli.terminal import iter_with_progress, log_message
from eorlab.errors import EorlabError
from eorlab.runtime.steps import finish
from eorlab.simulation.settings import SimulationSettings
from eorlab.statistics.settings import ESTIMATORS, SpectrumSettings

commands = typer.Typer()


@commands.command()
@expand_settings_options
def evolution(
    out: Annotated[Path, typer.Option(help="The figure: .pdf, .png or .svg, or .csv for its numbers.")],
    model: SimulationSettings,
    seeds: Annotated[int, typer.Option(min=1, help="Average over this many simulations.")] = 100,
    redshift: Annotated[list[float] | None, typer.Option(help="A column's redshift. Repeat for more.")] = None,
    estimator: Annotated[str, typer.Option(help=f"One of: {', '.join(ESTIMATORS)}.")] = ESTIMATORS[0],
    overwrite: Overwrite = False,
) -> None:
    """Draw the coeval spectrum, the whole cone's, the sPS and the ePS at z = 7.69, 8.01 and 8.35, with residuals."""
    from eorlab.io.safety.destinations import check_destinations
    from eorlab.simulation.comparison import PUBLISHED_REDSHIFTS, iter_coeval_comparison
    from eorlab_dashboard.export import FORMATS, save_figure
    from eorlab_dashboard.plots.evolution import letter_figure

    check_destinations([out], overwrite=overwrite)
    if out.suffix.lower().lstrip(".") not in FORMATS:
        raise EorlabError(f"Cannot save a figure as {out.name}. End its name in one of: {', '.join(FORMATS)}.")
    spectrum_settings = SpectrumSettings(published=True, estimator=estimator)
    steps = iter_coeval_comparison(model, spectrum_settings, redshift or PUBLISHED_REDSHIFTS, range(seeds))
    comparison = finish(steps, partial(iter_with_progress, description="Seeds"))
    save_figure(letter_figure(comparison), out, overwrite=overwrite)
    eps = comparison.sel(spectrum="eps").dropna("k", how="all", subset=["residual"])
    cells = [
        [f"{residual:+.1f} ± {error:.1f}" for residual, error in zip(*row, strict=True)]
        for row in zip(eps.residual.values, eps.residual_error.values, strict=True)
    ]
    print("ePS over the coeval spectrum, less 1, in %")
    print(f"{'k [1/Mpc]':>10}" + "".join(f"{f'z = {z:g}':>15}" for z in eps.redshift.values))
    for k, *row in zip(eps.k.values, *cells, strict=True):
        print(f"{k:10.3f}" + "".join(f"{cell:>15}" for cell in row))
    log_message(f"Wrote {out}.")
