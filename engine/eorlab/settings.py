"""The base of every settings class. Command options and widgets are generated from these classes."""

import math
from functools import cache
from typing import Any, Self

import param

from eorlab.errors import EorlabError


class Settings(param.Parameterized):
    """Named parameters that are validated on assignment. An invalid value raises `EorlabError`."""

    def __init__(self, **values: Any) -> None:
        if unknown := [name for name in values if name not in self.get_fields()]:
            raise EorlabError(f"There is no setting {unknown[0]!r}. Choose from: {', '.join(self.get_fields())}.")
        super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name not in self.get_fields():
            super().__setattr__(name, value)
            return
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if isinstance(value, list) and isinstance(self.param[name], param.Tuple):
            value = tuple(value)
        try:
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError
            super().__setattr__(name, value)
        except ValueError, TypeError:
            if getattr(self, name) is value:
                raise  # The assignment succeeded, and a watcher raised the error.
            raise EorlabError(
                f"`{name}` must be {_describe_allowed_values(self.param[name])}, not {value!r}."
            ) from None

    @classmethod
    @cache
    def get_fields(cls) -> dict[str, param.Parameter]:
        """Return the `param.Parameter` of each setting, by name.

        Examples
        --------
        >>> eorlab.Wedge.get_fields()["angle_deg"].bounds
        (0, 90)
        """
        return {name: field for name, field in cls.param.objects(instance=False).items() if name != "name"}

    def as_dict(self) -> dict[str, Any]:
        """Return the value of each setting, by name.

        Examples
        --------
        >>> eorlab.Wedge().as_dict()
        {'angle_deg': 90.0, 'buffer_h_mpc': 0.1}
        """
        return {name: getattr(self, name) for name in self.get_fields()}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the settings in `changes` replaced.

        Parameters
        ----------
        **changes
            New values, by name.

        Examples
        --------
        >>> eorlab.Wedge().replace(angle_deg=30)
        Wedge(angle_deg=30, buffer_h_mpc=0.1)
        """
        return type(self)(**{**self.as_dict(), **changes})

    def as_arguments(self) -> str:
        """Format the settings as Python keyword arguments.

        Examples
        --------
        >>> eorlab.Wedge().as_arguments()
        'angle_deg=90.0, buffer_h_mpc=0.1'
        """
        return ", ".join(f"{name}={value!r}" for name, value in self.as_dict().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.as_arguments()})"

    def __str__(self) -> str:
        return repr(self)


def _describe_allowed_values(field: param.Parameter) -> str:
    if isinstance(field, param.Selector):
        return "one of " + ", ".join(map(str, field.objects))
    if isinstance(field, param.Number):
        low, high = field.bounds or (None, None)
        low_allowed, high_allowed = field.inclusive_bounds
        limits = [f"{'at least' if low_allowed else 'above'} {low:g}"] if low is not None else []
        limits += [f"{'at most' if high_allowed else 'below'} {high:g}"] if high is not None else []
        kind = "a whole number" if isinstance(field, param.Integer) else "a number"
        return f"{kind} {' and '.join(limits)}".strip()
    if isinstance(field, param.Range):
        return "two numbers, the lower first"
    if isinstance(field, param.Tuple):
        return f"{field.length} values"
    return "true or false" if isinstance(field, param.Boolean) else f"a {type(field).__name__.lower()}"
