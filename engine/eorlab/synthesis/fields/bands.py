"""Bins that cover all of Fourier space, for the spectra that the optimisation matches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, fft

from eorlab.fourier import compute_mode_multiplicities
from eorlab.scattering.fourier import as_tensor, compute_half_spectrum, compute_power_terms
from eorlab.synthesis.fields.smoothing import build_triangular_bins

RING_RATIO = 1.06
CYLINDER_RATIO = 1.15
SHELL_RATIO = 1.12


class Bands:
    """Overlapping cylindrical bins, then narrow spherical ones, on the half spectrum of a (z, x, y) cube.

    `aspect_ratio` is a cell's length along z divided by its width on the sky.
    """

    def __init__(self, shape: Sequence[int], aspect_ratio: float, device: torch.device) -> None:
        nz, nx, ny = self.shape = shape
        k_perp = np.hypot(np.fft.fftfreq(nx)[:, None], np.fft.rfftfreq(ny)).ravel()
        k_par = abs(np.fft.fftfreq(nz, aspect_ratio))
        rings = _select_knots(k_perp, RING_RATIO)
        k = np.hypot(k_par[:, None], rings).ravel()
        self._rings = as_tensor(build_triangular_bins(k_perp, rings), device)
        self._ring_sums = (
            self._rings * as_tensor(compute_mode_multiplicities(ny), device).repeat(nx)
        ).T.repeat_interleave(2, 0)
        self._perp, self._par, self._shells = (
            as_tensor(build_triangular_bins(values, _select_knots(values, ratio)), device)
            for values, ratio in ((rings, CYLINDER_RATIO), (k_par, CYLINDER_RATIO), (k, RING_RATIO))
        )
        self.mode_counts = self.sum_bins(torch.full((nz, nx, ny // 2 + 1, 2), 0.5, device=device))
        self.k_perp = (
            self.sum_bins(as_tensor(k_perp / 2, device).view(1, nx, -1, 1).expand(nz, -1, -1, 2)) / self.mode_counts
        )

    def sum_bins(self, energy: Tensor) -> Tensor:
        """Sum `energy`, the squared real and imaginary parts of a half spectrum, in each bin."""
        rings = energy.flatten(1) @ self._ring_sums
        return torch.cat([(self._par @ rings @ self._perp.T).flatten(), self._shells @ rings.flatten()])

    def compute_log_amplitudes(self, spectrum: Tensor, power_floor: Tensor | float = 1e-12) -> Tensor:
        """Return the log amplitude of `spectrum` in each bin, after adding `power_floor` to its power."""
        return (self.sum_bins(compute_power_terms(spectrum)) + power_floor).log() / 2

    def compute_filter_residual(self, spectrum: Tensor, log_gains: Tensor) -> Tensor:
        """Return the filtered minus the original cube, for its `spectrum` and a filter with `log_gains` per bin."""
        return fft.irfftn(spectrum * self.interpolate_to_modes(log_gains).expm1(), self.shape, norm="forward")

    def interpolate_to_modes(self, values: Tensor) -> Tensor:
        """Interpolate the `values` of the cylindrical bins onto the half spectrum."""
        cylinders = values[: len(self._par) * len(self._perp)].view(len(self._par), -1)
        return (self._par.T @ cylinders @ self._perp @ self._rings).view(*self.shape[:2], -1)


def build_shell_matrix(shape: Sequence[int], aspect_ratio: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a matrix that sums flattened half-spectrum energies in overlapping shells, and each shell's mode count."""
    k = compute_wavenumbers(shape, aspect_ratio)
    shells = (
        build_triangular_bins(k.ravel(), _select_knots(k, SHELL_RATIO))
        * np.broadcast_to(compute_mode_multiplicities(shape[2]), k.shape).ravel()
    )
    return as_tensor(shells.T, device).repeat_interleave(2, 0), as_tensor(shells.sum(1), device)


def compute_wavenumbers(shape: Sequence[int], aspect_ratio: float = 1) -> np.ndarray:
    """Return |k| on the half spectrum of a cube of `shape`, in cycles per sky cell."""
    kz, kx, ky = np.ix_(np.fft.fftfreq(shape[0], aspect_ratio), np.fft.fftfreq(shape[1]), np.fft.rfftfreq(shape[2]))
    squares = kz**2 + kx**2 + ky**2
    return np.sqrt(squares)


def compute_fluctuation_spectrum(field: Tensor) -> Tensor:
    """Return the half spectrum of `field` without its plane means, which a separate loss term matches."""
    return compute_half_spectrum(field - field.mean((1, 2), keepdim=True))


def _select_knots(k: np.ndarray, ratio: float) -> np.ndarray:
    """Select increasing values of `k`, starting from zero, each more than `ratio` times the previous one."""
    knots = [0.0]
    for value in np.unique(k):
        if value > knots[-1] * ratio:
            knots.append(value)
    return np.array(knots)
