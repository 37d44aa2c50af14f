"""Load the estimator of a configuration from the package data or the user's cache, or train and cache it."""

import os
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.inference.datasets.parts import Part, iter_parts
from eorlab.inference.neutral_fraction.mocks import MockConfig, concatenate_features, summarise_mocks
from eorlab.inference.neutral_fraction.sky_mocks import MOCKS_PER_SEED, MockGrid, simulate_sky_mocks
from eorlab.inference.neutral_fraction.source_prior import LOG_CMB_OVER_SPIN, REGIME_EDGES, get_parent_indices
from eorlab.inference.npe.estimator import PosteriorEstimator
from eorlab.inference.npe.estimator_fit import TRAINING_STEPS, fit_posterior_estimator, subtract_resolution_bias
from eorlab.inference.summaries.protocol import DEFAULT_STATISTIC, split_statistic
from eorlab.io.results import load_results, save_results
from eorlab.io.storage import StoredFormat
from eorlab.provenance import build_provenance
from eorlab.runtime.blas import map_in_threads
from eorlab.runtime.steps import Progress
from eorlab.simulation.model import estimate_simulation_bytes
from eorlab_assets import ASSETS

MOCKS, ESTIMATOR = StoredFormat("mock summaries", 1), StoredFormat("estimator", 1)
PRETRAINED_DIRECTORY = ASSETS / "histories"
SEEDS_PER_TASK = 6
# Below this many cells, simulating in-process is faster than starting workers.
MIN_PARALLEL_CELLS = 1e8
# The noise-free mocks of a grid are kept if they fit the first limit. The least recently used grids are deleted to keep
# the total within the second.
MAX_GRID_BYTES = 1.2e9
MAX_TOTAL_BYTES = 3e9
SKY_SUFFIX = ".skies"
PARTS_PER_REPORT = 4


def get_cache_directory() -> Path:
    return Path(os.environ.get("EORLAB_CACHE") or platformdirs.user_cache_path("eorlab")).expanduser() / "histories"


def format_file_name(config: MockConfig, statistic: str) -> str:
    return f"{config.key}-{statistic}.h5"


def load_cached_estimator(config: MockConfig, statistic: str) -> PosteriorEstimator | None:
    for directory in (PRETRAINED_DIRECTORY, get_cache_directory()):
        if (dataset := _read_cache_file(directory / format_file_name(config, statistic), ESTIMATOR)) is not None:
            return PosteriorEstimator(dataset)
    return None


def load_or_train_estimator(
    config: MockConfig, statistic: str, *, scheduler: str | None = None, workers: int | None = None
) -> Generator[Progress, None, PosteriorEstimator]:
    if estimator := load_cached_estimator(config, statistic):
        return estimator
    mocks = yield from load_or_simulate_mocks(config, split_statistic(statistic), scheduler=scheduler, workers=workers)
    features, targets, seeds = concatenate_features(mocks, statistic), mocks.targets.values, mocks.seed.values
    regimes = np.zeros(len(targets), int)
    if not config.grid.assume_heated:
        regimes = np.digitize(targets[:, config.targets.names.index(LOG_CMB_OVER_SPIN)], REGIME_EDGES)
    is_coarse, steps = seeds < config.grid.seeds, min(TRAINING_STEPS, 2 * len(features))
    estimator = yield from fit_posterior_estimator(
        features[is_coarse],
        targets[is_coarse],
        config.targets,
        len(config.prior.names),
        seeds[is_coarse],
        steps,
        components=regimes[is_coarse],
    )
    if not is_coarse.all():
        fine_mocks = features[~is_coarse], targets[~is_coarse], regimes[~is_coarse]
        estimator = subtract_resolution_bias(estimator, *fine_mocks, get_parent_indices(config.targets))
    _write_cache_file(get_cache_directory() / format_file_name(config, statistic), estimator.stored, ESTIMATOR, config)
    return estimator


