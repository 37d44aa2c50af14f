"""The settings that a message names, in Python and on the command line."""

import ast
import re
from pathlib import Path

import pytest
from typer.main import get_command

import eorlab
from eorlab.cli.app import app
from eorlab.cli.terminal import format_option_names


def list_engine_strings():
    """Return the engine's string literals, except for docstrings and the modules that build command lines."""
    paths = Path(eorlab.__file__).parent.rglob("*.py")
    trees = [
        ast.parse(path.read_text("utf-8")) for path in paths if path.parent.name != "cli" and path.stem != "workers"
    ]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [value for value in constants if isinstance(value, str)]


def list_options(command):
    options = [option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)]
    return options + [option for child in getattr(command, "commands", {}).values() for option in list_options(child)]


def test_error_lists_its_settings():
    with pytest.raises(eorlab.EorlabError, match="`hours` must be") as error:
        eorlab.ObserveSettings(hours=-1)
    assert error.value.settings == ("hours",)
    assert eorlab.EorlabError("Give `z_range=(7, 8)` or `crop`, not `crop`.").settings == ("z_range", "crop")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Load a part (`z_range=(7.25, 8.0)`).", "Load a part (--z-range 7.25 8.0)."),
        ("Use `device='cpu'`, `los_axis=0` or `noise=False`.", "Use --device cpu, --los-axis 0 or --no-noise."),
        ("Run `eorlab infer` on a`b`.h5.", "Run `eorlab infer` on a`b`.h5."),
    ],
)
def test_settings_are_spelled_as_options(message, expected):
    assert format_option_names(message) == expected


def test_engine_messages_name_only_settings_that_have_options():
    texts = list_engine_strings()
    assert [text for text in texts if re.search(r"--[a-z]{2}", text)] == []
    named_options = {option for text in texts for option in re.findall(r"--[a-z][a-z0-9-]+", format_option_names(text))}
    assert len(named_options) > 30
    assert named_options - set(list_options(get_command(app))) == set()
