"""Parallel synthesis of a directory of realisations from one shared fit. Existing files are skipped."""

import re
import shutil
import socket
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from eorlab.errors import EorlabError
from eorlab.io.load import load
from eorlab.io.native import save
from eorlab.io.safety.locking import lock_directory
from eorlab.io.storage import PathLike, expand_user, find_existing_ancestor
from eorlab.lightcone import Lightcone
from eorlab.runtime.cluster import connect_client, get_cpu_count, submit_tasks
from eorlab.runtime.devices import get_free_gpu_memory
from eorlab.runtime.steps import CompletedRun, Progress, Throttle
from eorlab.synthesis.api import Synthesis, check_inputs, check_resources
from eorlab.synthesis.checkpoint import read_record, read_state, write_checkpoint
from eorlab.synthesis.record import Record, build_record, check_same_run, get_realisation_record
from eorlab.synthesis.settings import SynthesisSettings
from eorlab.synthesis.state import SynthesisState

CHECKPOINT_INTERVAL_S = 20.0
MAX_REALISATIONS = 100_000
FIT_FILE = ".fit.checkpoint"
ENSEMBLE_FILE_PATTERN = re.compile(r"realisation-(\d+)\.h5|\.realisation-(\d+)\.checkpoint|\.fit\.checkpoint")


def synthesise_ensemble(
    cone: Lightcone,
    folder: PathLike,
    count: int = 1,
    settings: SynthesisSettings | None = None,
    scheduler: str | None = None,
) -> CompletedRun[Progress, None]:
    """Write `realisation-000.h5` and so on. Realisation i is `synthesise(cone, seed=settings.seed + i)`.

    Parameters
    ----------
    cone
        The target.
    folder
        The output directory, locked during the run. Existing files are reused if their target and settings match.
    count
        The total number of realisations, including existing ones.
    settings
        The settings of the first realisation.
    scheduler
        The address of a dask scheduler, whose workers then resolve ``settings.device``. By default, tasks run locally.

    Returns
    -------
    CompletedRun
        Its steps name each file that was ``written``.

    Examples
    --------
    >>> settings = eorlab.SynthesisSettings(preset="paper", iterations=5, threads=1)
    >>> steps = eorlab.synthesise_ensemble(eorlab.simulate(cells=16), "made", 1, settings)
    >>> [step.written.name for step in steps if step.written]
    ['realisation-000.h5']
    """
    return CompletedRun(iter_ensemble(cone, folder, count, settings, scheduler))


def iter_ensemble(
    cone: Lightcone,
    folder: PathLike,
    count: int = 1,
    settings: SynthesisSettings | None = None,
    scheduler: str | None = None,
) -> Generator[Progress]:
    """Run `synthesise_ensemble` one step at a time, for a live display or to stop early.

    Parameters
    ----------
    cone, folder, count, settings, scheduler
        As for `synthesise_ensemble`.

    Yields
    ------
    Progress
        Its ``written`` is the file that the step completed, or None.

    Examples
    --------
    >>> eorlab.finish(eorlab.iter_ensemble(eorlab.demo(), "made", 30), tqdm)  # doctest: +SKIP
    """
    folder = expand_user(folder)
    _check_disk_space(cone, folder, count)
    settings = (settings or SynthesisSettings()).replace()
    if scheduler is None:
        synthesise_missing = partial(_synthesise_locally, fitted_run=Synthesis(cone, settings))
    else:
        check_inputs(cone, settings)
        synthesise_missing = partial(_synthesise_on_cluster, lightcone=cone, settings=settings, scheduler=scheduler)
    with lock_directory(folder):
        _check_existing_files(folder, build_record(cone, settings))
        if missing_indices := [index for index in range(count) if not _get_realisation_path(folder, index).exists()]:
            yield from synthesise_missing(missing_indices, directory=folder)


