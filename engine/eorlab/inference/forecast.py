"""Compare statistics by the width and the coverage of their credible intervals."""

from collections.abc import Callable, Generator, Mapping
from itertools import product

import numpy as np
import xarray as xr

from eorlab.inference.datasets.simulations import FORECAST_SEED_OFFSET, SEEDS_PER_RUN, Batch, Simulations, group_batches
from eorlab.inference.emulator.calibration import is_covered
from eorlab.inference.emulator.emulator import Emulator, shipped_emulator
from eorlab.inference.emulator.measured_vector import (
    CASES,
    create_observation_settings,
    get_noise_level,
    get_observation_cases,
    measure_signal,
)
from eorlab.inference.neutral_fraction.pretrained import load_pretrained_estimators
from eorlab.inference.npe.estimator import PosteriorEstimator
from eorlab.inference.posterior.importance import compute_weighted_quantiles, draw_importance_samples
from eorlab.inference.settings import DesignSettings, ForecastSettings
from eorlab.io.results import load_results
from eorlab.io.storage import StoredFormat
from eorlab.provenance import build_provenance
from eorlab.runtime.cluster import map_tasks
from eorlab.runtime.steps import CompletedRun, Progress
from eorlab.simulation.settings import PARAMETERS, SimulationSettings
from eorlab.telescope.observation import observe
from eorlab_assets import ASSETS

FORECAST = StoredFormat("forecast", 1)
PRECOMPUTED_FORECAST_PATH = ASSETS / "forecast.h5"
LIKELIHOODS = ("calibrated", "diagonal")
MOCKS_PER_TASK = 5
AXES = ("likelihood", "statistic", "case", "parameter")


def forecast(
    emulator: Emulator | None = None,
    settings: ForecastSettings | None = None,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
) -> CompletedRun[Progress, xr.Dataset]:
    """Forecast the width of each statistic's credible intervals, and measure their coverage.

    Each mock is sampled from the prior, simulated with an independent seed, observed and fitted like user data.
    `rank` is the posterior mass below the true value. For an emulator of another simulator, only widths are computed.

    Parameters
    ----------
    emulator
        By default, the pretrained emulator.
    settings
        The survey's area and array, and the number of mocks.
    scheduler, workers
        As for `run_campaign`.

    Returns
    -------
    CompletedRun
        Its ``result`` is a Dataset. For the spectra, it has the ``width`` of the 68% interval at the fiducial model,
        its ``ratio`` to the ePS's, ``coverage_68`` and ``coverage_95``. For any summaries, ``summary_width``,
        ``summary_error`` and their coverage are computed on held-out mocks.

    Examples
    --------
    >>> eorlab.forecast(settings=eorlab.ForecastSettings(mocks=50)).ratio  # doctest: +SKIP
    """
    return CompletedRun(iter_forecast(emulator, settings, scheduler=scheduler, workers=workers))


def iter_forecast(
    emulator: Emulator | None = None,
    settings: ForecastSettings | None = None,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
) -> Generator[Progress, None, xr.Dataset]:
    """Run `forecast` one step at a time, for a live display or to stop early.

    Parameters
    ----------
    emulator, settings, scheduler, workers
        As for `forecast`.

    Yields
    ------
    Progress
        After each batch of mocks. The generator returns the Dataset.

    Examples
    --------
    >>> eorlab.finish(eorlab.iter_forecast(), tqdm).ratio  # doctest: +SKIP
    """
    summaries = compare_summaries(
        emulator.estimators if emulator else load_pretrained_estimators(), derived=emulator is not None
    )
    emulator, settings = emulator or shipped_emulator(), settings or ForecastSettings()
    prior = emulator.setup.prior
    if not emulator.statistics:
        return summaries.assign_attrs(build_provenance(**settings.as_dict(), emulator=emulator.fingerprint))
    result = (
        xr.Dataset(
            {
                "width": (AXES, _compute_interval_widths(emulator, settings)),
                "fiducial": ("parameter", _get_fiducial_parameters(emulator)),
            },
            {
                "likelihood": list(LIKELIHOODS),
                "statistic": list(emulator.statistics),
                "case": list(get_observation_cases(emulator.setup)),
            },
            build_provenance(**settings.as_dict(), emulator=emulator.fingerprint),
        )
        .merge(prior.to_dataset())
        .assign(summaries)
    )
    reference = "eps" if "eps" in emulator.statistics else next(iter(emulator.statistics))
    result["ratio"] = (result.width / result.width.sel(statistic=reference)).assign_attrs(units="1", over=reference)
    if emulator.setup.sensitivity:
        result.attrs["sensitivity"] = emulator.setup.sensitivity
    if emulator.grid is None:
        return result

    source = Simulations(DesignSettings(**emulator.grid.as_dict()))
    truths = prior.from_unit_cube(np.random.default_rng([settings.seed, 1]).random((settings.mocks, len(prior.names))))
    first_seed = FORECAST_SEED_OFFSET + settings.seed * SEEDS_PER_RUN
    tasks = group_batches(
        [Batch(first_seed + index, truth[None], True) for index, truth in enumerate(truths)], MOCKS_PER_TASK
    )
    fits: dict[int, np.ndarray] = {}
    yield Progress(0, settings.mocks)
    for task, task_results in map_tasks(
        _fit_mocks,
        tasks,
        source,
        emulator,
        settings,
        bytes_per_task=source.bytes_per_task,
        scheduler=scheduler,
        workers=workers,
    ):
        fits |= {batch.seed: rows for batch, rows in zip(task, task_results, strict=True)}
        yield Progress(len(fits), settings.mocks)
    ordered = np.array([fits[seed] for seed in sorted(fits)], np.float32)
    result["rank"] = ("mock", *AXES), ordered[..., :-1], {"units": "1"}
    result["p_value"] = ("mock", *AXES[:-1]), ordered[..., -1], {"units": "1"}
    for level in (68, 95):
        covered = is_covered(result["rank"], level)
        result[f"coverage_{level}"] = (100 * covered.mean("mock")).assign_attrs(units="%")
    return result


