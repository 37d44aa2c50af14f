"""Summarise a lightcone file as JSON-serialisable values."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from eorlab.cosmology import compute_frequency
from eorlab.io.load import open_selection
from eorlab.io.settings import LoadSettings
from eorlab.io.storage import PathLike
from eorlab.lightcone import Lightcone

# A larger cube is described from its header alone.
MAX_SUMMARISED_CELLS = 2**26


def summarise_file(path: PathLike, **options: Any) -> dict[str, Any]:
    """Return the grid, cosmology, notes and value statistics of the lightcone that `load(path, **options)` returns."""
    with open_selection(path, LoadSettings(**options)) as selection:
        redshifts, notes = selection.redshifts, list(selection.notes)
        depth = np.diff(selection.cosmology.distance(redshifts)).mean()
        values = {}
        if math.prod(selection.shape) <= MAX_SUMMARISED_CELLS:
            lightcone = selection.to_lightcone()
            values = _summarise_values(lightcone)
            notes += filter(None, [lightcone.flag_summary, lightcone.fault])
        else:
            notes.append("The values of so large a cube are not read. Crop it (`crop`) to see their statistics.")
        return {
            "name": selection.name,
            "format": selection.source.format,
            "shape": list(selection.shape),
            "cell_size_mpc": selection.cell_size_mpc,
            "channel_depth_mpc": float(depth),
            "z_first": float(redshifts[0]),
            "z_last": float(redshifts[-1]),
            "frequency_range_mhz": compute_frequency(redshifts[[-1, 0]], selection.rest_frequency_mhz).tolist(),
            "rest_frequency_mhz": selection.rest_frequency_mhz,
            "cosmology": asdict(selection.cosmology),
            "unit": "mK",
            **values,
            "other_fields": selection.source.other_fields,
            "metadata": selection.metadata,
            "notes": notes,
        }


def _summarise_values(lightcone: Lightcone) -> dict[str, Any]:
    """Return voxel counts, and the moments of the voxels that are not flagged, NaN or corrupt."""
    cube = lightcone.brightness_temp[..., ~lightcone.flagged] if lightcone.flagged.any() else lightcone.brightness_temp
    valid = cube[abs(cube) <= lightcone.brightness_limit_mk] if lightcone.fault else cube
    counts: dict[str, Any] = {
        "nan_voxels": int(np.isnan(lightcone.brightness_temp).sum()),
        "flagged_channels": np.flatnonzero(lightcone.flagged).tolist(),
        "zero_fraction": np.count_nonzero(cube == 0) / max(cube.size, 1),
    }
    if lightcone.neutral_fraction is not None:
        counts["neutral_fraction_range"] = lightcone.neutral_fraction[[0, -1]].tolist()
    if not valid.size:
        return counts
    moments = {"mean": valid.mean(dtype=float), "std": valid.std(dtype=float), "min": valid.min(), "max": valid.max()}
    return counts | {name: float(value) for name, value in moments.items()}
