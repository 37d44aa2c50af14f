"""Plots of a table of band powers: the data, their prediction, and the posterior beside the prior."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from eorlab.inference.tables import format_diagnostics, tabulate_history
from eorlab.statistics.power import LIMIT_SIGMAS
from eorlab_dashboard.plots.corner import corner
from eorlab_dashboard.plots.spectra import mask_non_positive
from eorlab_dashboard.plots.style import COLOURS, DELTA2, GUIDE, MUTED, REDSHIFT, TARGET, K, hv

ERROR = hv.Dimension("error", label="Error", unit="mK²")
# A band with more bins than this is shown as their inverse-variance average in this many shells of k.
MAX_POINTS_PER_BAND = 12
HISTORIES = {
    "neutral_fraction": hv.Dimension("neutral_fraction", label="Neutral fraction x_HI"),
    "log_cmb_over_spin": hv.Dimension("log_cmb_over_spin", label="log₁₀ T_CMB / T_S"),
}
_PREDICTIONS = ("predicted", "low_68", "high_68", "low_95", "high_95")


def plot_band_powers(result: xr.Dataset) -> hv.Overlay:
    """Plot Δ²(k) of each band in `result`: band powers, or their posterior, which adds its 68% and 95% prediction."""
    bins, layers = _tabulate_bins(result), []
    for index, (redshift, band) in enumerate(bins.groupby("redshift")):
        colour, label = COLOURS[index % len(COLOURS)], f"z = {redshift:.3g}"
        detections, limits = _average_shells(band[~band.is_upper_limit]), band[band.is_upper_limit]
        rows = pd.concat([detections, limits]).sort_values("k")
        if "predicted" in rows:
            layers += _plot_prediction(rows, colour)
        if len(limits):
            points = limits.k, mask_non_positive(limits.delta2 + LIMIT_SIGMAS * limits.error)
            layers.append(
                hv.Scatter(points, K, DELTA2, label=f"{label}, limits").opts(
                    color=colour, marker="inverted_triangle", size=12
                )
            )
        if len(detections := detections[detections.delta2 > 0]):
            columns = detections.k, detections.delta2, detections.error
            # A logarithmic axis cannot show a bar that reaches zero.
            bars = *columns[:2], np.minimum(detections.error, 0.9 * detections.delta2), detections.error
            layers += [
                hv.ErrorBars(
                    bars, K, [DELTA2, ERROR, ERROR.clone("upper_error", label="Upper error")], group=GUIDE
                ).opts(color=colour, lower_head=None, upper_head=None),
                hv.Scatter(columns, K, [DELTA2, ERROR], label=label).opts(color=colour, size=7),
            ]
    title = "Band powers and predicted 68%, 95% bands" if "predicted" in bins else "Band powers"
    return hv.Overlay(layers).opts(title=title, logx=True, logy=True, show_grid=True, legend_position="right")


def plot_band_history(posterior: xr.Dataset, name: str = "neutral_fraction") -> hv.Overlay:
    """Plot the 68% and 95% intervals of `name`, a key of `HISTORIES`, in each band, beside those of the prior."""
    dimension, redshifts, layers = HISTORIES[name], posterior.redshift.values, []
    offset = 0.022 * (np.ptp(redshifts) + 0.8)  # a fixed fraction of the axis
    for prefix, label, colour, x in (
        ("prior_", "prior", MUTED, redshifts + offset),
        ("", "posterior", TARGET, redshifts),
    ):
        for level, width in (95, 2), (68, 6):
            points = _separate_segments(x, posterior[f"{prefix}{name}_{level}"].values)
            layers.append(
                hv.Curve(points, REDSHIFT, dimension, label=f"{label}, {level}%").opts(color=colour, line_width=width)
            )
        medians = hv.Scatter((x, posterior[prefix + name].values), REDSHIFT, dimension, label=f"{label}, median")
        layers.append(medians.opts(color=colour, size=12))
    return hv.Overlay(layers).opts(
        title=f"{dimension.label} in each band",
        xlim=(redshifts[0] - 0.4, redshifts[-1] + 0.4),
        show_grid=True,
        legend_position="right",
        **({"ylim": (-0.02, 1.02)} if name == "neutral_fraction" else {}),
    )


def tabulate_against_prior(posterior: xr.Dataset) -> pd.DataFrame:
    """Tabulate each parameter's median and intervals, and the optical depth's, beside the prior's 68% interval."""
    names = "median", "interval_68", "interval_95", "prior_interval_68"
    rows = list(zip(posterior.label.values, *(posterior[name].values for name in names), strict=True))
    names = "optical_depth", "optical_depth_68", "optical_depth_95", "prior_optical_depth_68"
    rows.append(("optical depth τ", *(posterior[name].values for name in names)))
    return pd.DataFrame(
        [
            (label, f"{median:.3g}", *(f"{low:.3g} to {high:.3g}" for low, high in ranges))
            for label, median, *ranges in rows
        ],
        columns=["parameter", "median", "68% interval", "95% interval", "prior, 68%"],
    )


