"""The report of `eorlab reproduce inference`."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from eorlab.io.storage import PathLike
from eorlab_dashboard.plots.corner import corner, get_statistic_colour
from eorlab_dashboard.plots.spectra import mask_non_positive
from eorlab_dashboard.plots.style import (
    BRIGHTNESS,
    COLOURS,
    MUTED,
    REDSHIFT,
    K,
    create_dimension,
    get_colour_scale_options,
    get_frame_options,
    hv,
)
from eorlab_dashboard.reports import write_report

LABELS = {"eps": "ePS", "sps": "sPS", "cps": "cPS"}
# The label and the unit's value of each parameter.
PARAMETERS = {"m_min": ("M_min, 10⁸ M☉", 1e8), "n_ion": ("N_ion", 1), "r_mfp": ("R_mfp, Mpc", 1)}
ERROR_LABELS = {"cosmic_error": "Cosmic variance", "noise_error": "Noise, 1000 h", "emulator_error": "Emulator"}
PUBLISHED_NEUTRAL_FRACTIONS = (0.34, 0.65)
DELTA_SQUARED = hv.Dimension("delta2", label="Δ²", unit="mK²")


def write_reproduction_report(result: xr.DataTree, path: PathLike) -> None:
    """Write the tables and the figures of `result`, from `eorlab.reproduce_inference`, replacing `path`."""
    settings, fiducial = json.loads(result.attrs["settings"]), result["fiducial"].to_dataset()
    spectra = {name: result["spectra"][name].to_dataset() for name in LABELS}
    near, far = (float(part.mean()) for part in np.array_split(fiducial.neutral_fraction.values, 8)[::7])
    sections: dict[str, list[Any]] = {
        "Widths of the 68% intervals": [
            f"The data are the spectra of the {settings['target']}, with {settings['grid']}. There are "
            f"{settings['points']} simulations with discrete haloes, {settings['realisations']} realisations of signal "
            f"and of noise from SKA-Low {settings['layout']}, and 48 walkers of {settings['steps']} steps. The paper "
            "has 500 simulations by ReionYuga with 512 channels, 50 realisations and 6000 steps.",
            tabulate_comparison(result),
            "The ratio is a width over that of the ePS, as a geometric mean over the parameters. The paper's diagonal "
            "likelihood ignores the correlation of bins. Coverage is how often its 68% interval holds the truth when "
            "each independent realisation is fitted as one box. It also suffers from the sample variance of the "
            "emulator's one density field. Where it is below 68%, the width is too small.",
            *_describe_unconverged_chains(result["comparison"].to_dataset()),
        ],
        "Emulators": [tabulate_emulators(result), "Errors and R² are for the simulations that training did not use."],
        "The fiducial lightcone": [
            f"Its neutral fraction runs from {near:.2f} to {far:.2f}, in the first and last eighths of the band. The "
            "paper's runs from {} to {}.".format(*PUBLISHED_NEUTRAL_FRACTIONS),
            *_plot_fiducial_lightcone(fiducial),
        ],
        "Evolving and sliced spectra": [
            "Means of the realisations in the nearest redshift bin, against one coeval box.",
            *(_plot_against_coeval(spectra, power) for power in fiducial.coeval_power),
        ],
        "Terms of the error": [_plot_errors(spectra[name], LABELS[name]) for name in ("eps", "sps")],
    }
    for case, group in result["posteriors"].children.items():
        sections[f"Posteriors, {case}"] = [corner({name: group[name].to_dataset() for name in LABELS})]
    write_report(path, "Inference from the evolving power spectrum", sections, result.attrs, overwrite=True)


def tabulate_comparison(result: xr.DataTree) -> pd.DataFrame:
    """Tabulate the widths in `result`, and their ratios beside the published ones."""
    comparison = result["comparison"].to_dataset()
    columns = {
        label: comparison.width.sel(parameter=name, drop=True) / unit for name, (label, unit) in PARAMETERS.items()
    }
    columns |= {
        "Ratio": comparison.ratio.prod("parameter") ** (1 / len(PARAMETERS)),
        "Published ratio": comparison.published_ratio,
        "Coverage, %": comparison.coverage_68,
    }
    table = xr.Dataset(columns).to_dataframe(["case", "statistic"]).round(2)
    return table.set_axis([f"{LABELS[name]}, {case}" for case, name in table.index])


def tabulate_emulators(result: xr.DataTree) -> pd.DataFrame:
    columns = {
        "bin_count": "Fitted bins",
        "r2": "R² (paper: over 0.99)",
        "emulator_error": "RMS error, %",
        "published_emulator_error": "Published error, %",
    }
    table = result["comparison"].to_dataset()[list(columns)].to_dataframe()
    return table.rename(columns=columns, index=LABELS).rename_axis(index=None)


def _describe_unconverged_chains(comparison: xr.Dataset) -> list[str]:
    count = int((comparison.converged == 0).sum())
    return [f"{count} of the chains are shorter than 50 autocorrelation times. Raise `steps`."] * bool(count)


def _plot_fiducial_lightcone(fiducial: xr.Dataset) -> list[hv.Element]:
    redshifts, values = fiducial.redshift.values, fiducial.brightness_temp.values
    limits = get_colour_scale_options((0, float(np.quantile(values, 0.998))), BRIGHTNESS.pprint_label)
    mesh = hv.QuadMesh((redshifts, fiducial.x.values, values), [REDSHIFT, create_dimension(fiducial.x)], BRIGHTNESS)
    history = hv.Curve((redshifts, fiducial.neutral_fraction.values), REDSHIFT, "Neutral fraction")
    return [
        mesh.opts(title="Plane along the line of sight", **limits, **get_frame_options(1, 1)),
        history.opts(title="Reionisation history", color=COLOURS[0], show_grid=True),
    ]


def _plot_against_coeval(spectra: dict[str, xr.Dataset], coeval_power: xr.DataArray) -> hv.Overlay:
    redshift = float(coeval_power.coeval_redshift)

    def plot_curve(power: xr.DataArray, label: str, colour: str) -> hv.Curve:
        delta2 = mask_non_positive(power.values * power.k.values**3 / (2 * np.pi**2))
        return hv.Curve((power.k.values, delta2), K, DELTA_SQUARED, label=label).opts(color=colour)

    curves = [plot_curve(coeval_power, "Coeval", MUTED).opts(line_width=5)]
    for name in ("eps", "sps"):
        distances = abs(spectra[name].redshift.values - redshift)
        curves.append(
            plot_curve(spectra[name].power[distances == distances.min()], LABELS[name], get_statistic_colour(name))
        )
    return hv.Overlay(curves).opts(title=f"z = {redshift:.2f}", logx=True, logy=True, show_grid=True)


def _plot_errors(spectrum: xr.Dataset, label: str) -> hv.Overlay:
    """Plot each term of the error of `spectrum` over its power, in the central redshift bin."""
    redshifts = np.unique(spectrum.redshift.values)
    central = spectrum.isel(bin=spectrum.redshift.values == redshifts[len(redshifts) // 2])
    error = hv.Dimension("error", label="Error over power", unit="%")
    curves = [
        hv.Curve(
            (central.k.values, 100 * central[name].values / mask_non_positive(central.power)), K, error, label=text
        ).opts(color=colour)
        for (name, text), colour in zip(ERROR_LABELS.items(), COLOURS, strict=False)
    ]
    title = f"{label} at z = {central.redshift.values[0]:.2f}"
    return hv.Overlay(curves).opts(title=title, logx=True, logy=True, show_grid=True)