def _check_disk_space(lightcone: Lightcone, directory: Path, count: int) -> None:
    if count < 1:
        raise EorlabError(f"The realisation count must be at least 1; got {count}.")
    realisation_bytes = lightcone.brightness_temp.nbytes
    size_text = f"{count:,} realisations would take {Decimal(count * realisation_bytes) / 10**9:.3g} GB"
    if count > MAX_REALISATIONS:
        raise EorlabError(f"{size_text}, and the maximum count is {MAX_REALISATIONS:,}. Ask for fewer (`count`).")
    free_bytes = shutil.disk_usage(find_existing_ancestor(directory)).free
    if (count - len(list(directory.glob("realisation-*.h5")))) * realisation_bytes > free_bytes:
        raise EorlabError(
            f"{size_text}, and {free_bytes / 1e9:.3g} GB is free in {directory}. Ask for fewer (`count`)."
        )


def _synthesise_locally(missing_indices: list[int], fitted_run: Synthesis, directory: Path) -> Iterator[Progress]:
    total = _count_steps(fitted_run, len(missing_indices))
    _restore_matching_checkpoint(fitted_run, directory / FIT_FILE)
    for step in _iter_with_checkpoints(fitted_run.fit(), fitted_run, directory / FIT_FILE):
        yield _report_progress(step.done, total)
    if fitted_run.fit_steps:
        fitted_run.save_checkpoint(directory / FIT_FILE, overwrite=True)

    if len(missing_indices) == 1:
        run, steps = _start_realisation(missing_indices[0], fitted_run, directory)
        for step in steps:
            yield _report_progress(step.done, total)
        yield _report_progress(total, total, _save_realisation(run.result(), directory, missing_indices[0]))
        return
    with connect_client(
        None, len(missing_indices), fitted_run.host_bytes_needed, _count_local_workers(fitted_run)
    ) as client:
        yield from _save_results(
            submit_tasks(client, _synthesise_realisation, missing_indices, fitted_run, directory.resolve()),
            fitted_run,
            directory,
            total,
        )


def _synthesise_on_cluster(
    missing_indices: list[int], lightcone: Lightcone, settings: SynthesisSettings, directory: Path, scheduler: str
) -> Iterator[Progress]:
    """Run the fit and the realisations on workers, so that the client needs neither their device nor their memory."""
    fit_path, worker_directory = directory / FIT_FILE, directory.resolve()
    state = read_state(fit_path) if fit_path.exists() else SynthesisState()
    with connect_client(scheduler, len(missing_indices)) as client:
        [(_, (fitted_run, record))] = submit_tasks(
            client, _fit_on_worker, [settings], lightcone, state, worker_directory
        )
        if fitted_run.fit_steps:
            write_checkpoint(fit_path, record, fitted_run.state, overwrite=True)
        total = _count_steps(fitted_run, len(missing_indices))
        yield _report_progress(fitted_run.fit_steps, total)
        results = submit_tasks(client, _synthesise_on_worker, missing_indices, fitted_run, worker_directory)
        yield from _save_results(results, fitted_run, directory, total)
        client.run(_delete_checkpoints, worker_directory, missing_indices, on_error="ignore")


def _report_progress(completed: float, total: float, written: Path | None = None) -> Progress:
    return Progress(completed, total, "Synthesising", {"written": written})


def _count_steps(fitted_run: Synthesis, realisation_count: int) -> int:
    return fitted_run.fit_steps + (fitted_run.total - fitted_run.fit_steps) * realisation_count


def _save_results(
    results: Iterator[tuple[int, Lightcone]], fitted_run: Synthesis, directory: Path, total: int
) -> Iterator[Progress]:
    for completed, (index, realisation) in enumerate(results, 1):
        yield _report_progress(
            _count_steps(fitted_run, completed), total, _save_realisation(realisation, directory, index)
        )


def _fit_on_worker(
    settings: SynthesisSettings, lightcone: Lightcone, state: SynthesisState, directory: Path
) -> tuple[Synthesis, Record]:
    """Complete the fit from `state`. The record is returned too, because it names this worker's device."""
    with _add_worker_name():
        run = Synthesis(lightcone, settings)
        _restore_matching_checkpoint(run, directory / FIT_FILE)
        if sum(state.taken.values()) > run.done:
            run.state = state
        for _ in _iter_with_checkpoints(run.fit(), run, directory / FIT_FILE) if directory.is_dir() else run.fit():
            pass
        return run, run.record