def compare_summaries(
    estimators: Mapping[str, Mapping[str, PosteriorEstimator]], *, derived: bool = True
) -> xr.Dataset:
    """Return the median 68% width, RMS error and coverage of `estimators`, over (summary, observation, quantity)."""
    if not estimators:
        return xr.Dataset()
    cases = next(iter(estimators.values()))
    datasets = [
        [item.stored.isel(parameter=slice(None if derived else item.parameter_count)) for item in row.values()]
        for row in estimators.values()
    ]
    metrics: dict[str, Callable[[xr.Dataset], xr.DataArray]] = {
        "width": lambda item: item.width.median("held_out"),
        "error": lambda item: (item.miss**2).mean("held_out") ** 0.5,
        "coverage_68": lambda item: 100 * is_covered(item["rank"], 68).mean("held_out"),
        "coverage_95": lambda item: 100 * is_covered(item["rank"], 95).mean("held_out"),
    }
    axes = {"summary": list(estimators), "observation": list(cases), "quantity": datasets[0][0].label.values}
    return xr.Dataset(
        {
            f"summary_{name}": (tuple(axes), [[compute_metric(item).values for item in row] for row in datasets])
            for name, compute_metric in metrics.items()
        },
        axes,
    )


def find_nearest_case(hours: float | None) -> str:
    """Return the key of `CASES` closest to `hours` in logarithm, or the noise-free case if `hours` is None."""
    distances = {name: abs(np.log(length / hours)) for name, length in CASES.items() if length and hours}
    return min(distances, key=distances.__getitem__) if hours else next(iter(CASES))


def load_precomputed_forecast() -> xr.Dataset:
    """Load the stored result of `eorlab forecast` for the pretrained emulator."""
    return load_results(PRECOMPUTED_FORECAST_PATH, FORECAST)["forecast"].to_dataset()


def _get_fiducial_parameters(emulator: Emulator) -> np.ndarray:
    """Return the default parameters if the prior of `emulator` contains them, or else the centre of the prior."""
    prior, default = emulator.setup.prior, np.array([SimulationSettings.param[name].default for name in PARAMETERS])
    is_inside = prior.names == PARAMETERS and ((prior.low <= default) & (default <= prior.high)).all()
    return default if is_inside else (prior.low + prior.high) / 2


def _compute_interval_widths(emulator: Emulator, settings: ForecastSettings) -> np.ndarray:
    """Return the 68% widths over `AXES`, for data equal to the mean spectrum at the fiducial parameters."""
    prior, cases, widths = emulator.setup.prior, get_observation_cases(emulator.setup), []
    for likelihood_name, model, hours in product(LIKELIHOODS, emulator.statistics.values(), cases.values()):
        data, noise = (
            model(_get_fiducial_parameters(emulator)[None])[0],
            get_noise_level(emulator.setup, settings.layout, hours),
        )
        likelihood = model.build_likelihood(data, noise, field=settings.field, diagonal=likelihood_name == "diagonal")
        samples = draw_importance_samples(likelihood, np.random.default_rng(settings.seed), effective_size=5000)
        low, high = prior.from_unit_cube(compute_weighted_quantiles(*samples, [0.16, 0.84]))
        widths.append(high - low)
    return np.reshape(widths, (len(LIKELIHOODS), len(emulator.statistics), len(cases), -1))


def _fit_mocks(batches: list[Batch], source: Simulations, emulator: Emulator, settings: ForecastSettings) -> np.ndarray:
    """Fit `batches`. Return each parameter's rank and then the p-value, over (mock, likelihood, statistic, case)."""
    config, cases, rows = emulator.setup, get_observation_cases(emulator.setup), []
    for batch in batches:
        lightcone, truth = next(source.iter_lightcones(batch)), config.prior.to_unit_cube(batch.values[0])
        noises = [get_noise_level(config, settings.layout, hours) for hours in cases.values()]
        measurements = [
            measure_signal(
                observe(lightcone, create_observation_settings(config, noise), batch.seed) if noise else lightcone,
                config,
            )
            for noise in noises
        ]
        for likelihood_name, model, measured in product(LIKELIHOODS, emulator.statistics.values(), measurements):
            likelihood = model.build_likelihood(
                measured.vector[model.positions], measured.noise, diagonal=likelihood_name == "diagonal"
            )
            unit_coordinates, weights = draw_importance_samples(likelihood, np.random.default_rng(batch.seed))
            rows.append(
                [*(weights @ (unit_coordinates < truth)), likelihood.compute_p_value(model.minimise_chi2(likelihood))]
            )
    return np.reshape(rows, (len(batches), len(LIKELIHOODS), len(emulator.statistics), len(cases), -1))
