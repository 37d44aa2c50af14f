"""The --report option. The engine does no plotting, so the caller of `run_cli` names a module that does."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from eorlab.cli.terminal import log_message

Report = Annotated[Path | None, typer.Option(help="Also write one self-contained HTML page with the figures.")]


def write_report(context: typer.Context, kind: str, result: Any, path: Path | None, overwrite: bool) -> None:
    """Write `result` to `path`, if set, with the function `write_<kind>_report` of the module `context.obj`."""
    if path:
        getattr(import_module(context.obj), f"write_{kind}_report")(result, path, overwrite=overwrite)
        log_message(f"Wrote {path}.")
