"""List the contents of an HDF5 file. External links and datasets are listed by name and never opened."""

import math
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from eorlab.errors import EorlabError
from eorlab.io.safety.limits import MAX_METADATA_BYTES, check_expansion, make_truncation_error
from eorlab.io.safety.locking import FLOCK_UNSUPPORTED_ERRNOS


@dataclass(frozen=True)
class HDF5Contents:
    # By path, with "" for the root.
    groups: dict[str, h5py.Group]
    datasets: dict[str, h5py.Dataset]
    external_names: list[str]

    def get_attributes(self, name: str) -> Any:
        node = self.groups.get(name, self.datasets.get(name))
        return {} if node is None else node.attrs

    def read_small_dataset(self, name: str) -> Any:
        """Return the values of the dataset `name`, or None if it is absent or exceeds `MAX_METADATA_BYTES`."""
        dataset = self.datasets.get(name)
        return None if dataset is None or get_uncompressed_bytes(dataset) > MAX_METADATA_BYTES else dataset[()]

    def find_nearest_entry(self, field: str, name: str) -> Any:
        """Return the attribute or small dataset `name` from the dataset `field` or its nearest ancestor group."""
        location = field
        while True:
            if name in self.get_attributes(location):
                return self.get_attributes(location)[name]
            if (values := self.read_small_dataset(posixpath.join(location, name))) is not None or not location:
                return values
            location = posixpath.dirname(location)


def open_file(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except BlockingIOError:
        raise EorlabError(f"Another program is writing {path.name}. Wait for it to finish, or close it.") from None
    except OSError as error:
        if error.errno in FLOCK_UNSUPPORTED_ERRNOS:
            return h5py.File(path, "r", locking=False)
        if "truncated" in str(error):
            raise make_truncation_error(path.name) from None
        raise


def list_contents(file: h5py.File) -> HDF5Contents:
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    contents = HDF5Contents(
        {"": file}, {}, [name for name, link in links.items() if isinstance(link, h5py.ExternalLink)]
    )
    for name, link in links.items():
        # Resolve soft links here, because HDF5 would follow one whose path contains an external link.
        is_soft_link = isinstance(link, h5py.SoftLink)
        target = (
            posixpath.normpath(posixpath.join("/", posixpath.dirname(name), link.path))[1:] if is_soft_link else name
        )
        if not isinstance(links.get(target), h5py.HardLink):
            continue
        node = file[target]
        if isinstance(node, h5py.Group):
            contents.groups[name] = node
        elif isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
            contents.external_names.append(name)
        elif isinstance(node, h5py.Dataset) and node.shape is not None:
            contents.datasets[name] = node
    return contents


def get_uncompressed_bytes(dataset: h5py.Dataset) -> int:
    """Return the bytes needed to read `dataset`. A chunk is decompressed in full, and may exceed its dataset."""
    return max(math.prod(dataset.shape), math.prod(dataset.chunks or ())) * dataset.dtype.itemsize


def create_external_data_error(path: Path, name: str) -> EorlabError:
    return EorlabError(
        f"{path.name} stores {name!r} in another file, and eorlab does not follow external links. "
        "Open the file that holds the data."
    )


def check_self_contained(path: Path) -> None:
    """Reject external data and excessive sizes in `path`, before a library that checks neither reads the file."""
    with open_file(path) as file:
        contents = list_contents(file)
        if contents.external_names:
            raise create_external_data_error(path, contents.external_names[0])
        check_expansion(path, sum(map(get_uncompressed_bytes, contents.datasets.values())))
