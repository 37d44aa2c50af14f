"""Named results on disk: one netCDF-4 (HDF5) file with a group for each xarray Dataset."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from eorlab.errors import EorlabError
from eorlab.io.checksums import verify_trailer, write_with_trailer
from eorlab.io.native import LIGHTCONE
from eorlab.io.safety.hdf5_links import check_self_contained
from eorlab.io.storage import PathLike, StoredFormat, validate_input_file, write_atomically

STATISTICS = StoredFormat("statistics", 1)
# The latest format version of each result kind. The writers are in higher layers, so a test keeps this in sync.
RESULT_VERSIONS = {
    "statistics": 1,
    "validation": 1,
    "campaign": 1,
    "campaign part": 1,
    "emulator": 1,
    "training checkpoint": 2,
    "chain": 1,
    "chain checkpoint": 1,
    "forecast": 1,
    "mock summaries": 1,
    "estimator": 1,
    "recovery": 1,
    "band-power emulator": 1,
    "recovery network": 4,
}


def save_results(
    path: PathLike,
    results: Mapping[str, xr.Dataset],
    stored_as: StoredFormat = STATISTICS,
    *,
    attributes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    tree = xr.DataTree.from_dict(
        {"/": xr.Dataset(attrs={**(attributes or {}), **stored_as.get_format_attributes()}), **results}
    )
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        # Built in memory, because HDF5 does not recover from a write that fails on a full disk.
        write_with_trailer(temporary_path, tree.to_netcdf(engine="h5netcdf"))


def load_results(path: PathLike, stored_as: StoredFormat | None = None) -> xr.DataTree:
    """Read any eorlab result file into memory, such as statistics, a validation, a forecast or a chain.

    Parameters
    ----------
    path
        An .h5 or .nc file that eorlab wrote.
    stored_as
        The expected kind and latest version. By default, any kind in a supported version is returned as stored.

    Returns
    -------
    xarray.DataTree
        A group for each result. ``attrs["eorlab_format"]`` names the file's kind.

    Examples
    --------
    >>> from eorlab_assets import ASSETS
    >>> list(eorlab.load_results(ASSETS / "forecast.h5"))
    ['forecast']
    """
    path = validate_input_file(path)
    try:
        verify_trailer(path)
        check_self_contained(path)
        # HDF5 takes no lock on a stream, so this works on file systems without flock.
        with path.open("rb") as stream, xr.open_datatree(stream, engine="h5netcdf", phony_dims="sort") as tree:
            kind = tree.attrs.get("eorlab_format", STATISTICS.kind)
            if stored_as is None and kind == LIGHTCONE.kind:
                raise EorlabError(f"{path} is a lightcone, and holds no results. Open it with eorlab.load.")
            if stored_as is None and kind not in RESULT_VERSIONS:
                raise EorlabError(f"{path} is an eorlab {kind} file, which this version cannot read. Upgrade eorlab.")
            (stored_as or StoredFormat(kind, RESULT_VERSIONS[kind])).check(tree.attrs, path)
            return tree.load()
    except EorlabError, MemoryError:
        raise
    except Exception as error:
        expected_kind = stored_as.kind if stored_as else "results"
        raise EorlabError(f"{path} is damaged or is not an eorlab {expected_kind} file. Create it again.") from error
