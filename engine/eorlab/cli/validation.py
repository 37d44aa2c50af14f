"""`eorlab validate`."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eorlab.cli.options import AsJson, LightconeFile, Overwrite, expand_settings_options
from eorlab.cli.reports import Report, write_report
from eorlab.cli.terminal import format_option_names, iter_with_progress, log_message, open_lightcone
from eorlab.io.settings import LoadSettings
from eorlab.validation.settings import ValidationSettings

if TYPE_CHECKING:
    import xarray as xr

    from eorlab.lightcone import Lightcone

commands = typer.Typer()


@commands.command()
@expand_settings_options
def validate(
    context: typer.Context,
    target: LightconeFile,
    folder: Annotated[Path, typer.Argument(help="A directory of realisations, or one file.", show_default=False)],
    settings: ValidationSettings,
    loading: LoadSettings,
    overlay: Annotated[Path | None, typer.Option(help="A directory of lightcones to compare with.")] = None,
    out: Annotated[Path | None, typer.Option(help="Save every statistic, as .h5, .npz or .csv.")] = None,
    report: Report = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Compare realisations with their target, and print a scorecard. The load options apply to target and overlay."""
    from eorlab.io.export import RESULT_SUFFIXES, check_output, export_results
    from eorlab.io.load import list_lightcone_files, load
    from eorlab.io.safety.destinations import check_destinations
    from eorlab.validation.covariance import find_covariance_error
    from eorlab.validation.ensemble import VALIDATION_FORMAT, Validation, list_realisation_files

    files, overlay_files = list_realisation_files(folder), list_lightcone_files(overlay) if overlay else []
    check_destinations([out, report], inputs=[target, loading, *files, *overlay_files], overwrite=overwrite)
    if out:
        check_output(out, RESULT_SUFFIXES, overwrite)

    def reload_target(z_min: float, z_max: float) -> Lightcone:
        return load(target, **loading.replace(z_range=(z_min, z_max)).as_dict())

    validation = Validation(
        open_lightcone(target, loading), settings, reopen=reload_target if loading.z_range else None
    )
    list(iter_with_progress(validation.iter_add_all(files), "Realisations"))
    validation.require_realisations()
    if settings.twins:
        list(iter_with_progress(validation.iter_add_twins(), "Gaussian twins"))
    if overlay_files:
        list(iter_with_progress(validation.iter_add_overlay(overlay_files, **loading.as_dict()), "Overlay"))
    results = validation.results()
    scorecard = results["scorecard"]
    requests_covariance = settings.covariance != ValidationSettings.covariance
    for note in filter(
        None,
        [*validation.notes, scorecard.attrs.get("left_out"), requests_covariance and find_covariance_error(results)],
    ):
        log_message(note)
    if as_json:
        print(json.dumps(_to_json_dict(scorecard), indent=2))
    else:
        print(format_option_names(_format_scorecard(scorecard, validation.count)))
    if out:
        export_results(out, results, VALIDATION_FORMAT, overwrite=overwrite)
    write_report(context, "validation", results, report, overwrite)


def _to_json_dict(scorecard: xr.Dataset) -> dict[str, Any]:
    scores = {
        score: {key: None if isinstance(value, float) and math.isnan(value) else value for key, value in row.items()}
        for score, row in scorecard.to_dataframe().to_dict("index").items()
    }
    for row in scores.values():
        row["passed"] = {"met": True, "over": False, "under": False}.get(str(row["verdict"]))
    return {"scores": scores, "settings": json.loads(scorecard.settings), "eorlab_version": scorecard.eorlab_version}


def _format_scorecard(scorecard: xr.Dataset, realisation_count: int) -> str:
    from eorlab.validation.scorecard import summarise_verdicts

    lines = [
        f"{'':31}{'evidence':12}{'error %':>8}{'goal %':>8}{'Gaussian %':>12}{'scatter/cosmic':>16}{'distance':>10}"
    ]
    for row in scorecard.to_dataframe().itertuples():
        columns = ((row.error, 8), (row.goal, 8), (row.twin_error, 12), (row.scatter_ratio, 16), (row.distance, 10))
        cells = "".join("–".rjust(width) if math.isnan(value) else f"{value:{width}.2f}" for value, width in columns)
        lines.append(f"{row.label:31}{row.evidence:12}{cells}  {row.verdict}")
    noun = "realisation" if realisation_count == 1 else "realisations"
    return "\n".join([*lines, f"The mean of {realisation_count} {noun} meets {summarise_verdicts(scorecard)}."])
