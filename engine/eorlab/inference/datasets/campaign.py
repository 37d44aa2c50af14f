"""Run a campaign into a directory, one part file per task, so that a rerun computes only the missing parts."""

import hashlib
import json
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xarray as xr

from eorlab.errors import EorlabError
from eorlab.inference.datasets.campaign_config import CampaignConfig
from eorlab.inference.datasets.parts import Part, iter_parts, remove_parts
from eorlab.inference.datasets.simulations import Batch, SimulationSource, measure_batches
from eorlab.inference.settings import SummarySettings
from eorlab.io.checkpoint import check_same_settings
from eorlab.io.results import load_results, save_results
from eorlab.io.safety.locking import lock_directory
from eorlab.io.storage import PathLike, StoredFormat, expand_user
from eorlab.provenance import build_provenance
from eorlab.runtime.memory import require_memory
from eorlab.runtime.steps import CompletedRun, Progress
from eorlab.telescope.elevation import compute_track_efficiency

CAMPAIGN, CAMPAIGN_PART = StoredFormat("campaign", 1), StoredFormat("campaign part", 1)
PLAN_FILE, CAMPAIGN_FILE = "plan.h5", "campaign.h5"
# Cost of a new seed and its noise, in lightcones. It weights the progress count for the remaining-time estimate.
BATCH_COST = 9


@dataclass(frozen=True, eq=False)
class Campaign:
    """Statistics of many lightcones with known parameters: the result of `run_campaign` and the input of `train`.

    Attributes
    ----------
    setup
        The grid, the bins, the arrays and the prior.
    runs
        For each lightcone: its `point`, its `seed`, whether it is a `mock`, its spectra's three terms in mK² Mpc³,
        and any summaries.
    settings
        The settings that produced the campaign.

    Examples
    --------
    >>> eorlab.Campaign.load("campaign").runs.point  # doctest: +SKIP
    """

    setup: CampaignConfig
    runs: xr.Dataset
    settings: dict[str, Any]

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Load a campaign from `path`, its directory or the campaign file in it."""
        path = expand_user(path)
        if (path / PLAN_FILE).exists() and not (path / CAMPAIGN_FILE).exists():
            raise EorlabError(f"The campaign in {path} is not finished. Run the same `eorlab campaign` again.")
        tree = load_results(path / CAMPAIGN_FILE if path.is_dir() else path, CAMPAIGN)
        config = CampaignConfig.from_dataset(tree["setup"].to_dataset())
        return cls(config, tree["runs"].to_dataset(), json.loads(tree.attrs["settings"]))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.runs.signal.values.tobytes() + self.runs.point.values.tobytes()).hexdigest()[:16]


def run_campaign(
    folder: PathLike,
    source: SimulationSource,
    settings: SummarySettings | None = None,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
) -> CompletedRun[Progress, Campaign]:
    """Measure every lightcone of a source, as training data for an emulator.

    Parameters
    ----------
    folder
        The output directory: new, empty, or that of the same campaign, which is resumed. It is locked during the run.
    source
        `Simulations`, `OwnLightcones` or `OwnSimulator`. It is rejected if its results exceed the available memory.
    settings
        The bins, the summaries and the telescopes.
    scheduler
        The address of a dask scheduler. By default, the work is done on this machine.
    workers
        The maximum number of local processes. With 0, the work runs in the calling process.

    Returns
    -------
    CompletedRun
        Its ``result`` is the `Campaign`.

    Examples
    --------
    >>> source = eorlab.Simulations(eorlab.DesignSettings(cells=32))
    >>> campaign = eorlab.run_campaign("small", source).result  # doctest: +SKIP
    """
    return CompletedRun(iter_campaign(folder, source, settings, scheduler=scheduler, workers=workers))


def iter_campaign(
    folder: PathLike,
    source: SimulationSource,
    settings: SummarySettings | None = None,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
) -> Generator[Progress, None, Campaign]:
    """Run `run_campaign` one step at a time, for a live display or to stop early.

    Parameters
    ----------
    folder, source, settings, scheduler, workers
        As for `run_campaign`.

    Yields
    ------
    Progress
        After each part. The generator returns the `Campaign`.

    Examples
    --------
    >>> source = eorlab.Simulations(eorlab.DesignSettings(cells=32))
    >>> campaign = eorlab.finish(eorlab.iter_campaign("small", source), tqdm)  # doctest: +SKIP
    """
    folder, settings = expand_user(folder), settings or SummarySettings()
    require_memory(
        source.runs * _estimate_bytes_per_run(settings),
        f"A campaign of {source.runs:,} lightcones",
        "Reduce the count (`points`, `repeats`, `mock_seeds`).",
    )
    tasks = source.build_tasks(settings.seed)
    config = CampaignConfig.from_lightcone(
        next(source.iter_lightcones(tasks[0][0])), source.prior, settings, source.derived
    )
    efficiencies = [round(compute_track_efficiency(array), 4) for array in config.arrays.values()]
    record = build_provenance(
        **source.identity,
        bins=settings.bins,
        redshift_bins=settings.redshift_bins,
        arrays=config.arrays,
        seed=settings.seed,
        **({"track_efficiencies": efficiencies} if min(efficiencies, default=1) < 1 else {}),
        **({"summaries": config.summaries, "summary_hours": config.summary_hours} if config.summaries else {}),
    )
    _initialise_directory(folder, record)
    with lock_directory(folder):
        if not (folder / CAMPAIGN_FILE).exists():
            parts = yield from iter_parts(
                _measure_part,
                tasks,
                source,
                config,
                directory=folder,
                stored_as=CAMPAIGN_PART,
                costs=[sum(len(batch.values) + batch.mock * BATCH_COST for batch in task) for task in tasks],
                bytes_per_task=source.bytes_per_task,
                scheduler=scheduler,
                workers=workers,
            )
            results = {"setup": config.to_dataset(), "runs": xr.concat([part["runs"] for part in parts], "run")}
            save_results(folder / CAMPAIGN_FILE, results, CAMPAIGN, attributes=record)
        remove_parts(folder)
    return Campaign.load(folder)


def _estimate_bytes_per_run(settings: SummarySettings) -> int:
    """Return the peak bytes per lightcone: three float32 copies (parts, concatenation, file) of all bins and terms."""
    bins = settings.bins**2 + 5 * settings.redshift_bins * (settings.bins - 2)
    return 3 * 4 * bins * (1 + 2 * len(settings.layouts.split(",")))


def _measure_part(batches: list[Batch], source: SimulationSource, config: CampaignConfig) -> Part:
    return {"runs": measure_batches(batches, source, config)}


def _initialise_directory(directory: Path, record: dict[str, str]) -> None:
    """Write `record` to the plan file of an empty `directory`, or check it against the existing plan file."""
    if (directory / PLAN_FILE).exists():
        check_same_settings(
            directory, load_results(directory / PLAN_FILE, CAMPAIGN_PART).attrs, record, "choose another directory"
        )
    elif directory.is_file() or any(directory.glob("[!.]*")):
        raise EorlabError(f"{directory} is not empty and is not a campaign. Choose a new or empty directory.")
    else:
        save_results(directory / PLAN_FILE, {}, CAMPAIGN_PART, attributes=record)
