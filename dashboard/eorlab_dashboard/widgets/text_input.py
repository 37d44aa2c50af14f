"""Conversion between parameter values and the text of input boxes.

Bokeh's numeric inputs drop every character that they cannot parse, so "1,5" arrives as 15. Numbers are therefore
entered as text and parsed here.
"""

import math
import re
from typing import Any

import param

from eorlab.errors import EorlabError

NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
INTEGER = re.compile(r"[+-]?[0-9]+")
DIGITS_AROUND_COMMA = re.compile(r"[0-9]+,[0-9]+")
SEPARATOR = re.compile(r"\s*(?:[,;:x×–—]|to|\.\.|(?<=[\d\s])-)\s*|\s+")


class InputErrors(dict[str, EorlabError]):
    """The error of each input box that holds invalid text, by parameter name."""

    def check(self) -> None:
        """Raise the first error. Call before an action that reads the parameters."""
        for error in self.values():
            raise error


def format_value(value: Any) -> str:
    """Return text that `parse_text` converts back to `value`, without rounding."""
    if isinstance(value, tuple):
        return " ".join(map(format_value, value))
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)


def parse_text(field: param.Parameter, label: str, text: str) -> Any:
    """Return the value of `field` that `text` denotes, or the default for empty text. `label` names it in errors."""
    stripped = text.strip().replace("\N{MINUS SIGN}", "-")
    if not stripped:
        return field.default
    if isinstance(field, param.Range):
        # "8,5" is either the range from 5 to 8 or the number 8.5 with a decimal comma.
        limits = [] if DIGITS_AROUND_COMMA.fullmatch(stripped) else _parse_numbers(stripped, float)
        if len(limits) == 2:
            return tuple(sorted(limits))
        expected = "two numbers with a space between them and a point for decimals, such as 8.5 9.1"
    elif isinstance(field, param.Tuple):
        if len(integers := _parse_numbers(stripped, int)) == field.length:
            return tuple(integers)
        expected = f"{field.length} integers with spaces between them"
    elif isinstance(field, param.Integer):
        if INTEGER.fullmatch(stripped):
            return int(stripped)
        expected = "an integer without separators, such as 1000"
    elif isinstance(field, param.Number):
        if NUMBER.fullmatch(stripped) and math.isfinite(float(stripped)):
            return float(stripped)
        expected = "a number with a point for decimals and no unit or separators, such as 1.5 or 2e3"
    else:
        return text.strip()
    raise EorlabError(f"{label} is “{text}”. Give {expected}.")


def _parse_numbers(text: str, number_type: type[int] | type[float]) -> list[Any]:
    """Return an empty list if any token is not a valid `number_type`."""
    tokens, pattern = SEPARATOR.split(text.strip(" ()[]")), INTEGER if number_type is int else NUMBER
    return [number_type(token) for token in tokens] if all(map(pattern.fullmatch, tokens)) else []
