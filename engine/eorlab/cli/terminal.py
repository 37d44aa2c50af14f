"""Progress bars and messages. They go to stderr, so that stdout contains only results."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from eorlab.errors import SettingReference, format_setting_references
from eorlab.io.settings import LoadSettings
from eorlab.runtime.steps import Progress

if TYPE_CHECKING:
    from eorlab.lightcone import Lightcone

# The options that are not named as their Python keyword.
OPTION_NAMES = {"ranges": "range"}


class Step(Protocol):
    """The progress report that every step generator yields."""

    @property
    def done(self) -> float: ...

    @property
    def total(self) -> float: ...


def log_message(message: str) -> None:
    print(format_option_names(message), file=sys.stderr)


def format_option_names(message: str) -> str:
    """Return `message` with each setting that it names written as a command-line option."""
    return format_setting_references(message, _format_option)


@contextmanager
def report_interruption(saved_work: str) -> Iterator[None]:
    """Log warnings as plain messages. After Ctrl-C, log the sentence `saved_work` and that a rerun resumes."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: log_message(str(message))
            yield
    except KeyboardInterrupt:
        log_message(f"Stopped. {saved_work}, and the same command resumes.")
        raise


def iter_with_stage_progress(steps: Iterable[Progress]) -> Iterator[Progress]:
    """Yield `steps` unchanged, with one progress bar for each stage."""
    for stage, stage_steps in groupby(steps, attrgetter("stage")):
        yield from iter_with_progress(stage_steps, stage)


def iter_with_progress[AnyStep: Step](steps: Iterable[AnyStep], description: str) -> Iterator[AnyStep]:
    """Yield `steps` unchanged, updating a progress bar that is labelled `description`."""
    from rich.console import Console
    from rich.progress import Progress as ProgressBar
    from rich.progress import TimeElapsedColumn

    columns = *ProgressBar.get_default_columns(), TimeElapsedColumn()
    # Workers report once per task, which can take minutes, and the time estimate needs two reports per period.
    with ProgressBar(*columns, console=Console(stderr=True), speed_estimate_period=3600) as progress:
        task_id = progress.add_task(description, total=None)
        for step in steps:
            progress.update(task_id, completed=step.done, total=step.total)
            yield step


def open_lightcone(file: Path, load_settings: LoadSettings) -> Lightcone:
    """Load `file` with `load_settings`, and log what the loader assumed or omitted."""
    from eorlab.io.load import load

    lightcone = load(file, **load_settings.as_dict())
    log_notes(lightcone)
    return lightcone


def log_notes(lightcone: Lightcone) -> None:
    for note in filter(None, (*lightcone.notes, lightcone.flag_summary)):
        log_message(note)
    if lightcone.cosmology.assumed:
        log_message(f"{lightcone.name} gives no cosmology, so Planck 2018 is assumed ({lightcone.cosmology}).")


def _format_option(setting: SettingReference) -> str:
    name = OPTION_NAMES.get(setting.name, setting.name).replace("_", "-")
    match setting.value:
        case None | True:
            return f"--{name}"
        case False:
            return f"--no-{name}"
        case (low, high):
            return f"--{name} {low} {high}"
        case value:
            return f"--{name} {value}"
