"""The record that eorlab stores in a FITS export. The header overrides it where another program changed the cube."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from eorlab.cosmology import Cosmology, compute_bin_edges, compute_redshift
from eorlab.io.cube_attributes import build_cube_attributes, get_sky_record
from eorlab.io.formats.fits.channel_checksums import VERIFY_KEYWORD, describe_channels, has_modified_values
from eorlab.io.source import CubeSource
from eorlab.io.stale_metadata import drop_redshift_records, invalidate_observation
from eorlab.io.stored_cosmology import read_cosmology_record
from eorlab.lightcone import Lightcone
from eorlab.provenance import to_json
from eorlab.version import __version__

# The name of the record's extension, and the header keyword that marks an export.
RECORD_NAME = "EORLAB"
# The extension that lists the frequencies of channels that are not evenly spaced in frequency.
FREQUENCY_TABLE = "WCS-TAB"
COSMOLOGY_KEYWORDS = {"h": "LITTLEH", "omega_m": "OMEGAM", "omega_b": "OMEGAB", "sigma_8": "SIGMA8", "n_s": "NS"}
# Relative tolerance for a value that another program has read from the header and written again.
HEADER_TOLERANCE = 1e-6
# A channel matches an exported one if their redshifts agree to this fraction of the channel spacing.
CHANNEL_TOLERANCE = 0.01


def create_record(lightcone: Lightcone, image: fits.PrimaryHDU) -> fits.BinTableHDU:
    """Add eorlab's keywords to the header of `image`, which must have its WCS, and return the record's extension."""
    header = image.header
    header[RECORD_NAME] = (__version__, "version of eorlab")
    header[VERIFY_KEYWORD] = (True, "delete this keyword after editing values")
    if not lightcone.cosmology.assumed:
        header.update({keyword: getattr(lightcone.cosmology, name) for name, keyword in COSMOLOGY_KEYWORDS.items()})
    exported = {
        "sky_shape": lightcone.shape[:2],
        "pixel_rad": np.radians(np.hypot(*(header[f"CDELT{row}"] * header[f"PC{row}_1"] for row in (1, 2)))),
        "redshifts": lightcone.redshifts,
        **describe_channels(image.data[::-1]),
    }
    content = np.frombuffer(to_json(build_cube_attributes(lightcone) | {"exported": exported}).encode(), np.uint8)
    return fits.BinTableHDU.from_columns(
        [fits.Column("RECORD", f"{content.size}B", array=content[None])], name=RECORD_NAME
    )


def apply_record(path: Path, source: CubeSource, header: fits.Header, tables: fits.HDUList) -> None:
    """Add the parts of the record that still apply to `source`, which has been populated from the WCS."""
    if RECORD_NAME not in tables:
        source.cosmology = _apply_cosmology_keywords(Cosmology(assumed=True), header)
        source.notes.append(
            f"{path.name} has lost its {RECORD_NAME} extension, so it has no record of how it was made."
        )
        return
    record = json.loads(tables[RECORD_NAME].data["RECORD"][0].tobytes())
    metadata, exported = json.loads(record["metadata"]), record.get("exported")
    recorded_cosmology = read_cosmology_record(json.loads(record["cosmology"]), metadata)
    source.cosmology = _apply_cosmology_keywords(recorded_cosmology, header)
    header_sky, source.metadata = source.metadata.pop("sky", None), metadata | source.metadata

    is_relabelled = is_modified = False
    if exported and source.redshifts is not None:
        indices = _match_channels(source.redshifts, np.array(exported["redshifts"]))
        is_relabelled = indices is None and not _is_rebinned_band(source.redshifts, np.array(exported["redshifts"]))
        is_same_layout = source.axes == (2, 1, 0) and list(source.shape[:2]) == exported["sky_shape"]
        is_modified = (
            indices is None
            or not is_same_layout
            or has_modified_values(path, source, exported, indices, verify=bool(header.get(VERIFY_KEYWORD)))
        )
    is_relabelled |= str(source.cosmology) != str(recorded_cosmology)
    if is_relabelled:
        drop_redshift_records(source.metadata)
    if is_relabelled or is_modified:
        source.notes += invalidate_observation(source.metadata, f"another program changed {path.name}")

    if source.pixel_rad is None:
        # The WCS now gives lengths, or no pixel size at all.
        source.metadata = {key: value for key, value in source.metadata.items() if key not in ("sky", "pixel_rad")}
        return
    scale = source.pixel_rad / _get_exported_pixel_rad(record, metadata, recorded_cosmology, source, tables)
    is_rescaled = abs(scale - 1) > HEADER_TOLERANCE
    source.cell_size_mpc = record["cell_size_mpc"] * (scale if is_rescaled else 1)
    if is_relabelled and source.redshifts is not None:
        source.cell_size_mpc = source.pixel_rad * source.cosmology.distance_at_mean_frequency(source.redshifts)
    if is_rescaled and "pixel_rad" in metadata:
        source.metadata["pixel_rad"] *= scale
    if header_sky and not _is_same_sky(header_sky, get_sky_record(metadata), source):
        source.metadata["sky"] = header_sky


def get_default_sky(sky_shape: tuple[int, ...], pixel_deg: float) -> dict[str, Any]:
    """Return the sky WCS with which a lightcone without sky coordinates is exported."""
    return {
        "ctype": ["RA---SIN", "DEC--SIN"],
        "crval": [0.0, -30.0],
        "crpix": [cell_count // 2 + 1.0 for cell_count in sky_shape],
        "cd": np.diag([-pixel_deg, pixel_deg]),
        "frame": {"RADESYS": "ICRS"},
    }


def _apply_cosmology_keywords(cosmology: Cosmology, header: fits.Header) -> Cosmology:
    values = {name: float(header[keyword]) for name, keyword in COSMOLOGY_KEYWORDS.items() if keyword in header}
    changes: dict[str, Any] = {
        name: value
        for name, value in values.items()
        if not np.isclose(value, getattr(cosmology, name), HEADER_TOLERANCE, 0)
    }
    return replace(cosmology, assumed=False, **changes) if values else cosmology


def _match_channels(redshifts: np.ndarray, exported: np.ndarray) -> np.ndarray | None:
    """Return each channel's index among the increasing `exported` redshifts, or None unless all have a match."""
    indices = np.interp(redshifts, exported, np.arange(len(exported))).round().astype(int)
    is_matched = abs(redshifts - exported[indices]) <= CHANNEL_TOLERANCE * np.gradient(exported)[indices]
    return indices if is_matched.all() else None


