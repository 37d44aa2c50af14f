"""`eorlab info` and `eorlab convert`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from eorlab.cli.options import AsJson, LightconeFile, Overwrite, expand_settings_options
from eorlab.cli.terminal import format_option_names, iter_with_progress, log_message, log_notes
from eorlab.io.settings import LoadSettings
from eorlab.provenance import to_json

commands = typer.Typer()


@commands.command()
@expand_settings_options
def info(file: LightconeFile, loading: LoadSettings, as_json: AsJson = False) -> None:
    """Describe a lightcone: its grid, redshifts, cosmology and values."""
    from eorlab.io.summary import summarise_file

    description = summarise_file(file, **loading.as_dict())
    print(to_json(description) if as_json else format_option_names(_format_summary(description)))


@commands.command()
@expand_settings_options
def convert(
    file: LightconeFile,
    out: Annotated[Path, typer.Argument(help="The file to write: .h5, .fits, .fits.gz or .npz.", show_default=False)],
    loading: LoadSettings,
    overwrite: Overwrite = False,
) -> None:
    """Write a lightcone, or a part of it, in eorlab's own format or for another program."""
    from eorlab.io.export import LIGHTCONE_SUFFIXES, check_output, export
    from eorlab.io.load import open_selection

    check_output(out, LIGHTCONE_SUFFIXES, overwrite, inputs=[file, loading])
    with open_selection(file, loading) as selection:
        list(iter_with_progress(selection.read(), "Reading"))
        lightcone = selection.to_lightcone()
    export(lightcone, out, overwrite=overwrite)
    log_notes(lightcone)
    if lightcone.fault:
        log_message(f"{lightcone.fault} They are preserved in {out}, and every analysis will reject them.")
    log_message(f"Wrote {out}: {lightcone.grid_summary}.")


def _format_summary(description: dict[str, Any]) -> str:
    cosmology, (nx, ny, channels) = description["cosmology"], description["shape"]
    cell_mpc, channel_mpc = description["cell_size_mpc"], description["channel_depth_mpc"]
    rows = {
        "File": f"{description['name']} ({description['format']})",
        "Cells": f"{nx} × {ny} × {channels} (x, y, line of sight)",
        "Cell size": f"{cell_mpc:.5g} Mpc on the sky, {channel_mpc:.5g} Mpc deep on average",
        "Volume": f"{nx * cell_mpc:.5g} × {ny * cell_mpc:.5g} × {channels * channel_mpc:.5g} Mpc, comoving",
        "Redshift": f"{description['z_first']:.4f} to {description['z_last']:.4f}",
        "Frequency": "{:.2f} to {:.2f} MHz".format(*description["frequency_range_mhz"]),
        "Line": f"rest frequency {description['rest_frequency_mhz']:.10g} MHz",
        "Cosmology": "h = {h:g}, Ωm = {omega_m:g}, Ωb = {omega_b:g}, σ₈ = {sigma_8:g}, n_s = {n_s:g}".format(
            **cosmology
        )
        + " (Planck 2018, assumed: the file gives none)" * cosmology["assumed"],
    }
    if "mean" in description:
        rows["Values"] = "mean {mean:.4g}, std {std:.4g}, from {min:.4g} to {max:.4g} mK".format(**description)
        rows["Exactly zero"] = f"{description['zero_fraction']:.1%} of the cells"
    if neutral_fraction_range := description.get("neutral_fraction_range"):
        rows["Neutral"] = "{:.3f} to {:.3f} by volume, as the file records it".format(*neutral_fraction_range)
    excluded_keys = ("other_fields", "neutral_fraction", "neutral_fraction_redshifts")
    records = {key: to_json(value) for key, value in description["metadata"].items() if key not in excluded_keys}
    lines = [f"{name:14}{text}" for name, text in rows.items()]
    lines += [f"{'Record':14}{key}: {text[:300]}{'…' * (len(text) > 300)}" for key, text in records.items()]
    return "\n".join([*lines, *(f"{'Note':14}{note}" for note in description["notes"])])
