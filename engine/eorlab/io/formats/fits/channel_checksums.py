"""Compare an exported FITS cube's values with the checksums and standard deviations that were recorded per channel."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from eorlab.errors import EorlabError
from eorlab.io.source import CubeSource
from eorlab.io.units import get_conversion_factor

# The header keyword that enables checksum verification.
VERIFY_KEYWORD = "VERIFY"
# Relative tolerance on a channel's standard deviation, which allows for a change of unit or of BITPIX.
STD_TOLERANCE = 1e-4


def describe_channels(planes: np.ndarray) -> dict[str, list[Any]]:
    """Return the CRC-32 and the standard deviation of each plane, for `planes` over (channel, y, x) in mK."""
    return {"crc32": list(map(_compute_crc, planes)), "std_mk": list(map(_compute_std, planes))}


def has_modified_values(
    path: Path, source: CubeSource, recorded: Mapping[str, Any], indices: np.ndarray, *, verify: bool
) -> bool:
    """Return whether any channel differs, in mK, from the `recorded` channel at its entry of `indices`.

    Processing changes every channel, or flags some with NaN. With `verify`, any other change raises `EorlabError`.
    """
    mk_per_unit = get_conversion_factor(source.unit or "", "mK") or np.nan
    changed_channels, has_intact_channel, has_zeroed_channel, is_modified = [], False, False, False
    for channel, index in enumerate(indices):
        plane = source.array[channel : channel + 1, 0 : source.shape[1], 0 : source.shape[0]]
        plane = source.decode(plane) if source.decode else plane
        expected_std = recorded["std_mk"][index]
        if _compute_crc(plane) == recorded["crc32"][index]:
            has_intact_channel |= expected_std > 0
            is_modified |= expected_std > 0 and mk_per_unit != 1
        elif not np.isnan(plane).all():
            changed_channels.append(channel)
            has_zeroed_channel |= not plane.any()
            is_modified |= not np.isclose(mk_per_unit * _compute_std(plane), expected_std, STD_TOLERANCE, 0)
    if verify and changed_channels and (has_intact_channel or has_zeroed_channel):
        raise EorlabError(
            f"{path.name} is damaged: the checksum fails in {len(changed_channels)} of {len(indices)} planes, first "
            f"at index {changed_channels[0]}. Copy it again or, if you edited it, delete its keyword {VERIFY_KEYWORD}."
        )
    return bool(is_modified)


def _compute_crc(plane: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(plane, ">f4").data)


def _compute_std(plane: np.ndarray) -> float:
    return float(np.where(np.isfinite(plane), plane, 0).std(dtype=float))