def build_report_sections(posterior: xr.Dataset) -> dict[str, list[Any]]:
    histories = [plot_band_history(posterior, name) for name in HISTORIES if name in posterior]
    labels = [f"z = {redshift:.3g}" for redshift in posterior.redshift.values]
    correlation = pd.DataFrame(posterior.neutral_fraction_correlation.values, columns=labels).map("{:.2f}".format)
    correlation.insert(0, "correlation of x_HI", labels, allow_duplicates=True)
    return {
        "History of reionisation": [*posterior.warnings, *histories, tabulate_history(posterior), correlation],
        "Fit": [plot_band_powers(posterior), format_diagnostics(posterior)],
        "Parameters": [tabulate_against_prior(posterior), corner({posterior.statistic: posterior})],
    }


def _tabulate_bins(result: xr.Dataset) -> pd.DataFrame:
    columns = {name: result[name].values for name in ("k", "delta2", "is_upper_limit")}
    columns |= {"error": result.delta2_error.values, "redshift": result.redshift.values}
    if "predicted_delta2" in result:
        predictions = np.column_stack([result[f"predicted_delta2{suffix}"] for suffix in ("", "_68", "_95")])
        columns |= dict(zip(_PREDICTIONS, predictions.T, strict=True))
        columns["redshift"] = result.redshift.values[result.band.values]
    return pd.DataFrame(columns).dropna(subset="delta2")


def _average_shells(bins: pd.DataFrame) -> pd.DataFrame:
    if len(bins) <= MAX_POINTS_PER_BAND or not (bins.error > 0).all():
        return bins
    shells, weights = pd.cut(np.log(bins.k), MAX_POINTS_PER_BAND, labels=False), bins.error**-2
    totals = weights.groupby(shells).sum()
    return bins.mul(weights, axis=0).groupby(shells).sum().div(totals, axis=0).assign(error=totals**-0.5)


def _plot_prediction(rows: pd.DataFrame, colour: str) -> list[Any]:
    """Shade the predicted intervals in `rows`. A band with one bin is widened in k, so that it is visible."""
    rows = rows if rows.k.nunique() > 1 else pd.concat([rows.assign(k=rows.k * factor) for factor in (0.96, 1.04)])
    floor = 1e-2 * rows.high_68.max()
    bounds = [DELTA2, DELTA2.clone("upper_delta2", label="Δ², upper end")]
    return [
        hv.Area((rows.k, *(rows[f"{end}_{level}"].clip(floor) for end in ("low", "high"))), K, bounds).opts(
            color=colour, alpha=alpha, line_alpha=0
        )
        for level, alpha in ((95, 0.15), (68, 0.3))
    ]


def _separate_segments(x: np.ndarray, intervals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one curve that draws a vertical segment over each of `intervals`."""
    return np.repeat(x, 3), np.insert(intervals, 2, np.nan, 1).ravel()
