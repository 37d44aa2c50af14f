"""Read the parameters that 21cmFAST 3 and 4 store with a lightcone or a coeval box."""

import posixpath
from pathlib import Path
from typing import Any

import numpy as np

from eorlab.errors import EorlabError
from eorlab.io.cube_attributes import CUBE_NAME, as_text
from eorlab.io.safety.hdf5_links import HDF5Contents, get_uncompressed_bytes
from eorlab.io.safety.limits import check_expansion
from eorlab.io.source import CubeSource
from eorlab.io.stored_cosmology import read_21cmfast_cosmology
from eorlab.lightcone import history_record

# Version 4 saves a size only if the user set one.
DEFAULT_CELL_MPC = 1.5
_GRID_GROUPS = ("InputParameters/simulation_options", "InputParameters/user_params", "user_params")
_COSMOLOGY_GROUPS = ("InputParameters/cosmo_params", "cosmo_params")
_COSMOLOGY_TABLE_GROUPS = ("InputParameters/cosmo_tables",)
_NEUTRAL_FRACTIONS = ("neutral_fraction", "xH_box")


def is_21cmfast(contents: HDF5Contents, field: str) -> bool:
    """Return whether the dataset `field` has 21cmFAST grid parameters."""
    return "HII_DIM" in _find_parameters(contents, field, _GRID_GROUPS)


def apply_21cmfast_parameters(path: Path, source: CubeSource, contents: HDF5Contents, field: str) -> CubeSource:
    """Populate `source` from the 21cmFAST parameters of the dataset `field`."""
    root, name = contents.get_attributes(""), posixpath.basename(field)
    version = as_text(
        root.get("__version__", root.get("version", contents.find_nearest_entry(field, "21cmFAST-version")))
    )
    source.format = f"21cmFAST {version}".strip()
    source.cell_size_mpc = _compute_cell_size(_find_parameters(contents, field, _GRID_GROUPS), name, source)
    source.unit = "mK" if name.startswith(CUBE_NAME) else ""
    source.cosmology = read_21cmfast_cosmology(
        _find_parameters(contents, field, _COSMOLOGY_GROUPS), _find_parameters(contents, field, _COSMOLOGY_TABLE_GROUPS)
    )
    source.metadata = {"made_with": {"code": source.format, "field": name}}
    if not field.startswith("lightcones/"):
        redshift = contents.find_nearest_entry(field, "redshift")
        source.box_redshift = None if redshift is None else float(redshift)
    else:
        source.distances_mpc = contents.find_nearest_entry(field, "lightcone_distances")
        if source.distances_mpc is None:
            source.distances_mpc = contents.find_nearest_entry(field, "distances")
        source.first_redshift = root.get("redshift")
        _select_completed_slices(path, source, root)
        source.metadata |= _read_node_neutral_fractions(contents, field)
    if "neutral_fraction" not in source.metadata:
        source.neutral_fraction = _average_neutral_fraction(path, contents, source)
    return source


def _find_parameters(contents: HDF5Contents, field: str, groups: tuple[str, ...]) -> Any:
    """Return the attributes of the first of `groups` nearest to `field`. Coeval files have one set per box."""
    location = field
    while location:
        location = posixpath.dirname(location)
        for group in groups:
            if attributes := contents.get_attributes(posixpath.join(location, group)):
                return attributes
    return {}


def _compute_cell_size(grid: Any, name: str, source: CubeSource) -> float:
    # An unset parameter is absent, or is the string "none".
    box, cell = (None if as_text(value := grid.get(key)) else value for key in ("BOX_LEN", "LOWRES_CELL_SIZE_MPC"))
    cell_count = int(grid["HII_DIM"])
    side = cell_count * float(cell or DEFAULT_CELL_MPC) if box is None else float(box)
    return side / (source.shape[0] if name.startswith("hires") else cell_count)


def _select_completed_slices(path: Path, source: CubeSource, root: Any) -> None:
    """Exclude buffer and incomplete slices. A checkpoint fills from high redshift, with zeros in the remainder."""
    channel_count = source.shape[2]
    near, far = (max(int(root.get(f"{end}_buffer_pixels", 0)), 0) for end in ("lowz", "highz"))
    unfilled = int(root.get("last_completed_lcidx", 0))
    if _is_incomplete_version_3(root) or (unfilled < 0 and not source.array[..., -1 - far].any()):
        filled = np.flatnonzero(sum(source.array[x].any(0) for x in range(source.array.shape[0])))
        if not filled.size:
            raise EorlabError(f"{path.name} is the checkpoint of a run that has made no slice yet. Let the run finish.")
        unfilled = int(filled[0])
    if unfilled > near and not source.array[..., near].any():
        source.notes.append(f"{path.name} is from an unfinished run, so its first {unfilled} slices are left out.")
        near = unfilled
    source.channels = slice(near, max(channel_count - far, 0))


def _is_incomplete_version_3(root: Any) -> bool:
    return "current_index" in root and root.get("current_redshift", np.inf) > root.get("redshift", 0) + 1e-6


def _read_node_neutral_fractions(contents: HDF5Contents, field: str) -> dict[str, Any]:
    """Return metadata with the box-averaged neutral fraction at each completed node redshift."""
    root = contents.get_attributes("")
    redshifts = contents.find_nearest_entry(field, "node_redshifts")
    redshifts = contents.read_small_dataset("InputParameters/node_redshifts") if redshifts is None else redshifts
    recorded = (contents.read_small_dataset(f"global_quantities/{name}") for name in _NEUTRAL_FRACTIONS)
    fractions = np.asarray(next((values for values in recorded if values is not None), None))
    # A version 3 checkpoint does not update these values.
    if fractions.ndim != 1 or fractions.shape != np.shape(redshifts) or _is_incomplete_version_3(root):
        return {}
    last_node = int(root.get("last_completed_node", -1))
    is_completed = (np.arange(len(redshifts)) <= last_node) | (fractions > 0) | (last_node < 0)
    return history_record(redshifts[is_completed], fractions[is_completed])


def _average_neutral_fraction(path: Path, contents: HDF5Contents, source: CubeSource) -> np.ndarray | None:
    cubes = [
        dataset
        for name, dataset in contents.datasets.items()
        if posixpath.basename(name) in _NEUTRAL_FRACTIONS and dataset.shape == source.array.shape
    ]
    if len(cubes) != 1 or source.axes != (0, 1, 2) or cubes[0].ndim != 3:
        return None
    check_expansion(path, get_uncompressed_bytes(cubes[0]))
    return np.mean([cubes[0][x].mean(0, float) for x in range(source.shape[0])], 0)
