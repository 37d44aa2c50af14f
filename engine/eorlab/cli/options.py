"""Generate command options from settings classes, so that each setting is declared and validated once."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import param
import typer

from eorlab.cli.terminal import format_option_names
from eorlab.settings import Settings

LightconeFile = Annotated[Path, typer.Argument(help="A lightcone in any supported format.", show_default=False)]
OutputFile = Annotated[Path, typer.Option("--out", help="The file to write.", show_default=False)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Scheduler = Annotated[str | None, typer.Option(help="Address of a dask scheduler. By default, tasks run locally.")]


def expand_settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter of `command` that is annotated with a `Settings` class by one option per field."""
    arguments = inspect.signature(command).parameters
    settings_classes = {
        name: argument.annotation
        for name, argument in arguments.items()
        if inspect.isclass(argument.annotation) and issubclass(argument.annotation, Settings)
    }

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        settings = {
            name: settings_class(**{key: values.pop(key) for key in settings_class.get_fields()})
            for name, settings_class in settings_classes.items()
        }
        command(**values, **settings)

    expanded = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, parameter in arguments.items()
        if name not in settings_classes
    ]
    expanded += [
        _build_option(field, settings_class)
        for settings_class in settings_classes.values()
        for field in settings_class.get_fields().values()
    ]
    wrapper.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return wrapper


def _build_option(field: param.Parameter, settings_class: type[Settings]) -> inspect.Parameter:
    choices = [str(choice) for choice in getattr(field, "objects", ()) if choice is not None]
    help_text = format_option_names(" ".join((field.doc or "").split()))
    help_text += f" One of: {', '.join(choices)}." if choices else ""
    option = typer.Option(help=help_text, rich_help_panel=f"{settings_class.__name__.removesuffix('Settings')} options")
    annotation = Annotated[_get_value_type(field) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def _get_value_type(field: param.Parameter) -> Any:
    if isinstance(field, param.Range):
        return tuple[float, float]
    if isinstance(field, param.Tuple):
        return tuple[(int,) * field.length]  # type: ignore[misc]
    for parameter_type, value_type in ((param.Boolean, bool), (param.Integer, int), (param.Number, float)):
        if isinstance(field, parameter_type):
            return value_type
    return str
