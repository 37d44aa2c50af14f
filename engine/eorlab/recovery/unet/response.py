"""The linear response of the data to the signal on the working grid, in the signal-to-contaminant eigenbasis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from eorlab.recovery.bands import Band
from eorlab.recovery.foregrounds.likelihood import compute_noisy_cholesky
from eorlab.recovery.signal_model import compute_fiducial_power
from eorlab.recovery.unet.grid import CELL_MPC, WorkingGrid

TILE_SIZE = 32
FIDUCIAL_NEUTRAL_MK = 25.0
# Bin edges in k⊥ and k∥, in 1/Mpc. The network is conditioned on each slice's measured fraction in these bins.
K_EDGES = np.array([0, 0.06, 0.12, 0.22, 0.4, 0.7])
CONDITION_COUNT = (len(K_EDGES) - 1) ** 2 + 4
# The Wiener filter divides by the sky window where that exceeds about this fraction of its peak.
WINDOW_FLOOR = 0.2
# Noise can make an estimate of the power negative, and the networks take its logarithm.
MIN_RELATIVE_POWER = 0.01


class Response(NamedTuple):
    """The model: data = `singular_values` × ((`window` × signal) @ `analysis`) + white noise.

    Sky modes are grouped into tiles, each within one ring. Every field has a leading batch axis, followed by:

    - `mode_indices`, `relative_noise_variance`: (tile, sky mode). Indices are flat; padding has index 0, or k⊥ = 0.
    - `analysis`, `synthesis`: (tile, slice, mode) and (tile, mode, slice). The fiducial signal has unit mode variance.
    - `singular_values`: (tile, mode).
    - `conditions`: (condition, slice). They encode the measured signal fraction on each scale and the cell sizes.
    - `window`, `noise_taper`: (x, y, 1). They multiply the signal and the noise, and have an RMS of 1.
    """

    mode_indices: Tensor
    relative_noise_variance: Tensor
    analysis: Tensor
    synthesis: Tensor
    singular_values: Tensor
    conditions: Tensor
    window: Tensor
    noise_taper: Tensor

    def gather_modes(self, cubes: Tensor) -> Tensor:
        """Return the sky modes of `cubes`, with shape (batch, tile, sky mode × (real, imaginary), slice)."""
        modes = torch.view_as_real(torch.fft.rfft2(cubes, dim=(1, 2), norm="ortho")).flatten(1, 2)
        rows = modes[torch.arange(len(modes), device=modes.device)[:, None, None], self.mode_indices]
        return rows.transpose(3, 4).flatten(2, 3)

    def apply_forward_model(self, cubes: Tensor) -> Tensor:
        """Return the noise-free data for the signal `cubes`."""
        return self.gather_modes(cubes * self.window) @ self.analysis * self.singular_values[:, :, None]

    def scale_noise(self, white_noise: Tensor) -> Tensor:
        """Convert cubes of standard normal `white_noise` to a realisation of the data noise."""
        return self.gather_modes(white_noise * self.noise_taper) * self.variance.sqrt()

    def apply_wiener_filter(
        self, data: Tensor, shape: Sequence[int], noise_to_signal_scale: Tensor | float = 1.0
    ) -> Tensor:
        """Wiener filter `data` to cubes of `shape`, for a signal of fiducial power / `noise_to_signal_scale`."""
        singular_values = self.singular_values[:, :, None]
        rows = (
            data
            * (singular_values / (singular_values.square() + noise_to_signal_scale * self.variance))
            @ self.synthesis
        )
        rows = rows.unflatten(2, (-1, 2)).transpose(3, 4) * (self.mode_indices > 0)[..., None, None]
        nx, ny, slice_count = shape
        modes = rows.new_zeros(len(rows), nx * (ny // 2 + 1), slice_count, 2)
        modes[torch.arange(len(rows), device=rows.device)[:, None, None], self.mode_indices] = rows
        cubes = torch.fft.irfft2(torch.view_as_complex(modes).unflatten(1, (nx, -1)), (nx, ny), (1, 2), "ortho")
        return cubes * self.map_weight / self.window.clip(1e-6)

    def subtract_sky_mean(self, cubes: Tensor) -> Tensor:
        """Subtract from each slice of `cubes` its mean, weighted by `map_weight`."""
        weights = self.map_weight
        return cubes - (cubes * weights).sum((1, 2), keepdim=True) / weights.sum((1, 2), keepdim=True)

    def estimate_relative_power(self, data: Tensor) -> Tensor:
        """Return the power of the signal in `data` over the fiducial power, for each batch entry."""
        squares, is_mode = self.singular_values[:, :, None].square(), (self.mode_indices > 0).repeat_interleave(2, 2)
        weights = squares / (squares + self.variance).square() * is_mode[..., None]
        # The real and imaginary parts of a mode each hold half of its variance.
        excess = (weights * (2 * data.square() - self.variance)).sum((1, 2, 3))
        return (excess / (weights * squares).sum((1, 2, 3))).clip(MIN_RELATIVE_POWER)

    @property
    def map_weight(self) -> Tensor:
        """The response of a map to the signal in each pixel: 1 at the peak of `window`, and 0 where that is."""
        return compute_map_weight(self.window)

    @property
    def variance(self) -> Tensor:
        return self.relative_noise_variance.repeat_interleave(2, 2)[..., None]

    @property
    def small_scale_response(self) -> float:
        """The square root of the measured signal fraction in the highest (k⊥, k∥) bin."""
        return float(self.conditions[:, (len(K_EDGES) - 1) ** 2 - 1].mean())

    @property
    def bubble_scale_fraction(self) -> float:
        """The measured fraction of the fiducial signal at k⊥ and k∥ of 0.06 to 0.22 /Mpc, the scales of bubbles."""
        bin_count = len(K_EDGES) - 1
        return float(
            self.conditions[:, : bin_count**2].unflatten(1, (bin_count, bin_count))[:, 1:3, 1:3].square().mean()
        )

    def to(self, device: torch.device) -> Response:
        return Response(*(field.to(device) for field in self))


def compute_map_weight(windows: Tensor) -> Tensor:
    """Return `Response.map_weight` for `windows`, whose first axes are (batch, x, y)."""
    squares = (windows / windows.amax((1, 2), keepdim=True)).square()
    return (1 + WINDOW_FLOOR**2) * squares / (squares + WINDOW_FLOOR**2)


def compute_response(band: Band, grid: WorkingGrid, foregrounds: Sequence[np.ndarray]) -> tuple[Response, Tensor]:
    """Return the response and the data of `band` on `grid`, for the `foregrounds` covariance of each sampled ring."""
    slice_count, voxel_volume = grid.shape[2], grid.cell_sizes_mpc.prod()
    observed_basis = (grid.channel_matrix * grid.neutral_mk[:, None] / grid.mode_scale)[
        band.unflagged
    ] @ grid.cosine_basis
    binned_basis = (np.digitize(grid.k_par, K_EDGES) == np.arange(1, len(K_EDGES))[:, None])[
        :, None
    ] * grid.cosine_basis
    measured, tiles = np.zeros((len(K_EDGES), len(K_EDGES) - 1, slice_count)), []
    for ring, foreground in zip(band.sampled_rings, foregrounds, strict=True):
        is_on_grid = grid.mode_index_map[ring.mode_indices] >= 0
        if not is_on_grid.any():
            continue
        mode_indices, relative_noise = ring.mode_indices[is_on_grid], ring.relative_noise_variance[is_on_grid]
        deviations = np.sqrt(compute_fiducial_power(np.hypot(ring.k, grid.k_par)) / voxel_volume) / FIDUCIAL_NEUTRAL_MK
        root = compute_noisy_cholesky(foreground, ring.noise_variance)
        left, singular_values, right = _compute_padded_svd(
            linalg.solve_triangular(root, observed_basis * deviations, lower=True)
        )
        rows = band.get_modes(mode_indices) @ linalg.solve_triangular(root, left, lower=True, trans="T")
        measured_fractions = (
            np.mean(singular_values**2 / (singular_values**2 + relative_noise[:, None]), 0) * is_on_grid.mean()
        )
        slice_fractions = np.sum(binned_basis * (grid.cosine_basis @ right.T * measured_fractions @ right), 2)
        measured[np.searchsorted(K_EDGES, ring.k) - 1] += slice_fractions * min(
            ring.mode_count, 2 * len(ring.mode_indices)
        )
        matrices = grid.cosine_basis / deviations @ right.T, right * deviations @ grid.cosine_basis.T, singular_values
        for start in range(0, len(mode_indices), TILE_SIZE):
            tile_slice, padding = slice(start, start + TILE_SIZE), (0, max(0, start + TILE_SIZE - len(mode_indices)))
            data = np.pad(np.stack([rows[tile_slice].real, rows[tile_slice].imag], 1), [padding, (0, 0), (0, 0)])
            mode_fields = (
                np.pad(grid.mode_index_map[mode_indices[tile_slice]], padding),
                np.pad(relative_noise[tile_slice], padding, constant_values=1),
            )
            tiles.append((*mode_fields, *matrices, data.reshape(-1, slice_count)))
    mode_counts = np.bincount(
        [np.searchsorted(K_EDGES, ring.k) - 1 for ring in band.rings],
        [ring.mode_count for ring in band.rings],
        len(K_EDGES),
    )
    measured = measured / mode_counts.clip(1)[:, None, None] / np.square(binned_basis).sum(2).clip(1e-3)
    log_cell_sizes = np.log(np.array([band.cell_mpc, band.depth_mpc, *grid.cell_sizes_mpc[1:]]) / CELL_MPC) * (
        1,
        1,
        4,
        4,
    )
    conditions = np.vstack(
        [np.sqrt(measured[:-1].reshape(-1, slice_count).clip(0)), np.tile(log_cell_sizes[:, None], slice_count)]
    )
    indices, *columns = zip(*tiles, strict=True)
    window = band.measurement.window
    planes = (
        [grid.resample_plane(plane) for plane in (window.weights, window.taper)]
        if window
        else np.ones((2, *grid.shape[:2]))
    )
    planes = [plane[..., None] / np.sqrt(np.mean(plane**2)) for plane in planes]
    *fields, data_tensor = (
        torch.from_numpy(np.array(column, np.float32))[None]
        for column in (*columns[:-1], conditions, *planes, columns[-1])
    )
    return Response(torch.from_numpy(np.array(indices))[None], *fields), data_tensor


def _compute_padded_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the SVD of `matrix` with one singular value per column, even if it has fewer rows than columns."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    singular_values = np.sqrt(np.where(eigenvalues > 1e-10, eigenvalues, 0))
    return (
        matrix @ eigenvectors / np.where(singular_values > 0, singular_values, np.inf),
        singular_values,
        eigenvectors.T,
    )
