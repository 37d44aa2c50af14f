"""Read HDF5 files: eorlab's, 21cmFAST's, or any dataset by name."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eorlab.errors import EorlabError
from eorlab.io.checksums import verify_trailer
from eorlab.io.cube_attributes import CUBE_NAME, apply_cube_attributes
from eorlab.io.formats.py21cmfast import apply_21cmfast_parameters, is_21cmfast
from eorlab.io.native import CHECKSUM_DATASET, LIGHTCONE, ChecksummedCube
from eorlab.io.safety.hdf5_links import (
    HDF5Contents,
    create_external_data_error,
    get_uncompressed_bytes,
    list_contents,
    open_file,
)
from eorlab.io.safety.limits import check_expansion
from eorlab.io.settings import LoadSettings, MissingSettings
from eorlab.io.source import CubeSource, select_field, wrap_unlabelled_array


@contextmanager
def open_hdf5(path: Path, settings: LoadSettings) -> Iterator[CubeSource]:
    verify_trailer(path)
    with open_file(path) as file:
        contents = list_contents(file)
        is_native = "eorlab_format" in file.attrs or ("format_version" in file.attrs and CUBE_NAME in contents.datasets)
        if is_native:
            LIGHTCONE.check(file.attrs, path)
        cubes = [name for name, dataset in contents.datasets.items() if dataset.ndim >= 3]
        field = _select_dataset(path, contents, cubes, settings.field)
        dataset = contents.datasets[field]
        source = wrap_unlabelled_array(path, "eorlab" if is_native else "HDF5", dataset, settings)
        check_expansion(path, get_uncompressed_bytes(dataset))
        if not dataset.id.get_storage_size():
            raise EorlabError(f"The dataset {field!r} in {path.name} has no stored data. Write the file again.")
        if is_native and field == CUBE_NAME and dataset.ndim == 3 and CHECKSUM_DATASET in contents.datasets:
            source.array = ChecksummedCube(dataset, contents.datasets[CHECKSUM_DATASET], path.name)
        names = {name: _get_short_name(name, cubes) for name in cubes}
        source.opened_field, source.other_fields = names.pop(field, field), list(names.values())
        if is_21cmfast(contents, field):
            if not settings.field and not posixpath.basename(field).startswith(CUBE_NAME):
                cause = f"{path.name} holds no brightness temperature, only {source.opened_field}."
                raise MissingSettings(cause, "To open that, name it with `field`.", ["field"], [source.opened_field])
            yield apply_21cmfast_parameters(path, source, contents, field)
        else:
            yield apply_cube_attributes(source, field, lambda name: contents.find_nearest_entry(field, name), settings)


def _select_dataset(path: Path, contents: HDF5Contents, cubes: list[str], requested: str | None) -> str:
    key = (requested or CUBE_NAME).strip("/")
    if requested and key in contents.datasets and (key in cubes or key not in map(posixpath.basename, cubes)):
        return key
    external = [name for name in contents.external_names if not cubes or key in (name, posixpath.basename(name))]
    if external:
        raise create_external_data_error(path, external[0])
    if cubes:
        return select_field(path, cubes, requested, CUBE_NAME)
    if "lightcones" in contents.groups and f"lightcones/{CUBE_NAME}" in contents.datasets:
        raise EorlabError(f"{path.name} is an angular lightcone, a list of sight lines. Create a rectilinear one.")
    if not contents.datasets:
        raise EorlabError(f"{path.name} is an HDF5 file with no datasets. Check the path.")
    return max(contents.datasets, key=lambda name: contents.datasets[name].size)


def _get_short_name(name: str, cubes: list[str]) -> str:
    """Return the basename of `name` if it is unique among `cubes`, or else `name`."""
    basename = posixpath.basename(name)
    return basename if sum(posixpath.basename(cube).casefold() == basename.casefold() for cube in cubes) == 1 else name
