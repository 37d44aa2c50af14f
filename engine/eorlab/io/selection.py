"""The requested region of a file, read in slabs and downsampled during the read."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from eorlab.errors import EorlabError
from eorlab.io.beam_record import build_beam_record
from eorlab.io.cube_attributes import get_sky_record
from eorlab.io.flag_probe import FlagProbe
from eorlab.io.grid import Grid, resolve_grid
from eorlab.io.safety.limits import MAX_LOADED_CELLS, describe_shape
from eorlab.io.settings import LoadSettings
from eorlab.io.source import CubeSource
from eorlab.io.stale_metadata import drop_redshift_records, invalidate_observation
from eorlab.io.units import get_conversion_factor
from eorlab.lightcone import Lightcone, history_record
from eorlab.lightcone.checks import select_channels
from eorlab.lightcone.diagnostics import (
    MAX_PIXEL_SCALE_ERROR,
    MAX_SOURCE_BRIGHTNESS_MK,
    compute_brightness_limit,
    compute_pixel_scale_error,
)
from eorlab.runtime.memory import require_memory
from eorlab.runtime.steps import Progress

SLAB_CELLS = 1 << 20
# A slab is in memory up to three times: as read, as float32, and during averaging.
SLAB_BYTES_PER_CELL = 20
# A larger relative error of the cell size across an image's band is reported in the notes.
MIN_REPORTED_SCALE_ERROR = 0.01
REDUCE_SIZE_HINT = "Select a redshift range (`z_range`), crop the sky (`crop`) or downsample (`downsample`)."


class Selection:
    """A lightcone's shape, grid and metadata, resolved on construction. `read` loads the values."""

    def __init__(self, path: Path, source: CubeSource, settings: LoadSettings) -> None:
        self.name, self.source, self.fill = path.name, source, settings.fill
        grid = resolve_grid(path, source, settings)
        self.cosmology, self.notes = grid.cosmology, source.notes + grid.notes
        self.rest_frequency_mhz = grid.rest_frequency_mhz
        self._factors = (settings.downsample, settings.downsample, settings.downsample_los or settings.downsample)
        self._is_descending = bool(grid.redshifts[0] > grid.redshifts[-1])
        channels = range(source.shape[2])[source.channels]
        if settings.z_range and channels:
            channels = channels[select_channels(grid.redshifts[source.channels], *settings.z_range)]
        self._ranges = self._trim_to_blocks([*_compute_crop_ranges(source.shape, settings), channels])
        self.shape = tuple(len(span) // factor for span, factor in zip(self._ranges, self._factors, strict=True))
        self._scale = grid.mk_per_unit.astype(np.float32)

        self._file_redshifts = grid.redshifts
        redshifts = grid.redshifts[self._ranges[2]]
        if self._factors[2] > 1:
            distances = self.cosmology.distance(redshifts).reshape(-1, self._factors[2])
            redshifts = self.cosmology.redshift_at(distances.mean(1))
        self.redshifts = np.sort(redshifts)
        self.metadata = self._build_metadata(settings)
        if grid.beam_sr is not None:
            self.metadata |= build_beam_record(grid.redshifts, grid.beam_sr)
        self.cell_size_mpc = self._compute_cell_size(grid, settings)
        if source.other_fields:
            other_fields = ", ".join(source.other_fields[:20])
            self.notes.append(
                f"This is {source.opened_field}. {self.name} also holds {other_fields}; choose with `field`."
            )
        self._cube: np.ndarray | None = None

    def read(self) -> Iterator[Progress]:
        """Read the values in slabs along the file's slowest-varying axis, and yield progress after each."""
        outer_axis = int(np.argmin(self.source.axes))
        plane_cells = math.prod(map(len, self._ranges)) // len(self._ranges[outer_axis])
        # A compressed chunk is decompressed in full, so a slab is at least one chunk thick.
        chunks = getattr(self.source.array, "chunks", None)
        thickness = max(SLAB_CELLS // plane_cells, chunks[self.source.axes[outer_axis]] if chunks else 1)
        block_count = min(max(thickness // self._factors[outer_axis], 1), self.shape[outer_axis])
        if (cell_count := math.prod(self.shape)) > MAX_LOADED_CELLS:
            raise EorlabError(
                f"{self.name} would give {cell_count:.2g} cells, "
                f"and the limit is {MAX_LOADED_CELLS:.2g}. {REDUCE_SIZE_HINT}"
            )
        slab_bytes = SLAB_BYTES_PER_CELL * plane_cells * block_count * self._factors[outer_axis]
        require_memory(
            4 * cell_count + slab_bytes, f"Loading {describe_shape(self.shape)} cells of {self.name}", REDUCE_SIZE_HINT
        )

        cube = np.empty(self.shape, np.float32)
        in_file_order = cube[..., ::-1] if self._is_descending else cube
        probe = FlagProbe(self._ranges) if self.fill is not None or max(self._factors) > 1 else None

        def read_slabs(limit_mk: float) -> Iterator[Progress]:
            for start in range(0, self.shape[outer_axis], block_count):
                ranges, factor = list(self._ranges), self._factors[outer_axis]
                ranges[outer_axis] = ranges[outer_axis][start * factor : (start + block_count) * factor]
                slab = self._read_slab(ranges, probe, limit_mk)
                in_file_order[(*[slice(None)] * outer_axis, slice(start, start + block_count))] = slab
                yield Progress(min(start + block_count, self.shape[outer_axis]), self.shape[outer_axis])

        yield from read_slabs(MAX_SOURCE_BRIGHTNESS_MK)
        # The limit depends on every channel, so a file with corrupt values below the maximum is read twice.
        if probe and probe.channel_peaks.max() > (limit_mk := compute_brightness_limit(probe.channel_peaks)):
            yield from read_slabs(limit_mk)
        in_file_order[..., self._find_flagged_blocks(probe)] = np.nan
        cube.flags.writeable = False
        self._cube = cube

    def read_channel(self, channel: int) -> np.ndarray:
        """Read one plane in mK, over (x, y). `channel` counts in order of increasing redshift."""
        first = (self.shape[2] - 1 - channel if self._is_descending else channel) * self._factors[2]
        return self._read_slab([*self._ranges[:2], self._ranges[2][first : first + self._factors[2]]], None, np.inf)[
            ..., 0
        ]

    def to_lightcone(self) -> Lightcone:
        if self._cube is None:
            list(self.read())
        assert self._cube is not None
        return Lightcone(
            self._cube,
            self.cell_size_mpc,
            self.redshifts,
            cosmology=self.cosmology,
            name=self.name,
            metadata=self.metadata,
            notes=tuple(self.notes),
            rest_frequency_mhz=self.rest_frequency_mhz,
        )

    def _find_flagged_blocks(self, probe: FlagProbe | None) -> np.ndarray:
        """Return a mask of the output channels that include a flagged input channel, whether averaged or filled."""
        channels = self._ranges[2]
        flagged = np.zeros(len(channels), bool) if self.source.flagged is None else self.source.flagged[channels]
        if probe:
            flagged = flagged | probe.find_flagged(self._file_redshifts[channels], self.metadata, self.fill is not None)
        return flagged.reshape(-1, self._factors[2]).any(1)

    def _read_slab(self, ranges: list[range], probe: FlagProbe | None, limit_mk: float) -> np.ndarray:
        source = self.source
        slices = {axis: slice(span.start, span.stop) for axis, span in zip(source.axes, ranges, strict=True)}
        values = source.array[
            tuple(slices.get(axis, source.fixed_indices.get(axis, 0)) for axis in range(len(source.array.shape)))
        ]
        values = (source.decode(values) if source.decode else values).astype(np.float32, copy=False)
        values = values.transpose(np.argsort(np.argsort(source.axes)).tolist())
        if ((scale := self._scale[ranges[2]]) != 1).any():
            values = values * scale
        if probe:
            probe.add_slab(values, ranges)
            # Replace corrupt voxels first, because averaging could bring them below the limit.
            is_valid = abs(values) <= limit_mk
            values = (
                values if is_valid.all() else np.where(is_valid, values, np.nan if self.fill is None else self.fill)
            )
        for axis in np.argsort(source.axes):
            if (factor := self._factors[axis]) > 1:
                # Far faster than a mean over a short axis.
                values = sum(values[(*[slice(None)] * axis, slice(first, None, factor))] for first in range(factor))
                values /= factor
        return values

    def _trim_to_blocks(self, ranges: list[range]) -> list[range]:
        if any(len(span) < 2 * factor for span, factor in zip(ranges, self._factors, strict=True)):
            raise EorlabError(
                f"Downsampling the {describe_shape([len(span) for span in ranges])} cells selected from {self.name} "
                "would leave fewer than 2 cells along an axis. Select more cells, or downsample less."
            )
        remainders = [len(span) % factor for span, factor in zip(ranges, self._factors, strict=True)]
        if any(remainders):
            self.notes.append(
                f"Downsampling leaves out the last {remainders[0]}, {remainders[1]} and {remainders[2]} cells "
                "of x, y and z."
            )
        trimmed = [span[: len(span) - remainder] for span, remainder in zip(ranges, remainders, strict=True)]
        return [*trimmed[:2], ranges[2][remainders[2] :] if self._is_descending else trimmed[2]]

    def _compute_cell_size(self, grid: Grid, settings: LoadSettings) -> float:
        """Return the output cell size in Mpc, at the mean frequency for an image, whose angle goes in the metadata."""
        # An image saved by eorlab also has a cell size, which is used unless its pixel scale error is too large.
        stored_pixel_rad = self.metadata.pop("pixel_rad", None)
        pixel_rad = grid.pixel_rad or (None if settings.cell_size or settings.box_size else stored_pixel_rad)
        if pixel_rad:
            self.metadata["pixel_rad"] = angle = float(pixel_rad * settings.downsample)
        band_distances = self.cosmology.distance(grid.redshifts)
        if (
            grid.cell_size_mpc
            and compute_pixel_scale_error(pixel_rad, grid.cell_size_mpc, band_distances) <= MAX_PIXEL_SCALE_ERROR
        ):
            return settings.downsample * grid.cell_size_mpc
        cell_size = angle * self.cosmology.distance_at_mean_frequency(self.redshifts)
        if (
            scale_error := compute_pixel_scale_error(angle, cell_size, self.cosmology.distance(self.redshifts))
        ) > MIN_REPORTED_SCALE_ERROR:
            self.notes.append(
                f"The cell size is that at the mean frequency, and is off by up to {scale_error:.1%} at the band's "
                f"ends. Above {MAX_PIXEL_SCALE_ERROR:.0%}, `eorlab recover` splits the band, and other spectra need a "
                "narrower `z_range`."
            )
        return cell_size

    def _build_metadata(self, settings: LoadSettings) -> dict[str, Any]:
        source = self.source
        stale_keys = ["field", "other_fields"] if "other_fields" in source.metadata else []
        is_replaced = any(value is not None for value in (settings.redshifts, settings.z_first, settings.redshift))
        if source.redshifts is not None:
            is_replaced = not np.array_equal(np.round(source.redshifts, 6), self._file_redshifts.round(6))
        metadata = {key: value for key, value in source.metadata.items() if key not in stale_keys}
        if is_replaced:
            drop_redshift_records(metadata)
        is_unit_replaced = (
            bool(settings.unit and source.unit) and get_conversion_factor(settings.unit, source.unit or "") != 1
        )
        if is_replaced or is_unit_replaced or str(self.cosmology) != str(source.cosmology or self.cosmology):
            self.notes += invalidate_observation(metadata, "the options replace the redshifts, unit or cosmology")
        if source.other_fields:
            metadata |= {"field": source.opened_field, "other_fields": source.other_fields}
        if source.neutral_fraction is not None:
            metadata |= history_record(self._file_redshifts[source.channels], source.neutral_fraction[source.channels])
        defaults = LoadSettings().as_dict()
        if value := {
            key: value for key, value in settings.as_dict().items() if key != "redshifts" and value != defaults[key]
        }:
            metadata["loaded_with"] = value
        if sky := get_sky_record(metadata):
            origin = np.array([span.start for span in self._ranges[:2]])
            metadata["sky"] = sky | {
                "crpix": ((sky["crpix"] - origin - 0.5) / settings.downsample + 0.5).tolist(),
                "cd": (settings.downsample * np.array(sky["cd"])).tolist(),
            }
        return metadata


def _compute_crop_ranges(shape: tuple[int, int, int], settings: LoadSettings) -> list[range]:
    if settings.crop is None and settings.crop_origin is None:
        return [range(cells) for cells in shape[:2]]
    if not all(
        isinstance(value, int | np.integer) for value in (*(settings.crop or ()), *(settings.crop_origin or ()))
    ):
        raise EorlabError(f"crop and crop_origin must be integers; got {settings.crop} and {settings.crop_origin}.")
    size = np.array(settings.crop or np.subtract(shape[:2], settings.crop_origin))
    origin = np.array(settings.crop_origin or (shape[:2] - size) // 2)
    if (origin < 0).any() or (origin + size > shape[:2]).any():
        raise EorlabError(f"The crop does not fit on a sky of {describe_shape(shape[:2])} cells. Make it smaller.")
    return [range(start, start + cells) for start, cells in zip(origin.tolist(), size.tolist(), strict=True)]
