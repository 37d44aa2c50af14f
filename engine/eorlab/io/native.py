"""eorlab's native HDF5 lightcone format."""

import io

import h5py
import numpy as np

from eorlab.errors import EorlabError
from eorlab.io.checksums import compute_row_checksums, write_with_trailer
from eorlab.io.cube_attributes import CUBE_NAME, build_cube_attributes
from eorlab.io.source import Index
from eorlab.io.storage import PathLike, StoredFormat, write_atomically
from eorlab.lightcone import Lightcone
from eorlab.runtime.memory import require_memory

LIGHTCONE = StoredFormat("lightcone", 1)
CHECKSUM_DATASET = "checksums"


def save(cone: Lightcone, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a lightcone in eorlab's native HDF5 format, with checksums of its values.

    Parameters
    ----------
    cone
        The lightcone. Its cosmology and metadata are saved too.
    path
        Usually ends in .h5; for FITS or NumPy files use `export`. The write is atomic.
    overwrite
        Replace an existing file.

    Examples
    --------
    >>> eorlab.save(eorlab.Lightcone.from_box(np.ones((4, 4, 4)), 2.0, 8.0), "cone.h5")
    >>> eorlab.load("cone.h5").cell_size_mpc
    2.0
    """
    if str(path).lower().endswith((".fits", ".fits.gz", ".npz", ".npy")):
        raise EorlabError(
            f"`eorlab.save` writes HDF5, but {path} has another format's suffix. Use .h5 or `eorlab.export`."
        )
    require_memory(cone.brightness_temp.nbytes, f"Saving {cone.name}", "Crop or downsample it, or export it to .npz.")
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        # Built in memory, because HDF5 does not recover from a write that fails on a full disk.
        # The 1.8 layout has checksums, so a corrupt header is detected.
        image = io.BytesIO()
        with h5py.File(image, "w", libver="v108") as file:
            dataset = file.create_dataset(CUBE_NAME, data=cone.brightness_temp)
            dataset.attrs["units"], offset = "mK", dataset.id.get_offset()
            file.create_dataset("redshifts", data=cone.redshifts).attrs["units"] = "1"
            file.create_dataset(CHECKSUM_DATASET, data=compute_row_checksums(cone.brightness_temp))
            file.attrs.update(LIGHTCONE.get_format_attributes() | build_cube_attributes(cone))
        write_with_trailer(
            temporary_path, image.getbuffer(), excluded=range(offset, offset + cone.brightness_temp.nbytes)
        )


class ChecksummedCube:
    """An HDF5 dataset that verifies each slice against its stored row checksums."""

    def __init__(self, cube: h5py.Dataset, checksums: h5py.Dataset, name: str) -> None:
        self._cube, self._checksums, self._name = cube, checksums, name
        self.shape, self.dtype, self.chunks = cube.shape, cube.dtype, cube.chunks

    def __getitem__(self, index: Index) -> np.ndarray:
        x, y, channels = index
        values = self._cube[x, :, channels]
        if not np.array_equal(compute_row_checksums(values), self._checksums[x, channels]):
            raise EorlabError(
                f"{self._name} is damaged: its values are not those that were saved. Copy it again or, "
                f"if you changed them yourself, delete its dataset {CHECKSUM_DATASET!r}."
            )
        return values[:, y]
