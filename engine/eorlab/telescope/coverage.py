"""The baseline count in each uv cell, averaged over the Earth's rotation.

The tracks are gridded once, in metres, on a fine grid. A channel's cells are rectangles on that grid, so its counts are
differences of one summed-area table, and a full lightcone costs little more than one channel.
"""

import threading
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from eorlab.cosmology import compute_wavelength
from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.runtime.memory import require_memory
from eorlab.telescope.elevation import compute_zenith_cosines
from eorlab.telescope.layout import load_stations
from eorlab.telescope.settings import ObserveSettings

FINE_CELLS_PER_CELL = 8
MAX_FINE_CELLS = 4096
# The approximate spacing of the samples along a track, in fine cells.
TRACK_STEP = 3
POINTS_PER_BLOCK = 1 << 17

_gridding_lock = threading.Lock()


def count_baselines(lightcone: Lightcone, settings: ObserveSettings) -> np.ndarray:
    """Count baselines per uv cell, including ±u, in the layout of `rfft2(cube, axes=(0, 1))`. x is east, y north."""
    lightcone.check_21cm_line("The telescope model")
    positions, latitude = load_stations(settings)
    _check_above_horizon(latitude, settings)
    require_memory(
        40 * lightcone.brightness_temp.size, f"Observing {lightcone.name}", "Crop it or take a redshift range."
    )
    # The baseline whose fringe has a period of one pixel.
    pixel_baselines_m = compute_wavelength(lightcone.redshifts) * lightcone.distances_mpc / lightcone.cell_size_mpc
    if not pixel_baselines_m.min() > 0:
        raise EorlabError(f"{lightcone.name} starts at z = 0, where a cell has no angular size. Take a redshift range.")
    pointing = (latitude, settings.declination_deg, settings.hours_per_day)
    # With the lock, concurrent calls with equal arguments compute once and then hit the cache.
    with _gridding_lock:
        return _compute_baseline_counts(positions.tobytes(), pointing, lightcone.shape[:2], pixel_baselines_m.tobytes())


def _check_above_horizon(latitude_deg: float, settings: ObserveSettings) -> None:
    if compute_zenith_cosines(latitude_deg, settings.declination_deg, settings.hours_per_day).min() <= 0:
        raise EorlabError(
            f"At latitude {latitude_deg:.1f}°, a field at declination {settings.declination_deg:g}° is below the "
            f"horizon during a track of {settings.hours_per_day:g} hours a day. Shorten the track, or choose a "
            "declination nearer the latitude."
        )


@lru_cache(maxsize=4)
def _compute_baseline_counts(
    positions: bytes, pointing: tuple[float, float, float], sky_shape: tuple[int, int], pixel_baselines: bytes
) -> np.ndarray:
    pixel_baselines_m = np.frombuffer(pixel_baselines)
    max_uv_m = pixel_baselines_m.max() * (1 + 1 / min(sky_shape)) / 2
    target_cell_m = max(pixel_baselines_m.min() / (max(sky_shape) * FINE_CELLS_PER_CELL), 4 * max_uv_m / MAX_FINE_CELLS)
    # Round to a power of two, so that a sub-band nearly always uses the same fine grid as the full band.
    fine_cell_m = 2 ** np.floor(np.log2(target_cell_m))
    half_width = int(max_uv_m / fine_cell_m) + 2
    baselines = _compute_baselines(np.frombuffer(positions).reshape(-1, 3), pointing[0]) / fine_cell_m
    density = np.zeros(4 * half_width**2)
    for u, v, weight in _iter_track_blocks(baselines, *pointing[1:], half_width):
        is_on_grid = np.maximum(abs(u), abs(v)) < half_width - 1
        cells = (u[is_on_grid] + half_width).astype(np.int32) * (2 * half_width) + (v[is_on_grid] + half_width).astype(
            np.int32
        )
        np.add.at(density, cells, weight)
    table = np.pad((density + density[::-1]).reshape(2 * half_width, -1).cumsum(0).cumsum(1), (1, 0))

    nx, ny = sky_shape
    counts = np.empty((nx, ny // 2 + 1, len(pixel_baselines_m)), np.float32)
    rows, columns = np.arange(-(nx // 2), nx // 2 + 2) - 0.5, np.arange(ny // 2 + 2) - 0.5
    for channel, pixel_m in enumerate(pixel_baselines_m):
        strips = _sum_between_edges(table, half_width + rows * pixel_m / (nx * fine_cell_m))
        cells = _sum_between_edges(strips.T, half_width + columns * pixel_m / (ny * fine_cell_m)).T
        # +Nyquist and −Nyquist alias to the same cell, which takes their mean.
        if nx % 2 == 0:
            cells[0] = (cells[0] + cells[-1]) / 2
        counts[..., channel] = np.fft.ifftshift(cells[:nx], 0)
    if ny % 2 == 0:
        counts[:, -1] = (counts[:, -1] + counts[-np.arange(nx), -1]) / 2
    counts.flags.writeable = False
    return counts


def _compute_baselines(positions: np.ndarray, latitude_deg: float) -> np.ndarray:
    """Return one vector per station pair, on axes towards (the meridian on the equator, east, the north pole)."""
    first, second = np.triu_indices(len(positions), 1)
    east, north, up = (positions[second] - positions[first]).T
    sine, cosine = np.sin(np.radians(latitude_deg)), np.cos(np.radians(latitude_deg))
    return np.column_stack([cosine * up - sine * north, east, cosine * north + sine * up]).astype(np.float32)


def _iter_track_blocks(
    baselines: np.ndarray, declination_deg: float, hours: float, half_width: int
) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Yield blocks of (u, v, fraction of the track per point). Longer `baselines` are sampled at more points."""
    track_angle = np.radians(15 * hours)
    lengths = np.hypot(baselines[:, 0], baselines[:, 1]) * track_angle
    coarse_step_count = 16
    u, v = _project_baselines(baselines, declination_deg, track_angle, coarse_step_count)
    crosses_grid = np.maximum(abs(u), abs(v)).min(1) < half_width + lengths / (2 * coarse_step_count)
    step_counts = 2 ** np.ceil(np.log2(np.clip(lengths / TRACK_STEP, 32, 1 << 14))).astype(int)
    for step_count in np.unique(step_counts[crosses_grid]):
        group, block_size = baselines[crosses_grid & (step_counts == step_count)], POINTS_PER_BLOCK // step_count
        for start in range(0, len(group), block_size):
            yield (
                *_project_baselines(group[start : start + block_size], declination_deg, track_angle, step_count),
                1 / step_count,
            )


def _project_baselines(
    baselines: np.ndarray, declination_deg: float, track_angle: float, step_count: int
) -> tuple[np.ndarray, np.ndarray]:
    hour_angle = track_angle * ((np.arange(step_count) + 0.5) / step_count - 0.5)
    sine, cosine, declination = np.sin(hour_angle), np.cos(hour_angle), np.radians(declination_deg)
    to_u = [sine, cosine, np.zeros(step_count)]
    to_v = [-np.sin(declination) * cosine, np.sin(declination) * sine, np.full(step_count, np.cos(declination))]
    return baselines @ np.array(to_u, np.float32), baselines @ np.array(to_v, np.float32)


def _sum_between_edges(cumulative: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the sums between the fractional row indices `edges`, from a table that is `cumulative` along axis 0."""
    lower_indices = edges.astype(int)
    fraction = (edges - lower_indices)[:, None]
    return np.diff(cumulative[lower_indices] * (1 - fraction) + cumulative[lower_indices + 1] * fraction, axis=0)
