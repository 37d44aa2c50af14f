"""Store the state of a long run next to its output, so that only a run with the same settings resumes it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import xarray as xr

from eorlab.errors import EorlabError
from eorlab.io.results import load_results, save_results
from eorlab.io.storage import PathLike, StoredFormat, expand_user
from eorlab.provenance import build_provenance
from eorlab.runtime.steps import Throttle

SAVE_INTERVAL_S = 2.0
# The number of changed settings that a message lists.
MAX_REPORTED_SETTINGS = 4
# The longest value, in characters, that a message quotes.
MAX_QUOTED_LENGTH = 60


def list_changed_settings(stored: Mapping[Any, Any], record: Mapping[str, str]) -> str:
    """Return the comma-separated settings that differ between two provenance records, ignoring the eorlab version."""
    return ", ".join(_find_changes(stored, record))


def check_same_settings(path: PathLike, stored: Mapping[Any, Any], record: Mapping[str, str], hint: str) -> None:
    """Raise `EorlabError` if the `stored` provenance of `path` differs from `record`. `hint` is the alternative."""
    if changes := _find_changes(stored, record):
        description = ", ".join(
            name if any(map(_is_unquotable, values)) else "{} (then {}, now {})".format(name, *values)
            for name, values in changes.items()
        )
        raise EorlabError(
            f"{path} is from a run that differs in {description}. Use the same settings to resume, or {hint}."
        )


class Checkpoint:
    """The file `{output_path}.checkpoint`, tagged with the settings in `identity`. Disabled if the path is None."""

    def __init__(self, output_path: PathLike | None, stored_as: StoredFormat, **identity: Any) -> None:
        self._path = None if output_path is None else expand_user(f"{output_path}.checkpoint")
        self._stored_as, self._record = stored_as, build_provenance(**identity)
        self._throttle = Throttle(SAVE_INTERVAL_S, due_immediately=True)

    def read(self, *, restart: bool = False) -> dict[str, xr.Dataset]:
        """Return the saved datasets, if any. With `restart`, ignore a corrupt checkpoint or that of another run."""
        if self._path is None or not self._path.exists():
            return {}
        try:
            tree = load_results(self._path, self._stored_as)
        except EorlabError:
            if restart:
                return {}
            raise
        if restart and list_changed_settings(tree.attrs, self._record):
            return {}
        check_same_settings(self._path, tree.attrs, self._record, "choose another name or restart (`overwrite`)")
        return {str(name): group.to_dataset() for name, group in tree.children.items()}

    def save_if_due(self, get_state: Callable[[], Mapping[str, xr.Dataset]]) -> None:
        """Save the result of `get_state`, at most once per `SAVE_INTERVAL_S`. Call this at every step."""
        if (path := self._path) and self._throttle.is_due:
            self._throttle.run_action(
                lambda: save_results(path, get_state(), self._stored_as, attributes=self._record, overwrite=True)
            )

    def remove(self) -> None:
        """Delete the checkpoint. Call this after the output is written."""
        if self._path is not None:
            self._path.unlink(missing_ok=True)


def _find_changes(stored: Mapping[Any, Any], record: Mapping[str, str]) -> dict[str, tuple[Any, Any]]:
    previous, current = (json.loads(item["settings"], object_hook=_drop_unset_values) for item in (stored, record))
    names = [name for name in current | previous if previous.get(name) != current.get(name)]
    return {name: (previous.get(name), current.get(name)) for name in names[:MAX_REPORTED_SETTINGS]}


def _drop_unset_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop None values, so that an unset setting equals one that the stored version did not have."""
    return {name: value for name, value in settings.items() if value is not None}


def _is_unquotable(value: Any) -> bool:
    return value is None or len(str(value)) > MAX_QUOTED_LENGTH
