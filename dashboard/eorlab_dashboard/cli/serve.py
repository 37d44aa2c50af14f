"""`eorlab serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from eorlab.cli.options import expand_settings_options
from eorlab.cli.terminal import open_lightcone
from eorlab.io.settings import LoadSettings
from eorlab_dashboard.workspace.settings import RetentionSettings

# Long spin-waits of idle threads take CPU time from the pages, and no spin-wait slows a synthesis by half.
# PyTorch and NumPy read these when they are first imported.
SPIN_WAIT_ENVIRONMENT = {"GOMP_SPINCOUNT": "5000", "OPENBLAS_THREAD_TIMEOUT": "18"}

commands = typer.Typer()


@commands.command()
@expand_settings_options
def serve(
    loading: LoadSettings,
    keeping: RetentionSettings,
    file: Annotated[Path | None, typer.Argument(help="The lightcone to open on. By default, the demo.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")] = 5006,
    browser: Annotated[bool, typer.Option(help="Open a browser on the app.")] = True,
    folder: Annotated[Path, typer.Option(help="The only folder whose files the app may open.")] = Path(),
    workspaces: Annotated[
        Path | None, typer.Option(help="Where each browser's work is kept. By default, in your own data folder.")
    ] = None,
    address: Annotated[
        str, typer.Option(help="Where to listen. 0.0.0.0 serves a network, with EORLAB_PASSWORD.")
    ] = "127.0.0.1",
    host: Annotated[list[str] | None, typer.Option(help="A name or IP address that others type to reach it.")] = None,
    list_workspaces: Annotated[
        bool, typer.Option("--list-workspaces", help="Print the private link of every stored workspace, and exit.")
    ] = False,
) -> None:
    """Serve the app."""
    os.environ.update(SPIN_WAIT_ENVIRONMENT | dict(os.environ))
    lightcone = open_lightcone(file, loading) if file else None

    from eorlab_dashboard.server import serve as server
    from eorlab_dashboard.server.pages import ServerConfig
    from eorlab_dashboard.server.private_links import describe_workspaces
    from eorlab_dashboard.server.workspaces import WorkspaceRegistry
    from eorlab_dashboard.widgets.file_form import format_load_call
    from eorlab_dashboard.workspace.data_directory import DataDirectory

    root = workspaces and workspaces.absolute()
    store = WorkspaceRegistry(root, keeping, is_shared=bool(server.get_password()))
    if list_workspaces:
        print(*describe_workspaces(store, server.format_base_url(address, port, host or [])), sep="\n")
        return
    redshifts_path = loading.redshifts and Path(loading.redshifts).absolute()
    loading = loading.replace(redshifts=redshifts_path)
    code = f"cone = {format_load_call(file.absolute(), loading)}" if file else ""
    config = ServerConfig(lightcone, code, DataDirectory(folder).root, store, loading)
    server.run_server(config, address, port, host or [], browser)
