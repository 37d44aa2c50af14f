"""The result of every reader: a lazily read array and the metadata in its file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from eorlab.cosmology import REST_FREQUENCY_MHZ, Cosmology
from eorlab.errors import EorlabError
from eorlab.io.safety.limits import check_shape, describe_shape, make_truncation_error
from eorlab.io.settings import LoadSettings, MissingSettings
from eorlab.lightcone.checks import normalise_rest_frequency

Index = tuple[slice | int, ...]


@dataclass
class CubeSource:
    """A lazily read cube and its metadata. None marks a value that the file does not provide."""

    format: str
    # Anything with `shape`, `dtype` and indexing by slices.
    array: Any
    # Which of the array's axes are x, y and the line of sight. Any other axis is read at its index in `fixed_indices`.
    axes: tuple[int, int, int]
    fixed_indices: dict[int, int] = field(default_factory=dict)
    decode: Callable[[np.ndarray], np.ndarray] | None = None
    # The channels that contain complete data.
    channels: slice = field(default_factory=lambda: slice(None))
    # For each channel of the file: whether the reader knows it to be corrupt, and its true neutral fraction.
    flagged: np.ndarray | None = None
    neutral_fraction: np.ndarray | None = None
    cell_size_mpc: float | None = None
    # Whether that cell size is in Mpc/h.
    per_little_h: bool = False
    pixel_rad: float | None = None
    redshifts: np.ndarray | None = None
    distances_mpc: np.ndarray | None = None
    has_distances_per_little_h: bool = False
    first_redshift: float | None = None
    box_redshift: float | None = None
    # A reader that converts frequencies to `redshifts` sets this to the value that it used.
    rest_frequency_mhz: float | None = None
    unit: str | None = None
    beam_sr: np.ndarray | float | None = None
    cosmology: Cosmology | None = None
    # The values of `LoadSettings.field` that select this field and the others.
    opened_field: str = ""
    other_fields: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The reason why each value in the file was rejected, keyed by the setting that must replace it.
    rejections: dict[str, str] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int, int]:
        nx, ny, channel_count = (self.array.shape[axis] for axis in self.axes)
        return nx, ny, channel_count

    def get_rest_frequency(self, settings: LoadSettings) -> float:
        """Return the rest frequency in MHz: that of `settings`, else the file's, else the 21-cm line's."""
        return normalise_rest_frequency(settings.rest_frequency_mhz or self.rest_frequency_mhz or REST_FREQUENCY_MHZ)


class StreamedArray:
    """A C-ordered array in a plain or compressed stream. Slices are read plane by plane, seeking only forwards."""

    def __init__(self, stream: IO[bytes], offset: int, shape: Sequence[int], dtype: Any, name: str) -> None:
        self.stream, self.offset, self.name = stream, offset, name
        self.shape, self.dtype = tuple(map(int, shape)), np.dtype(dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: Index) -> np.ndarray:
        strides = [self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        start = self.offset + sum(getattr(i, "start", i) * step for i, step in zip(index, strides, strict=True))
        (plane_count, plane_step), *inner = (
            (i.stop - i.start, step) for i, step in zip(index, strides, strict=True) if isinstance(i, slice)
        )
        shape, steps = zip(*inner, strict=True)
        span = self.dtype.itemsize + sum((length - 1) * step for length, step in inner)
        values = np.empty((plane_count, *shape), self.dtype)
        for plane in range(plane_count):
            self.stream.seek(start + plane * plane_step)
            if len(data := self.stream.read(span)) < span:
                raise make_truncation_error(self.name)
            values[plane] = np.ndarray(shape, self.dtype, data, strides=steps)
        return values


def check_cube(path: Path, shape: Sequence[int], dtype: np.dtype) -> None:
    if dtype.kind not in "fiub":
        description = "Python objects, which eorlab never unpickles" if dtype.hasobject else f"{dtype} values"
        raise EorlabError(f"{path.name} holds {description}. Save the lightcone as an array of real numbers.")
    if sum(length > 1 for length in shape) != 3 or min(shape) < 1:
        raise EorlabError(
            f"The array in {path.name} is {len(shape)}D, with shape ({describe_shape(shape)}). "
            "A lightcone is 3D, with at least 2 cells along x, y and the line of sight."
        )
    check_shape(path, shape, dtype.itemsize)


def wrap_unlabelled_array(
    path: Path, format_name: str, array: Any, settings: LoadSettings, *, reverse: bool = False
) -> CubeSource:
    """Wrap an `array` without axis labels. Set `reverse` for a Fortran-order array, whose shape is stored reversed."""
    check_cube(path, array.shape[:: -1 if reverse else 1], array.dtype)
    axes = [axis for axis, length in enumerate(array.shape) if length > 1][:: -1 if reverse else 1]
    los_axis = axes.pop(2 if settings.los_axis is None else settings.los_axis)
    source = CubeSource(format_name, array, (axes[0], axes[1], los_axis))
    # A list of redshifts identifies the axis by its length, unless another axis has the same length.
    is_list_ambiguous = settings.redshifts is not None and source.shape[2] in source.shape[:2]
    if settings.los_axis is None and (settings.z_first is not None or is_list_ambiguous):
        source.notes.append(f"The last axis of {path.name} is taken as the line of sight; `los_axis` changes that.")
    return source


def select_field(path: Path, names: Sequence[str], requested: str | None, default: str) -> str:
    """Match `requested` to `names` by path or basename. If it is None, return `default` or the only name."""
    key = (requested or default).strip("/")
    candidates = (
        [name for name in names if name == key],
        [name for name in names if name.rpartition("/")[2].casefold() == key.casefold()],
        [] if requested else names,
    )
    for matches in candidates:
        if len(matches) == 1:
            return matches[0]
    cause = f"has no field {requested!r}" if requested and not any(candidates) else "holds several fields"
    choices = ", ".join(names[:20]) + (" and more" if len(names) > 20 else "")
    raise MissingSettings(f"{path.name} {cause}. Choose from {choices}.", "Name one with `field`.", ["field"], names)
