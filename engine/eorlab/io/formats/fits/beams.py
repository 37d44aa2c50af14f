"""The beam of each channel of a FITS cube."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from eorlab.io.grid import BEAM_SR_PER_FWHM2
from eorlab.io.source import CubeSource
from eorlab.io.units import get_conversion_factor

# Some tools mark a flagged channel by a beam of zero, and others by the smallest float.
MIN_BEAM_SR = 1e-24
_AIPS_BEAM = re.compile(r"BMAJ=\s*([\d.E+-]+)\s+BMIN=\s*([\d.E+-]+)")
_NUMBERED_BMAJ = re.compile(r"BMAJ(_?(\d+))")


def add_beams(path: Path, source: CubeSource, header: fits.Header, tables: fits.HDUList, stokes_plane: int) -> None:
    """Set the beam solid angles of `source`, or record why the beams do not match its channels."""
    channel_count = source.shape[2]
    if "BEAMS" in tables:
        numbers, major, minor = _read_beam_table(tables["BEAMS"], stokes_plane)
    elif not (card_beams := _read_numbered_beams(header))[0].size and not header.get("CASAMBM"):
        source.beam_sr = _read_single_beam(header)
        return
    else:
        numbers, major, minor = card_beams
    is_single_beam = "BEAMS" in tables and len(numbers) == 1
    if not is_single_beam and np.sort(numbers - numbers.min(initial=1)).tolist() != list(range(channel_count)):
        source.rejections["beam_arcmin"] = (
            f"{path.name} has a beam for each channel, but lists {len(numbers)} for {channel_count} channels. "
            "Export it again, unless it was smoothed to a common beam."
        )
        return
    area = _compute_solid_angle(major, minor)[np.argsort(numbers)]
    # A channel without a beam converts to NaN, which flags it.
    source.beam_sr = np.where(area > MIN_BEAM_SR, area, np.nan)


def _compute_solid_angle(major_deg: Any, minor_deg: Any) -> Any:
    return BEAM_SR_PER_FWHM2 * np.radians(major_deg, dtype=float) * np.radians(minor_deg, dtype=float)


def _read_beam_table(table: fits.BinTableHDU, stokes_plane: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the channel indices and the major and minor axes in degrees from a CASA BEAMS `table`."""
    rows, columns = table.data, table.columns
    if "POL" in columns.names and len(set(rows["POL"])) > 1:
        rows = rows[rows["POL"] == stokes_plane]
    major, minor = (
        rows[key].astype(float) * (get_conversion_factor(columns[key].unit or "arcsec", "deg") or np.nan)
        for key in ("BMAJ", "BMIN")
    )
    return (rows["CHAN"].argsort().argsort() if "CHAN" in columns.names else np.arange(len(rows))), major, minor


def _read_numbered_beams(header: fits.Header) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the numbers and axes in degrees from the BMAJn and BMINn cards that image-stacking tools write."""
    beams = [
        (int(match[2]), float(header[key]), float(header.get(f"BMIN{match[1]}", header[key])))
        for key in header
        if (match := _NUMBERED_BMAJ.fullmatch(key))
    ]
    numbers, major, minor = np.reshape(beams, (-1, 3)).T
    return numbers, major, minor


def _read_single_beam(header: fits.Header) -> float | None:
    aips_beams = _AIPS_BEAM.findall(str(header.get("HISTORY", "")))
    major, minor = (
        (header["BMAJ"], header.get("BMIN", header["BMAJ"])) if "BMAJ" in header else (aips_beams or [(0, 0)])[-1]
    )
    return abs(_compute_solid_angle(float(major), float(minor))) or None