def load_or_simulate_mocks(
    config: MockConfig, summaries: Sequence[str], *, scheduler: str | None = None, workers: int | None = None
) -> Generator[Progress, None, xr.Dataset]:
    """Return the result of `summarise_mocks` for all mocks of `config`, with those of `DEFAULT_STATISTIC` too."""
    path, grid = get_cache_directory() / format_file_name(config, "mocks"), config.grid
    cached = _read_cache_file(path, MOCKS) or xr.Dataset()
    if all(name in cached for name in summaries):
        return cached
    summaries = sorted({*summaries, *split_statistic(DEFAULT_STATISTIC)} - cached.keys())
    cluster: dict[str, Any] = {"scheduler": scheduler, "workers": workers}
    if grid.stored_bytes <= MAX_GRID_BYTES:
        directory = get_cache_directory() / f"{grid.key}{SKY_SUFFIX}"
        _evict_sky_mocks(directory, grid.stored_bytes)
        parts = yield from _iter_mock_parts(_simulate_part, grid, directory, grid, **cluster)
        datasets = yield from _iter_summaries([part["mocks"] for part in parts], config, summaries)
    else:
        directory = get_cache_directory() / f"{config.key}-{'+'.join(summaries)}.unfinished"
        parts = yield from _iter_mock_parts(_simulate_and_summarise_part, grid, directory, config, summaries, **cluster)
        datasets = [part["mocks"] for part in parts]
    mocks = cached.assign(xr.concat(datasets, "mock"))
    _write_cache_file(path, mocks, MOCKS, config)
    if directory.suffix != SKY_SUFFIX:
        shutil.rmtree(directory, ignore_errors=True)
    return mocks


def _iter_mock_parts(
    compute_part: Callable[..., Part],
    grid: MockGrid,
    directory: Path,
    *arguments: Any,
    scheduler: str | None,
    workers: int | None,
) -> Generator[Progress, None, list[Part]]:
    """Return `compute_part(seeds, *arguments)` for each range of the seeds of `grid`, resuming from `directory`."""
    seed_count = grid.seeds + grid.fine_seeds
    tasks = [range(first, min(first + SEEDS_PER_TASK, seed_count)) for first in range(0, seed_count, SEEDS_PER_TASK)]
    with _convert_write_errors():
        directory.mkdir(parents=True, exist_ok=True)
        directory.touch()
    return iter_parts(
        compute_part,
        tasks[::-1],  # the fine mocks are the slowest, so they start first
        *arguments,
        directory=directory,
        stored_as=MOCKS,
        costs=[MOCKS_PER_SEED * len(task) for task in tasks[::-1]],
        stage="Simulating mocks",
        bytes_per_task=1.5 * estimate_simulation_bytes(grid.fine_volume) + 4e8,
        scheduler=scheduler,
        workers=0 if workers is None and grid.cells < MIN_PARALLEL_CELLS else workers,
    )


def _simulate_part(seeds: range, grid: MockGrid) -> Part:
    return {"mocks": simulate_sky_mocks(seeds, grid)}


def _simulate_and_summarise_part(seeds: range, config: MockConfig, summaries: Sequence[str]) -> Part:
    return {"mocks": summarise_mocks(simulate_sky_mocks(seeds, config.grid), config, summaries)}


def _iter_summaries(
    sky_mocks: Sequence[xr.Dataset], config: MockConfig, summaries: Sequence[str]
) -> Generator[Progress, None, list[xr.Dataset]]:
    """Summarise each of `sky_mocks` on threads, which avoid copying them to worker processes."""
    datasets: list[xr.Dataset] = []
    for batch in batched(sky_mocks, PARTS_PER_REPORT, strict=False):
        datasets += map_in_threads(lambda mocks: summarise_mocks(mocks, config, summaries), batch)
        yield Progress(sum(dataset.sizes["mock"] for dataset in datasets), config.grid.mock_count, "Observing mocks")
    return datasets


def _evict_sky_mocks(kept_directory: Path, kept_bytes: float) -> None:
    """Delete the noise-free mocks of the least recently used grids, so that `kept_bytes` fit in `MAX_TOTAL_BYTES`."""
    others = set(kept_directory.parent.glob(f"*{SKY_SUFFIX}")) - {kept_directory}
    for directory in sorted(others, key=lambda directory: -directory.stat().st_mtime):
        kept_bytes += sum(path.stat().st_size for path in directory.glob("*.h5"))
        if kept_bytes > MAX_TOTAL_BYTES:
            shutil.rmtree(directory, ignore_errors=True)


def _read_cache_file(path: Path, file_format: StoredFormat) -> xr.Dataset | None:
    """Return the dataset at `path`, or None if the file is missing or corrupt, so that the caller recomputes it."""
    try:
        return load_results(path, file_format)["kept"].to_dataset() if path.exists() else None
    except EorlabError, KeyError:
        return None


def _write_cache_file(path: Path, result: xr.Dataset, file_format: StoredFormat, config: MockConfig) -> None:
    with _convert_write_errors():
        save_results(
            path, {"kept": result}, file_format, attributes=build_provenance(**config.identity), overwrite=True
        )


@contextmanager
def _convert_write_errors() -> Iterator[None]:
    try:
        yield
    except (EorlabError, OSError) as error:
        raise EorlabError(
            f"Cannot write to the cache directory {get_cache_directory()}. "
            "Free disk space, or set EORLAB_CACHE to another directory."
        ) from error
