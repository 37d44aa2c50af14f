"""The version and settings that every result records."""

import json
import os
from typing import Any

from eorlab.errors import EorlabError
from eorlab.version import __version__


def to_json(value: Any) -> str:
    """Serialise `value`, which may contain NumPy values, paths, ranges and `Settings`, to JSON."""
    return json.dumps(value, default=_to_serialisable)


def build_provenance(**settings: Any) -> dict[str, str]:
    """Return the attributes of a result: the eorlab version, and `settings` (including the seed) as JSON."""
    return {"eorlab_version": __version__, "settings": to_json(settings)}


def _to_serialisable(item: Any) -> Any:
    if isinstance(item, os.PathLike):
        return os.fspath(item)
    if isinstance(item, range):
        return list(item)
    if not (convert := getattr(item, "as_dict", None) or getattr(item, "tolist", None)):
        raise EorlabError(f"A {type(item).__name__} cannot be recorded as JSON. Use numbers, strings, lists and dicts.")
    return convert()
