"""Self-contained HTML reports."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from eorlab.cli.terminal import format_option_names
from eorlab.io.storage import PathLike, write_atomically
from eorlab.validation.scorecard import summarise_verdicts
from eorlab_dashboard.export import export_figure
from eorlab_dashboard.plots import validation
from eorlab_dashboard.styles.markup import escape_html, format_definition_list, format_html_table
from eorlab_dashboard.styles.theme import FONT, LIGHT, read_stylesheet

# Report-specific modules are imported lazily, since PyTorch and scipy.stats take seconds to import.
if TYPE_CHECKING:
    from eorlab.recovery.api import RecoveryResult

PAGE_TEMPLATE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
body {{ {colours} color: var(--lab-text); font: 15px {font}; margin: 2em auto; max-width: 1250px; padding: 0 1em; }}
img {{ max-width: 100%; }}
table, dl {{ max-width: 760px; }}
{text}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def write_report(
    path: PathLike,
    title: str,
    sections: Mapping[str, Sequence[Any]],
    attributes: Mapping[Any, Any],
    *,
    overwrite: bool = False,
) -> None:
    """Write `sections` (plots, tables and text, by heading) to `path`, with the provenance in `attributes`."""
    record = {"eorlab version": attributes["eorlab_version"]} | json.loads(attributes["settings"])
    body = [
        f"<h2>{escape_html(heading)}</h2>\n" + "\n".join(map(_to_html, parts)) for heading, parts in sections.items()
    ]
    page = PAGE_TEMPLATE.format(
        title=escape_html(title),
        colours=" ".join(f"--lab-{name}: {colour};" for name, colour in LIGHT.items()),
        font=FONT,
        text=read_stylesheet("text") + read_stylesheet("table"),
        body="\n".join([*body, f"<h2>How this was made</h2>\n{format_definition_list(record)}"]),
    )
    with write_atomically(path, overwrite=overwrite) as partial_path:
        partial_path.write_text(page, "utf-8")


def write_validation_report(results: Mapping[str, xr.Dataset], path: PathLike, *, overwrite: bool = False) -> None:
    """Write the scorecard and all figures of `results`, from `eorlab.validate`, to `path`."""
    attributes, names = results["scorecard"].attrs, results["histogram"].realisation_name.values
    sections = {
        "Scorecard": [f"The ensemble meets {summarise_verdicts(results['scorecard'])}.", validation.scorecard(results)],
        **validation.every_figure(results),
    }
    sections["Realisations"] = [", ".join(names) or "None."]
    title = f"Validation of {json.loads(attributes['settings'])['target']}"
    write_report(path, title, sections, attributes, overwrite=overwrite)


def write_inference_report(posterior: xr.Dataset, path: PathLike, *, overwrite: bool = False) -> None:
    """Write the intervals, corner plot, fit and chains of `posterior`, from `eorlab.infer`, to `path`."""
    from eorlab_dashboard.plots import band_powers, inference

    plots = band_powers if posterior.statistic == "band powers" else inference
    write_report(path, "Inference", plots.build_report_sections(posterior), posterior.attrs, overwrite=overwrite)


def write_recovery_report(recovered: RecoveryResult, path: PathLike, *, overwrite: bool = False) -> None:
    """Write the observation, maps and spectra of `recovered` to `path`."""
    from eorlab_dashboard.plots import recovery

    observation, result = recovered.lightcone, recovered.result
    write_report(
        path,
        f"Recovery of {observation.name}",
        recovery.build_report_sections(observation, result),
        result.attrs,
        overwrite=overwrite,
    )


def _to_html(part: Any) -> str:
    if isinstance(part, str):
        return f"<p>{escape_html(format_option_names(part))}</p>"
    if isinstance(part, pd.DataFrame):
        return format_html_table(part)
    title = part.opts.get("plot", backend="bokeh").kwargs.get("title", "Figure")
    encoded_svg = base64.b64encode(export_figure(part, "svg")).decode()
    return f'<img alt="{escape_html(title)}" src="data:image/svg+xml;base64,{encoded_svg}">'
