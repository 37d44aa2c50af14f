"""The exception type for user-facing errors, and the markup by which a message names a setting.

A message writes a setting in backticks as its Python keyword, with an optional literal: `z_range` or `device='cpu'`.
The command line shows it as an option, and the app as the label of a control.
"""

import ast
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_NUMBER = r"(?:0|[1-9]\d*)(?:\.\d+)?"
_LITERAL = rf"'[\w,-]+'|True|False|{_NUMBER}|\({_NUMBER}, {_NUMBER}\)"
_REFERENCE = re.compile(rf"(?<![^\s(])`([a-z][a-z0-9_]*)(?:=({_LITERAL}))?`")


class SettingReference(NamedTuple):
    """A setting that a message names. `value` is the one that it suggests, or None."""

    name: str
    value: Any = None


class EorlabError(ValueError):
    """Invalid input. The message states the cause and how to correct it.

    Examples
    --------
    >>> try:
    ...     eorlab.load("missing.h5")
    ... except eorlab.EorlabError as error:
    ...     print(error)
    There is no file missing.h5. Check the path.
    """

    @property
    def settings(self) -> tuple[str, ...]:
        """The names of the settings that the message refers to."""
        return tuple(dict.fromkeys(match[1] for match in _REFERENCE.finditer(str(self))))


def format_setting_references(message: str, format_reference: Callable[[SettingReference], str]) -> str:
    """Return `message` with each setting that it names replaced by the text from `format_reference`."""
    return _REFERENCE.sub(
        lambda match: format_reference(SettingReference(match[1], match[2] and ast.literal_eval(match[2]))), message
    )