def _is_rebinned_band(redshifts: np.ndarray, exported: np.ndarray) -> bool:
    """Return whether `redshifts` resample the `exported` band, as opposed to relabelling the same planes."""
    low, high = compute_bin_edges(exported)[[0, -1]]
    return len(redshifts) != len(exported) and bool(low <= redshifts.min() and redshifts.max() <= high)


def _get_exported_pixel_rad(
    record: Mapping[str, Any],
    metadata: Mapping[str, Any],
    cosmology: Cosmology,
    source: CubeSource,
    tables: fits.HDUList,
) -> float:
    if "exported" in record:
        return float(record["exported"]["pixel_rad"])
    # eorlab 0.3.1 and earlier recorded no angle, unless the cube came from FITS. They derived it from the whole band,
    # which is that of the frequency table or of the history if that gives an integer rebinning factor.
    if sky := get_sky_record(metadata):
        return float(np.radians(np.hypot(*np.array(sky["cd"]))[0]))
    assert source.pixel_rad is not None
    bands = [np.array(metadata["neutral_fraction_redshifts"])] if "neutral_fraction_redshifts" in metadata else []
    if FREQUENCY_TABLE in tables:
        bands.append(compute_redshift(tables[FREQUENCY_TABLE].data["FREQUENCY"].ravel() / 1e6))
    for band in bands:
        pixel_rad = record["cell_size_mpc"] / cosmology.distance_at_mean_frequency(band)
        factor = max(source.pixel_rad / pixel_rad, pixel_rad / source.pixel_rad)
        if np.isclose(factor, round(factor), HEADER_TOLERANCE, 0):
            return float(pixel_rad)
    if source.redshifts is None:
        return source.pixel_rad
    return float(record["cell_size_mpc"] / cosmology.distance_at_mean_frequency(source.redshifts))


def _is_same_sky(header_sky: Mapping[str, Any], recorded_sky: Mapping[str, Any] | None, source: CubeSource) -> bool:
    expected = recorded_sky or get_default_sky(source.shape[:2], np.degrees(source.pixel_rad or 0))
    return list(header_sky["ctype"]) == list(expected["ctype"]) and all(
        np.allclose(header_sky[key], expected[key], 1e-9, 1e-12) for key in ("crval", "crpix", "cd")
    )
