"""Convert the spectra of `recover` and `eorlab stats` to the columns of a band-power table."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.inference.band_powers.columns import HEADINGS, Columns
from eorlab.io.results import load_results
from eorlab.recovery.result import split_spectra

# The results of `eorlab stats` that hold a spectrum, the preferred one first.
SPECTRUM_RESULTS = ("eps", "sps", "eps_cylindrical", "cps", "power_cylindrical", "power_3d")
# Thinner slices of one lightcone have modes in common, so their errors are correlated.
MIN_BAND_WIDTH = 0.5  # in redshift


def select_result(names: list[str], source: str) -> str:
    if name := next((name for name in SPECTRUM_RESULTS if name in names), None):
        return name
    raise EorlabError(f"{source} holds no power spectrum. Measure one of {', '.join(SPECTRUM_RESULTS)}.")


def load_spectrum(path: Path) -> xr.Dataset:
    """Return the spectrum in the .h5, .nc or .npz file that `recover` or `eorlab stats` wrote to `path`."""
    if path.suffix.lower() != ".npz":
        tree = load_results(path)
        return (tree if "power" in tree.data_vars else tree[select_result(list(tree), path.name)]).to_dataset()
    with np.load(path) as archive:
        name = select_result([key.removesuffix("/about") for key in archive], path.name)
        variables = json.loads(archive[f"{name}/about"].item())["variables"]
        spectrum = xr.Dataset({key: (about["dims"], archive[f"{name}/{key}"]) for key, about in variables.items()})
    return spectrum.set_coords([key for key in variables if key.endswith(("_low", "_high"))])


def extract_columns(spectrum: xr.Dataset, source: str) -> Columns:
    """Flatten `spectrum`, the result of `recover` or of a function such as `evolving_power`."""
    if "power" not in spectrum:
        raise EorlabError(f"{source} has no variable 'power'. Give a spectrum, or the result of recover.")
    if "evolving_power" in spectrum:
        spectrum = _mark_undetected_bands(split_spectra(spectrum)["eps"], spectrum)
    if "power_upper_limit" in spectrum:
        # The quadratic estimator counts the modes of each slice, and the other spectra those of the lightcone.
        modes = spectrum.get("modes", np.nan) * spectrum.sizes.get("redshift", 1)
        spectrum = spectrum.assign(upper_limit=spectrum.power_upper_limit, modes=modes)
    names = [name for name in (*HEADINGS, "is_upper_limit") if name in spectrum.variables]
    frame = spectrum[[name for name in names if name in spectrum.data_vars]].to_dataframe().reset_index()
    return {name: frame[name].to_numpy(float) for name in names if name in frame}


def _mark_undetected_bands(spectrum: xr.Dataset, recovery: xr.Dataset) -> xr.Dataset:
    """Make upper limits of the evolving `spectrum` wherever `recovery` detects no signal, with its leakage restored."""
    is_limit = xr.full_like(spectrum.redshift, not recovery.detected, bool)
    if "band_detected" in recovery:
        nearest_bands = abs(recovery.band_redshift - spectrum.redshift).argmin("band")
        is_limit = is_limit.copy(data=recovery.band_detected.values[nearest_bands] == 0)
    # A recovery of format 1 has neither leakage nor limits.
    missing = [name for name in ("leakage_power", "power_upper_limit") if name not in spectrum]
    spectrum = spectrum.assign(dict.fromkeys(missing, xr.full_like(spectrum.power, np.nan)))
    return spectrum.assign(power=spectrum.power + is_limit * spectrum.leakage_power.fillna(0), is_upper_limit=is_limit)


def merge_slices(columns: Mapping[str, np.ndarray]) -> Columns:
    """Average the redshift slices of one lightcone's evolving spectrum into bands of at least `MIN_BAND_WIDTH`.

    `modes` becomes the band's fraction of the lightcone's modes. A bin needs a value in half of its band's slices,
    or else keeps only its upper limit.
    """
    frame = pd.DataFrame({name: values for name, values in columns.items() if name != "line"})
    if "redshift_low" not in frame or frame.redshift_low.isna().all():
        return _to_columns(frame)
    start, width = frame.redshift_low.min(), frame.redshift_high.max() - frame.redshift_low.min()
    band_count = int(np.clip(round(width / MIN_BAND_WIDTH), 1, frame.redshift.nunique()))
    frame["band"] = ((frame.redshift - start) / width * band_count).astype(int)
    for name, reduction in (("redshift_low", "min"), ("redshift_high", "max"), ("redshift", "mean")):
        frame[name] = frame.groupby("band")[name].transform(reduction)
    frame["variance"] = frame.get("power_error", 0 * frame.power).where(frame.power.notna()) ** 2
    edges = [name for name in ("k_low", "k_perp_low", "k_par_low") if name in frame and frame[name].notna().any()]
    groups = frame.groupby(["band", *edges])
    merged, counts = groups.mean().reset_index(), groups.power.count().to_numpy()
    merged["power_error"] = np.sqrt(merged.pop("variance") / counts.clip(1))
    merged["power"] = merged.power.where(2 * counts >= groups.size().to_numpy())
    merged["modes"] = merged.modes * (merged.redshift_high - merged.redshift_low) / width
    return _to_columns(merged.drop(columns="band"))


def _to_columns(frame: pd.DataFrame) -> Columns:
    """Return the columns of `frame`, with an upper limit only in the rows that have no power."""
    if "upper_limit" in frame:
        frame = frame.assign(upper_limit=frame.upper_limit.where(frame.power.isna()))
    return {str(name): values.to_numpy() for name, values in frame.items()}
