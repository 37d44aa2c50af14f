"""Decide which spectral line a FITS header's RESTFRQ, RESTFREQ or RESTWAV names, if it names one."""

from pathlib import Path

import numpy as np

from eorlab.cosmology import REST_FREQUENCY_MHZ
from eorlab.io.settings import MissingSettings

# Relative tolerance for a rounded 21-cm value, such as RESTFRQ = 1.42e9 or RESTWAV = 0.21.
ROUNDED_21CM_TOLERANCE = 0.01
HYDROXYL_LINES_MHZ = (1612.231, 1665.402, 1667.359, 1720.530)
DEUTERIUM_LINE_MHZ = 327.384
# A receiver that covers the 21-cm line can have its band centre up to this frequency.
MAX_BAND_CENTRE_MHZ = 2500.0
# A smaller value is not in Hz, which FITS requires.
MIN_REST_FREQUENCY_MHZ = 1.0
# Bands above the 21-cm line and below this limit need a rest frequency. Above it, the axis has the wrong unit.
MAX_OBSERVED_FREQUENCY_MHZ = 1e7


def resolve_rest_frequency(path: Path, header_mhz: float, band_mhz: np.ndarray | None) -> tuple[float, list[str]]:
    """Return the rest frequency in MHz and notes on the choice, or raise `MissingSettings` if it is ambiguous.

    `header_mhz` is the header's value, or 0 if it has none. `band_mhz` holds the observed frequencies, if the
    spectral axis gives them. Imagers write the band centre as RESTFRQ when the user names no line.
    """
    top_mhz = 0.0 if band_mhz is None else float(band_mhz.max())
    is_21cm_band = top_mhz <= REST_FREQUENCY_MHZ
    if np.isclose(header_mhz * np.array([1, 1e6, 1e9]), REST_FREQUENCY_MHZ, rtol=ROUNDED_21CM_TOLERANCE).any():
        return REST_FREQUENCY_MHZ, []
    if not header_mhz > 0:
        if band_mhz is None or not REST_FREQUENCY_MHZ < band_mhz.min() < MAX_OBSERVED_FREQUENCY_MHZ:
            return REST_FREQUENCY_MHZ, []
        cause = f"has no RESTFRQ, and its band reaches {top_mhz:.7g} MHz, above the 21-cm line"
    elif header_mhz < MIN_REST_FREQUENCY_MHZ:
        cause = f"has RESTFRQ = {1e6 * header_mhz:.7g}, which is too low to be in Hz"
    elif np.isclose(header_mhz, HYDROXYL_LINES_MHZ, rtol=1e-3).any() and header_mhz >= top_mhz:
        return header_mhz, []
    elif header_mhz < REST_FREQUENCY_MHZ and is_21cm_band and not np.isclose(header_mhz, DEUTERIUM_LINE_MHZ, rtol=1e-5):
        return REST_FREQUENCY_MHZ, [
            f"RESTFRQ of {path.name} is {header_mhz:.7g} MHz, which is treated as the imager's reference frequency. "
            "The redshifts are those of the 21-cm line; `rest_frequency_mhz` selects another line."
        ]
    elif header_mhz < top_mhz or (is_21cm_band and header_mhz < MAX_BAND_CENTRE_MHZ):
        cause = f"has RESTFRQ = {header_mhz:.7g} MHz, which may be the imager's reference frequency and not a line"
    else:
        return header_mhz, []
    raise MissingSettings(
        f"{path.name} {cause}.",
        f"Give the line's rest frequency with `rest_frequency_mhz` ({REST_FREQUENCY_MHZ:.3f} for the 21-cm line).",
        ["rest_frequency_mhz"],
    )
