"""Detect and describe the conditions that prevent the analysis of a lightcone."""

import numpy as np

from eorlab.errors import EorlabError
from eorlab.lightcone.flags import find_runs

# Above any signal or noise. Only continuum sources and corrupt values exceed it: see `compute_brightness_limit`.
MAX_BRIGHTNESS_MK = 1e7
# A source of about 1000 Jy in a 16 arcsec beam at 106 MHz. A larger value is always corrupt.
MAX_SOURCE_BRIGHTNESS_MK = 5e11
# The largest ratio of a valid channel's peak to the lower quartile of all channels' peaks.
MAX_PEAK_RATIO = 1e3
# The largest fraction of voxels that can be filled without affecting the statistics.
MAX_FILL_FRACTION = 0.01
# The largest relative error of the cell size across an image's band. The error in power is up to twice this.
MAX_PIXEL_SCALE_ERROR = 0.02


def compute_channel_peaks(cube: np.ndarray) -> np.ndarray:
    """Return each channel's largest magnitude, ignoring NaN and values beyond `MAX_SOURCE_BRIGHTNESS_MK`."""
    magnitudes = abs(cube)
    return np.asarray(magnitudes.max((0, 1), initial=0, where=magnitudes <= MAX_SOURCE_BRIGHTNESS_MK))


def compute_brightness_limit(channel_peaks: np.ndarray) -> float:
    """Return the magnitude in mK beyond which a value is corrupt.

    A continuum source is bright in every channel, whereas corrupt values greatly exceed most channels' peaks.
    """
    peaks = channel_peaks[channel_peaks > 0]
    typical_peak = float(np.quantile(peaks, 0.25, method="lower")) if len(peaks) > 1 else 0.0
    return float(np.clip(MAX_PEAK_RATIO * typical_peak, MAX_BRIGHTNESS_MK, MAX_SOURCE_BRIGHTNESS_MK))


def describe_flags(name: str, flagged: np.ndarray, redshifts: np.ndarray) -> str | None:
    """Return a message that lists the `flagged` channels, or None if there are none."""
    if not (count := int(flagged.sum())):
        return None
    return (
        f"{name} has {count} flagged channel{'s' * (count > 1)}, all NaN or empty: "
        f"{_describe_channels(redshifts, flagged)}."
    )


def describe_invalid_values(
    name: str, cube: np.ndarray, flagged: np.ndarray, redshifts: np.ndarray, limit_mk: float
) -> str | None:
    """Return an error message about voxels that are NaN or beyond ±`limit_mk`, or None. All-NaN channels are valid."""
    if flagged.all():
        return f"Every channel of {name} is NaN or empty. Load a redshift range with data (`z_range`)."
    invalid_counts = (~(abs(cube) <= limit_mk)).sum((0, 1))
    nan_counts = np.isnan(cube).sum((0, 1)) if invalid_counts.any() else invalid_counts
    pixel_count = cube.shape[0] * cube.shape[1]
    invalid_counts = np.where(nan_counts == pixel_count, 0, invalid_counts)
    if not invalid_counts.any():
        return None
    nan_count = int(nan_counts[nan_counts < pixel_count].sum())
    counts = {"NaN": nan_count, f"beyond ±{limit_mk:.0e} mK": int(invalid_counts.sum()) - nan_count}
    description = " and ".join(
        f"{n} voxel{' that is' if n == 1 else 's that are'} {kind}" for kind, n in counts.items() if n
    )
    # A fully filled channel is constant, and therefore flagged. Any other filled voxel is analysed as signal.
    is_fillable = invalid_counts[invalid_counts < pixel_count].sum() <= MAX_FILL_FRACTION * cube.size
    return (
        f"{name} has {description}, in {_describe_channels(redshifts, invalid_counts > 0)}. "
        "Load a redshift range without them (`z_range`), or "
        f"{'fill them with a value (`fill`)' if is_fillable else 'a sky region without them (`crop`)'}."
    )


def check_no_flags(name: str, flagged: np.ndarray, redshifts: np.ndarray, analysis: str) -> None:
    """Raise `EorlabError` if any channel is `flagged`, and suggest the longest unflagged redshift range."""
    if flagged.any():
        # The limits lie between channels, so that rounding them cannot include a flagged channel.
        run, indices = max(find_runs(~flagged), key=len), np.arange(len(flagged))
        z_range = np.interp(run[[0, -1]] + [-0.5, 0.5], indices, redshifts) + np.array([-1e-5, 1e-5])
        raise EorlabError(
            f"{describe_flags(name, flagged, redshifts)} {analysis} needs every channel, so load a range without "
            f"flags: the longest has {len(run)} (`z_range=({z_range[0]:.5f}, {z_range[1]:.5f})`)."
        )


def compute_pixel_scale_error(pixel_rad: float | None, cell_size_mpc: float, distances_mpc: np.ndarray) -> float:
    """Return the largest relative difference of the comoving pixel size from `cell_size_mpc`; 0 without `pixel_rad`."""
    return float(abs(pixel_rad * distances_mpc / cell_size_mpc - 1).max()) if pixel_rad else 0.0


def _describe_channels(redshifts: np.ndarray, mask: np.ndarray) -> str:
    channels, runs = np.flatnonzero(mask), find_runs(mask)
    ranges = ", ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]}–{run[-1]}" for run in runs[:6])
    first, last = redshifts[channels[[0, -1]]]
    if len(channels) == 1:
        return f"channel {ranges} (z = {first:.4g})"
    return f"channels {ranges}{' and more' * (len(runs) > 6)} (z = {first:.4g} to {last:.4g})"