def _synthesise_on_worker(index: int, fitted_run: Synthesis, directory: Path) -> Lightcone:
    with _add_worker_name():
        check_resources(fitted_run)
        return _synthesise_realisation(index, fitted_run, directory)


@contextmanager
def _add_worker_name() -> Iterator[None]:
    """Prefix each `EorlabError` with the worker's host name, because the message is displayed on the client."""
    try:
        yield
    except EorlabError as error:
        raise EorlabError(f"On the dask worker at {socket.gethostname()}: {error}") from error


def _delete_checkpoints(directory: Path, indices: list[int]) -> None:
    """Delete the checkpoints of `indices`. Runs on each worker, whose local disk the client cannot access."""
    for index in indices:
        _get_checkpoint_path(directory, index).unlink(missing_ok=True)


def _synthesise_realisation(index: int, fitted_run: Synthesis, directory: Path) -> Lightcone:
    """Synthesise realisation `index` on a worker and return it, so that no shared filesystem is needed."""
    run, steps = _start_realisation(index, fitted_run, directory)
    for _ in steps:
        pass
    return run.result()


def _start_realisation(index: int, fitted_run: Synthesis, directory: Path) -> tuple[Synthesis, Iterator[Progress]]:
    run, checkpoint = fitted_run.with_seed(fitted_run.settings.seed + index), _get_checkpoint_path(directory, index)
    _restore_matching_checkpoint(run, checkpoint)
    return run, _iter_with_checkpoints(run.steps(), run, checkpoint) if directory.is_dir() else run.steps()


def _restore_matching_checkpoint(run: Synthesis, path: Path) -> None:
    """Restore `run` from `path` only if that is an intact checkpoint with the same target, seed and settings.

    The client checks only its own disk. A worker's disk can hold another run's checkpoint at the same path.
    """
    with suppress(EorlabError):
        check_same_run(path, read_record(path), run.record, "delete it")
        run.restore(path)


def _iter_with_checkpoints(steps: Iterator[Progress], run: Synthesis, path: Path) -> Iterator[Progress]:
    """Yield `steps`, saving `run` to `path` periodically and on KeyboardInterrupt."""
    throttle, save = Throttle(CHECKPOINT_INTERVAL_S), partial(run.save_checkpoint, path, overwrite=True)
    try:
        for step in steps:
            if throttle.is_due:
                throttle.run_action(save)
            yield step
    except KeyboardInterrupt:
        save()
        raise


def _save_realisation(realisation: Lightcone, directory: Path, index: int) -> Path:
    path = _get_realisation_path(directory, index)
    save(realisation, path)
    _get_checkpoint_path(directory, index).unlink(missing_ok=True)
    return path


def _count_local_workers(run: Synthesis) -> int:
    """Return how many copies of `run` the CPU cores, and on a GPU its free memory, can support."""
    if run.device.type == "cuda":
        return max(1, min(get_cpu_count(), get_free_gpu_memory(run.device) // (run.bytes_needed + 2**30)))
    return max(1, get_cpu_count() // run.settings.threads)


def _check_existing_files(directory: Path, record: dict[str, Any]) -> None:
    for path in sorted(directory.glob("*")):
        if not (match := ENSEMBLE_FILE_PATTERN.fullmatch(path.name)):
            continue
        stored = get_realisation_record(load(path)) if match[1] else read_record(path)
        settings = record["settings"] | {"seed": record["settings"]["seed"] + int(match[1] or match[2] or 0)}
        check_same_run(path, stored, record | {"settings": settings}, "choose another directory")


def _get_realisation_path(directory: Path, index: int) -> Path:
    return directory / f"realisation-{index:03d}.h5"


def _get_checkpoint_path(directory: Path, index: int) -> Path:
    return directory / f".realisation-{index:03d}.checkpoint"
