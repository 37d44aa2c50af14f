"""World coordinates along a FITS cube's axes, where the header defines them. Axes are 0-based, in header order."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

from eorlab.cosmology import LIGHT_SPEED_KM_S, MAX_REDSHIFT, REST_FREQUENCY_MHZ, compute_frequency, compute_redshift
from eorlab.errors import EorlabError
from eorlab.io.formats.fits.rest_frequency import ROUNDED_21CM_TOLERANCE, resolve_rest_frequency
from eorlab.io.source import CubeSource
from eorlab.io.units import get_conversion_factor, parse_unit

SPECTRAL_TYPES = ("FREQ", "ZOPT", "REDS", "VRAD", "VOPT", "VELO", "FELO", "WAVE", "WAVN")


class Axes:
    """The WCS of a cube. `without_step` holds the axes with no step, for which wcslib would wrongly assume 1."""

    def __init__(self, header: fits.Header, tables: fits.HDUList, lengths: tuple[int, ...]) -> None:
        self.header, self.lengths = header, lengths
        normalised = _convert_cd_to_pc(header, len(lengths))
        self.without_step = {axis for axis in range(len(lengths)) if not _has_step(normalised, axis + 1)}
        for key, text in header["CUNIT?"].items():
            if (unit := parse_unit(str(text))) is not None and unit.is_equivalent(("deg", "Hz", "m", "m/s")):
                normalised[key] = unit.to_string("fits")
        try:
            self.wcs = WCS(normalised, tables, relax=True)
        except MemoryError:  # wcslib raises this for a missing lookup table.
            raise ValueError("its WCS cannot be read") from None
        self.wcs.wcs.set()

    def get_world_coordinates(self, axis: int, wcs: WCS | None = None) -> np.ndarray:
        """Return the world coordinate of each pixel along `axis`, in the unit of `wcs`."""
        wcs = wcs or self.wcs
        pixels = np.tile(wcs.wcs.crpix, (self.lengths[axis], 1))
        pixels[:, axis] = np.arange(1, self.lengths[axis] + 1)
        return wcs.wcs_pix2world(pixels, 1)[:, axis]

    @property
    def header_rest_frequency_mhz(self) -> float:
        """RESTFRQ, RESTFREQ or RESTWAV as a frequency, or 0 if the header has none."""
        wcs = self.wcs.wcs
        return float(wcs.restfrq / 1e6 or (wcs.restwav and LIGHT_SPEED_KM_S / (1e3 * wcs.restwav)))

    def add_rest_frequency(self, path: Path, source: CubeSource, axis: int | None) -> None:
        """Set the rest frequency of `source` from the header. `axis` is the spectral axis, if there is one."""
        band_mhz = None if axis is None or axis in self.without_step else self._get_frequencies_mhz(axis)
        source.rest_frequency_mhz, notes = resolve_rest_frequency(path, self.header_rest_frequency_mhz, band_mhz)
        source.notes += notes

    def add_redshifts(self, source: CubeSource, axis: int, rest_frequency_mhz: float) -> None:
        number, redshifts = (
            axis + 1,
            None if axis in self.without_step else self._get_redshifts(axis, rest_frequency_mhz),
        )
        if axis in self.without_step:
            source.rejections["z_first"] = f"It gives no step between channels (CDELT{number} or CD{number}_{number})."
        elif redshifts is None:
            return
        elif not ((redshifts >= 0) & (redshifts <= MAX_REDSHIFT)).all():
            is_21cm_line = rest_frequency_mhz == REST_FREQUENCY_MHZ
            line = "21-cm line" if is_21cm_line else f"line at {rest_frequency_mhz:.7g} MHz"
            source.rejections["z_first"] = (
                f"Its CRVAL{number} and CUNIT{number} give no frequency of the {line} (`rest_frequency_mhz`)."
            )
        elif np.allclose(1e6 * np.diff(compute_frequency(redshifts, rest_frequency_mhz)), 1, atol=1e-3):
            source.rejections["z_first"] = f"Its step of 1 Hz (CDELT{number} or CD{number}_{number}) is a placeholder."
        else:
            source.redshifts = redshifts

    def add_pixel_size(self, path: Path, source: CubeSource, sky_axes: list[int]) -> None:
        if self.without_step & set(sky_axes):
            source.rejections["cell_size"] = (
                f"It gives no step on the sky (CDELT{sky_axes[0] + 1} and CDELT{sky_axes[1] + 1})."
            )
            return
        wcs, matrix = self.wcs.wcs, self.wcs.pixel_scale_matrix[np.ix_(sky_axes, sky_axes)]
        for unit in ("rad", "Mpc", "Mpc/h"):
            factors = [get_conversion_factor(str(wcs.cunit[axis]), unit) for axis in sky_axes]
            if all(factors):
                break
        else:
            return
        x, y = np.hypot(*matrix) * factors
        if abs(x / y - 1) > 0.01:
            raise EorlabError(f"The pixels of {path.name} are {x:.4g} by {y:.4g} {unit}. Regrid it to square pixels.")
        if unit == "rad":
            source.pixel_rad = x
        else:
            source.cell_size_mpc, source.per_little_h = x, unit == "Mpc/h"
        if self.wcs.has_celestial:
            source.metadata["sky"] = {
                "ctype": [wcs.ctype[axis] for axis in sky_axes],
                "crval": wcs.crval[sky_axes].tolist(),
                "crpix": wcs.crpix[sky_axes].tolist(),
                "cd": matrix.tolist(),
                "frame": {key: self.header[key] for key in ("RADESYS", "EQUINOX", "SPECSYS") if self.header.get(key)},
            }

    def _get_redshifts(self, axis: int, rest_frequency_mhz: float) -> np.ndarray | None:
        axis_type, header_mhz = self.wcs.wcs.ctype[axis].upper(), self.header_rest_frequency_mhz
        # ZOPT is relative to the header's rest frequency, which may be an imager's reference frequency.
        is_same_line = not header_mhz or abs(header_mhz / rest_frequency_mhz - 1) <= ROUNDED_21CM_TOLERANCE
        if axis_type.startswith("REDS") or (axis_type.startswith("ZOPT") and is_same_line):
            return self.get_world_coordinates(axis)
        frequencies_mhz = self._get_frequencies_mhz(axis)
        return None if frequencies_mhz is None else compute_redshift(frequencies_mhz, rest_frequency_mhz)

    def _get_frequencies_mhz(self, axis: int) -> np.ndarray | None:
        wcs = self.wcs.wcs
        axis_type = wcs.ctype[axis].upper()
        if axis_type.startswith("FREQ") or not axis_type.startswith(SPECTRAL_TYPES):
            to_mhz = get_conversion_factor(str(wcs.cunit[axis]) or "Hz" * axis_type.startswith("FREQ"), "MHz")
            return self.get_world_coordinates(axis) * to_mhz if to_mhz else None
        if axis_type.startswith("REDS"):
            return None
        as_frequency = self.wcs.deepcopy()
        try:
            as_frequency.wcs.sptr("FREQ-???", axis)
        except ValueError:
            return None
        return self.get_world_coordinates(axis, as_frequency) / 1e6


def _convert_cd_to_pc(header: fits.Header, axis_count: int) -> fits.Header:
    """Return `header` with CD converted to CDELT and PC. If any axis has CD, wcslib ignores CDELT on the others."""
    normalised, numbers = header.copy(), range(1, axis_count + 1)
    for row in numbers:
        steps = [normalised.pop(f"CD{row}_{column}", 0) for column in numbers]
        # Where a header has both forms for an axis, wcslib prefers PC.
        if any(steps) and not (header[f"PC{row}_*"] and f"CDELT{row}" in header):
            normalised[f"CDELT{row}"] = scale = steps[row - 1] or 1.0
            normalised.update({f"PC{row}_{column}": step / scale for column, step in enumerate(steps, 1)})
    return normalised


def _has_step(header: fits.Header, number: int) -> bool:
    """Return whether the 1-based axis `number` has a CDELT, or a PC row that is not a pure rotation."""
    row = [float(value) for value in header[f"PC{number}_*"].values()]
    return bool(header.get(f"CDELT{number}")) or (any(row) and not np.isclose(np.linalg.norm(row), 1, atol=1e-4))
