"""The `eorlab` command: the engine's commands, and those that draw or serve."""

from eorlab.cli.app import app, run_cli
from eorlab_dashboard.cli import evolution, serve

app.add_typer(serve.commands)
app.add_typer(evolution.commands)


def main(arguments: list[str] | None = None) -> None:
    run_cli(arguments, report_module="eorlab_dashboard.reports")
