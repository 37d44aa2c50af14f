"""The attributes that eorlab stores with a cube in HDF5 and .npz files."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from eorlab.cosmology import compute_redshift
from eorlab.io.settings import LoadSettings
from eorlab.io.source import CubeSource
from eorlab.io.stored_cosmology import read_21cmfast_cosmology, read_cosmology_record
from eorlab.lightcone import Lightcone
from eorlab.provenance import to_json

CUBE_NAME = "brightness_temp"
_REDSHIFT_NAMES = ("redshifts", "lightcone_redshifts", "redshift", "zs", "z")


def build_cube_attributes(lightcone: Lightcone) -> dict[str, Any]:
    """Return the attributes of `lightcone` that are stored with its cube and redshifts."""
    return {
        "cell_size_mpc": lightcone.cell_size_mpc,
        "rest_frequency_mhz": lightcone.rest_frequency_mhz,
        "cosmology": to_json(asdict(lightcone.cosmology)),
        "metadata": to_json(dict(lightcone.metadata)),
    }


def apply_cube_attributes(
    source: CubeSource, field: str, find_entry: Callable[[str], Any], settings: LoadSettings
) -> CubeSource:
    """Populate `source` from the entries stored with `field`. `find_entry` returns None for a missing name."""
    source.cell_size_mpc = find_entry("cell_size_mpc")
    source.rest_frequency_mhz = find_entry("rest_frequency_mhz")
    # If x and y are present, z is a spatial coordinate.
    names = _REDSHIFT_NAMES[: -1 if find_entry("x") is not None and find_entry("y") is not None else None]
    redshifts = next((entry for name in names if (entry := find_entry(name)) is not None), None)
    if redshifts is not None and np.size(redshifts) == 1:
        source.box_redshift = float(np.ravel(redshifts)[0])
    elif redshifts is not None:
        source.redshifts = np.squeeze(redshifts)
    elif (frequencies := find_entry("frequencies_mhz")) is not None:
        source.redshifts = compute_redshift(frequencies, source.get_rest_frequency(settings))
    source.unit = (
        as_text(find_entry("units")) or as_text(find_entry("unit")) or ("mK" if field.endswith(CUBE_NAME) else None)
    )
    source.metadata = _parse_json_object(find_entry("metadata"))
    if made_with := _parse_json_object(find_entry("made_with")):
        source.metadata["made_with"] = made_with
    # A neutral fraction without its own redshifts has one value per channel.
    per_channel = None if "neutral_fraction_redshifts" in source.metadata else source.metadata.get("neutral_fraction")
    for candidate in (find_entry("xhi_per_channel"), find_entry("neutral_fraction"), per_channel):
        if (values := np.asarray(candidate)).shape == source.shape[2:] and values.dtype.kind == "f":
            source.neutral_fraction = values
    cosmology_record = _parse_json_object(find_entry("cosmology"))
    is_stored = "omega_m" in cosmology_record
    source.cosmology = (
        read_cosmology_record(cosmology_record, source.metadata) if is_stored else read_21cmfast_cosmology(made_with)
    )
    return source


def as_text(value: Any) -> str:
    value = np.asarray(value).item() if np.size(value) == 1 else None
    return value.decode(errors="replace") if isinstance(value, bytes) else value if isinstance(value, str) else ""


def _parse_json_object(value: Any) -> dict[str, Any]:
    """Parse `value` as a JSON object, or return {}: other programs store other types under the same names."""
    return json.loads(text) if (text := as_text(value)).startswith('{"') else {}


def get_sky_record(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the sky WCS of a FITS cube, or None if `metadata["sky"]` is absent or user-defined."""
    sky = metadata.get("sky")
    return sky if isinstance(sky, dict) and {"crpix", "cd"} <= sky.keys() else None
