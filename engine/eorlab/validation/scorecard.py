"""One score per statistic: the error of the ensemble mean relative to the target, in per cent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from eorlab.lightcone import Lightcone

POWER_RANGE_H_MPC = (0.1, 1.0)
# Cylindrical bins with fewer modes are dominated by sample variance.
MIN_MODES = 200
REDSHIFT_BIN_COUNT = 6
EVALUATED_VERDICTS = ("met", "over", "under")
# Accepted ratios of ensemble scatter to the octants' rough estimate of cosmic variance. Independent seeds of a
# simulation span this range.
SCATTER_RATIO_RANGE = (0.5, 3)
MAX_DISTANCE = 1.5  # between the ensemble mean and the target, in standard deviations
MIN_SCATTER_REALISATIONS = 8
# One-point statistics depend on the mean density, which differs between octants but not between periodic boxes.
ONE_POINT_RATIO_RANGE = (0.15, 3)

ErrorMetric = Callable[[xr.DataArray, xr.DataArray, Lightcone], float]


def _compute_max_abs(values: xr.DataArray | np.ndarray) -> float:
    """Return the maximum magnitude of the finite `values`, or NaN if there are none."""
    finite = np.asarray(values)[np.isfinite(np.asarray(values))]
    return float(abs(finite).max()) if finite.size else np.nan


def _compute_finite_median(values: xr.DataArray) -> float:
    finite = values.values[np.isfinite(values.values)]
    return float(np.median(finite)) if finite.size else np.nan


def _compute_max_power_error(values: xr.DataArray, expected: xr.DataArray, target: Lightcone) -> float:
    k = expected.k / target.cosmology.h
    in_range = (k >= POWER_RANGE_H_MPC[0]) & (k <= POWER_RANGE_H_MPC[1]) & (expected > 0)
    return _compute_max_abs(values / expected.where(in_range if in_range.any() else expected > 0) - 1)


def _compute_max_cylindrical_error(values: xr.DataArray, expected: xr.DataArray, target: Lightcone) -> float:
    def sum_blocks(cells: xr.DataArray) -> np.ndarray:
        summed = np.nan_to_num(cells.values)
        for axis in (0, 1):
            summed = np.add.reduceat(summed, np.arange(0, summed.shape[axis], 2), axis)
        return summed

    total, expected_total = sum_blocks(values * expected.modes), sum_blocks(expected * expected.modes)
    mask = (sum_blocks(expected.modes) >= MIN_MODES) & (expected_total > 0)
    return _compute_max_abs(total[mask] / expected_total[mask] - 1)


def _compute_peak_relative_error(values: xr.DataArray, expected: xr.DataArray, target: Lightcone) -> float:
    return _compute_max_abs(values - expected) / (_compute_max_abs(expected) or np.nan)


def _compute_small_scale_error(values: xr.DataArray, expected: xr.DataArray, target: Lightcone) -> float:
    return _compute_peak_relative_error(
        values, expected.where(expected.k_low >= POWER_RANGE_H_MPC[0] * target.cosmology.h), target
    )


def _compute_max_difference(values: xr.DataArray, expected: xr.DataArray, target: Lightcone) -> float:
    return _compute_max_abs(values - expected)


def _compute_max_redshift_bin_error(values: xr.DataArray, expected: xr.DataArray, target: Lightcone) -> float:
    redshift_bins = np.array_split((values - expected).values, min(REDSHIFT_BIN_COUNT, expected.size))
    return _compute_max_abs(np.array([residuals.mean() for residuals in redshift_bins])) / (
        float(target.brightness_temp.std()) or np.nan
    )


def _compute_size_cdf_distance(values: xr.DataArray, expected: xr.DataArray, target: Lightcone) -> float:
    return _compute_max_abs(
        ((values - expected) * np.log(expected.size_high / expected.size_low)).values[::-1].cumsum()
    )


def _compute_temperature_cdf_distance(values: xr.DataArray, expected: xr.DataArray, target: Lightcone) -> float:
    return _compute_max_abs(
        ((values - expected) * (expected.temperature_high - expected.temperature_low)).values.cumsum()
    )


@dataclass(frozen=True)
class _ScoreDefinition:
    name: str
    label: str
    statistic: str
    metric: ErrorMetric
    evidence: str
    goal: float = np.nan
    selection: Mapping[str, str] = field(default_factory=dict)


# How the default synthesis treats a statistic: IMPOSED by rank matching and feedback, or FITTED by the optimiser. Only
# the INDEPENDENT statistics test the synthesis.
IMPOSED, FITTED, INDEPENDENT = "imposed", "fitted", "independent"
UNTAPERED, TAPERED = {"taper": "none"}, {"taper": "blackmanharris"}
SCORES = (
    _ScoreDefinition("power_3d", "3D power, worst bin", "power_3d", _compute_max_power_error, FITTED, 5, UNTAPERED),
    _ScoreDefinition(
        "power_3d_tapered", "3D power, tapered", "power_3d", _compute_max_power_error, FITTED, selection=TAPERED
    ),
    _ScoreDefinition("power_xy", "xy power, worst bin", "power_xy", _compute_max_power_error, FITTED, 7.5, UNTAPERED),
    _ScoreDefinition("power_xz", "xz power, worst bin", "power_xz", _compute_max_power_error, FITTED, 7.5, UNTAPERED),
    _ScoreDefinition(
        "power_cylindrical",
        "Cylindrical power, worst bin",
        "power_cylindrical",
        _compute_max_cylindrical_error,
        FITTED,
        12,
        UNTAPERED,
    ),
    _ScoreDefinition(
        "histogram", "Histogram, cumulative", "histogram", _compute_temperature_cdf_distance, IMPOSED, 0.5
    ),
    _ScoreDefinition(
        "ionised_cell_fraction",
        "Share of fully ionised cells",
        "ionised_cell_fraction",
        _compute_max_difference,
        IMPOSED,
        0.3,
    ),
    _ScoreDefinition(
        "mean_history", "Mean along the cone, of σ", "mean_history", _compute_max_redshift_bin_error, FITTED, 5
    ),
    *(
        _ScoreDefinition(
            f"m{n}_{plane}",
            f"M{n} {plane}, of its peak",
            f"m{n}",
            _compute_peak_relative_error,
            evidence,
            goal,
            {"plane": plane},
        )
        for plane in ("xy", "xz")
        for n, (evidence, goal) in enumerate(((IMPOSED, 0.5), (FITTED, 5), (FITTED, 7.5)))
    ),
    _ScoreDefinition(
        "bubble_sizes", "Bubble sizes, cumulative", "bubble_sizes", _compute_size_cdf_distance, INDEPENDENT, 5
    ),
    _ScoreDefinition("bispectrum", "Bispectrum, of its peak", "bispectrum", _compute_small_scale_error, INDEPENDENT),
)
# In per cent. The goal rises to the false-alarm threshold. There is no goal if that is close to the 100 of a copy.
MIN_CORRELATION_GOAL = 5
MAX_CORRELATION_GOAL = 80
CORRELATION_LABELS = {
    "likeness_to_target": "Likeness to the target",
    "likeness_to_sibling": "Likeness between realisations",
}


def build_scorecard(
    results: Mapping[str, xr.Dataset],
    cross_correlations: Mapping[str, float],
    false_alarm_threshold: float,
    target: Lightcone,
    has_cosmic_variance: bool,
) -> xr.Dataset:
    """Build one row per score. ``verdict`` is "met" (``passed``), "over", "under", "no goal" or "not measured".

    With `has_cosmic_variance`, the ensemble is not expected to match the target, so its scatter is scored instead.
    """
    rows = {}
    for score in (definition for definition in SCORES if definition.statistic in results):
        result = results[score.statistic].sel(score.selection)
        error, twin_error = (
            100 * score.metric(mean, result.target, target) if mean.notnull().any() else np.nan
            for mean in (result["mean"], result.twin_mean)
        )
        ratio = _compute_finite_median(result.scatter / result.cosmic_scatter.where(result.cosmic_scatter > 0))
        distance = _compute_finite_median(
            abs(result["mean"] - result.target) / result.scatter.where(result.scatter > 0)
        )
        goal = np.nan if has_cosmic_variance else score.goal
        verdict = _classify_error(error, goal)
        if has_cosmic_variance and np.isfinite(score.goal):
            verdict = _classify_scatter(ratio, distance, result.sizes["realisation"], score.evidence == IMPOSED)
        rows[score.name] = (score.label, score.evidence, error, goal, verdict, twin_error, ratio, distance)
    goal = (
        max(MIN_CORRELATION_GOAL, 100 * false_alarm_threshold)
        if 100 * false_alarm_threshold <= MAX_CORRELATION_GOAL
        else np.nan
    )
    for name, label in CORRELATION_LABELS.items():
        error = 100 * cross_correlations.get(name, np.nan)
        rows[name] = (label, INDEPENDENT, error, goal, _classify_error(error, goal), np.nan, np.nan, np.nan)
    columns = map(np.array, zip(*rows.values(), strict=True))
    labels, evidence, errors, goals, verdicts, twin_errors, scatter_ratios, distances = columns
    return xr.Dataset(
        {
            "label": ("score", labels),
            "evidence": ("score", evidence),
            "error": ("score", errors, {"units": "%", "long_name": "Error"}),
            "goal": ("score", goals, {"units": "%", "long_name": "Goal"}),
            "verdict": ("score", verdicts),
            "passed": ("score", verdicts == "met"),
            "twin_error": ("score", twin_errors, {"units": "%", "long_name": "Error of Gaussian twins"}),
            "scatter_ratio": ("score", scatter_ratios, {"units": "1", "long_name": "Scatter over cosmic variance"}),
            "distance": ("score", distances, {"units": "1", "long_name": "Distance from the target, in scatters"}),
        },
        {"score": list(rows)},
    )


def _classify_error(error: float, goal: float) -> str:
    return "not measured" if np.isnan(error) else "no goal" if np.isnan(goal) else "met" if error <= goal else "over"


def _classify_scatter(ratio: float, distance: float, realisation_count: int, is_one_point: bool) -> str:
    if realisation_count < MIN_SCATTER_REALISATIONS or np.isnan(ratio + distance):
        return "not measured"
    low, high = ONE_POINT_RATIO_RANGE if is_one_point else SCATTER_RATIO_RANGE
    return "under" if ratio < low else "met" if ratio <= high and distance <= MAX_DISTANCE else "over"


def summarise_verdicts(scorecard: xr.Dataset) -> str:
    """Summarise how many goals `scorecard` meets, in total and among the independent statistics.

    Examples
    --------
    >>> import xarray as xr
    >>> from eorlab.validation.scorecard import summarise_verdicts
    >>> columns = {"verdict": ("score", ["met", "over"]), "evidence": ("score", ["imposed", "independent"])}
    >>> summarise_verdicts(xr.Dataset(columns))
    '1 of 2 goals, and 0 of the 1 that synthesis neither imposes nor fits'
    """
    met, evaluated, independent = (
        scorecard.verdict == "met",
        scorecard.verdict.isin(EVALUATED_VERDICTS),
        scorecard.evidence == INDEPENDENT,
    )
    counts = [int(rows.sum()) for rows in (met, evaluated, met & independent, evaluated & independent)]
    summary = "{} of {} goals, and {} of the {} that synthesis neither imposes nor fits".format(*counts)
    if scorecard.attrs.get("ensemble") == "cosmic variance" and not (evaluated & ~independent).any():
        return (
            f"{summary}. The other goals are on its scatter, "
            f"which takes {MIN_SCATTER_REALISATIONS} realisations or more"
        )
    return summary
