"""Discrete haloes from the conditional mass function, and ionisation by the rule of ReionYuga.

The haloes of each mass bin are a Poisson sample. Its mean in a cell follows the conditional mass function of
ellipsoidal collapse, normalised to the Sheth-Tormen mass function.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.fft import next_fast_len
from torch import Tensor, fft

from eorlab.fourier import compute_wavenumber_grid
from eorlab.runtime.devices import CPU, use_device
from eorlab.simulation import sources
from eorlab.simulation.density import RADIUS_STEP, Matter
from eorlab.simulation.linear_theory import compute_top_hat_window
from eorlab.simulation.settings import ModelSettings
from eorlab.simulation.sources import COLLAPSE_DENSITY, MIN_DENSITY, SHETH_TORMEN_A

# Mass bins have edges at 10 ** (index / BINS_PER_DECADE) M☉, so a seed's haloes do not depend on `m_min`.
BINS_PER_DECADE = 5
MAX_MASS_BIN = 14 * BINS_PER_DECADE
# A bin with fewer expected haloes than this in the whole volume is empty.
MIN_EXPECTED_COUNT = 1e-3
# A bin is conditioned on the finest density field whose variance is below this fraction of σ²(M).
MAX_VARIANCE_FRACTION = 0.6
SCALE_INDEX_STEP = 3
DENSITY_LEVEL_COUNT = 1024
# The Gaussian width along the line of sight of the density histograms that normalise the abundance.
HISTOGRAM_WIDTH_MPC = 200.0

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(4)


class HaloBin(NamedTuple):
    """The flat `indices` of the visible cells that hold haloes of one mass bin, and the `counts` in them."""

    indices: np.ndarray
    counts: np.ndarray


class _Environment(NamedTuple):
    """The density on one scale. `indices` maps each cell to the tables over (slice, level).

    The tables are 1 + δ, the linear overdensity at z = 0 with its `variance` in each slice, and the `fractions` of
    cells at each level.
    """

    indices: np.ndarray
    density: np.ndarray
    linear_density: np.ndarray
    variance: np.ndarray
    fractions: np.ndarray


class HaloField:
    """The haloes of `matter`, sampled with `seed` as each mass bin is first needed. Filters run on `device`."""

    def __init__(self, matter: Matter, seed: int, device: torch.device = CPU) -> None:
        self.matter, self.seed, self.device = matter, seed, device
        volume = matter.volume
        self._density = (1 + matter.density[..., : volume.depth] * matter.growth.astype(np.float32)).clip(MIN_DENSITY)
        self._cell_mass = float(volume.theory.compute_enclosed_mass(volume.cell_radius_mpc))
        self._bins: dict[int, HaloBin] = {}
        self._variances: dict[int, float] = {}
        self._last_environment: tuple[int, _Environment] | None = None

    def sample_bin(self, index: int) -> HaloBin:
        """Return the haloes from 10 ** (`index` / `BINS_PER_DECADE`) M☉ to the next bin. Results are cached."""
        if index not in self._bins:
            masses, fractions = self._compute_mass_fractions(index)
            mean_counts, counts = (fractions / masses).sum(1) * self._cell_mass, np.zeros(0, np.int64)
            if mean_counts.mean() * self._density.size >= MIN_EXPECTED_COUNT:
                rates = self._compute_rates(float(np.sqrt(masses[0] * masses[-1])), mean_counts)
                counts = np.random.default_rng([self.seed, index]).poisson(rates).ravel()
            indices = np.flatnonzero(counts)
            self._bins[index] = HaloBin(indices, counts[indices].astype(np.float32))
        return self._bins[index]

    def compute_photons(self, model: ModelSettings, redshift_index: float = 0.0) -> np.ndarray:
        """Return the photons of each visible cell, in units of the mean number of atoms in a cell."""
        volume, photons = self.matter.volume, np.zeros(self._density.size, np.float32)
        for index in range(math.floor(BINS_PER_DECADE * math.log10(model.m_min)), MAX_MASS_BIN):
            if len((haloes := self.sample_bin(index)).indices):
                # Each halo has its bin's mean output, so the field is continuous in `m_min`.
                (masses, fractions), (source_masses, source_fractions) = (
                    self._compute_mass_fractions(index, min_mass) for min_mass in (0, model.m_min)
                )
                efficiencies = (source_masses / sources.PIVOT_MASS) ** model.slope * np.exp(
                    -model.m_turn / source_masses
                )
                output = (source_fractions * efficiencies).sum() / (fractions / masses).sum() / self._cell_mass
                photons[haloes.indices] += haloes.counts * np.float32(output)
        evolution = volume.compute_efficiency_evolution(volume.slice_redshifts, redshift_index)
        efficiency = sources.ZETA_PER_N_ION * model.n_ion * evolution
        return photons.reshape(self._density.shape) * efficiency.astype(np.float32)

    def compute_neutral_fraction(self, model: ModelSettings, redshift_index: float = 0.0) -> np.ndarray:
        """Return the neutral fraction of each visible cell, for an efficiency ∝ (1 + z)^`redshift_index`."""
        volume = self.matter.volume
        with use_device(self.device):
            photons, atoms = (
                torch.from_numpy(field).to(self.device)
                for field in (self.compute_photons(model, redshift_index), self._density)
            )
            is_ionised = find_ionised_cells(
                photons - atoms, volume.cell_sizes_mpc, model.r_mfp, is_periodic=volume.coeval_redshift is not None
            )
            return (1 - photons / atoms).clamp_(min=0).masked_fill_(is_ionised, 0).cpu().numpy()

    def _compute_mass_fractions(self, index: int, min_mass: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return quadrature masses in bin `index` above `min_mass`, and their mass fractions over (slice, mass)."""
        low, high = np.log(np.maximum(10 ** (np.array([index, index + 1]) / BINS_PER_DECADE), min_mass))
        masses, theory = np.exp(low + (high - low) * (1 + _NODES) / 2), self.matter.volume.theory
        variance = theory.compute_variance(masses)
        peak_height = np.sqrt(SHETH_TORMEN_A / variance) * COLLAPSE_DENSITY / self.matter.growth[:, None]
        crossings = (1 + peak_height ** (-2 * sources.SHETH_TORMEN_P)) * peak_height * np.exp(-(peak_height**2) / 2)
        weights = (high - low) / 2 * _WEIGHTS * theory.compute_variance_slope(masses) / variance
        return masses, sources.SHETH_TORMEN_NORMALISATION / np.sqrt(2 * np.pi) * crossings * weights

    def _compute_rates(self, mass: float, mean_counts: np.ndarray) -> np.ndarray:
        """Return the expected number of haloes of `mass` in each cell, given the `mean_counts` of each slice."""
        variance, scale_index = float(self.matter.volume.theory.compute_variance(mass)), 0
        while self._get_max_variance(scale_index) > MAX_VARIANCE_FRACTION * variance:
            scale_index += SCALE_INDEX_STEP
        environment = self._get_environment(scale_index)
        base_barrier = math.sqrt(SHETH_TORMEN_A) * COLLAPSE_DENSITY / self.matter.growth[:, None]
        barrier = base_barrier * (1 + sources.BARRIER_AMPLITUDE * (variance / base_barrier**2) ** sources.BARRIER_INDEX)
        # The field's own variance, not that of a top hat, makes the large-scale bias independent of the grid. The
        # distribution peaks at a gap of 1, and denser cells are not depleted.
        gap = ((barrier - environment.linear_density) / np.sqrt(variance - environment.variance[:, None])).clip(1, 30)
        table = environment.density * gap * np.exp(-(gap**2) / 2)
        table *= (mean_counts / (table * environment.fractions).sum(1))[:, None]
        return table.take(environment.indices)

    def _get_max_variance(self, scale_index: int) -> float:
        if scale_index not in self._variances:
            self._variances[scale_index] = float(self._get_environment(scale_index).variance.max())
        return self._variances[scale_index]

    def _get_environment(self, scale_index: int) -> _Environment:
        if self._last_environment is None or self._last_environment[0] != scale_index:
            self._last_environment = scale_index, _build_environment(self.matter, scale_index)
        return self._last_environment[1]


def find_ionised_cells(
    excess: Tensor, cell_sizes_mpc: tuple[float, float, float], max_radius_mpc: float, *, is_periodic: bool
) -> Tensor:
    """Return where `excess`, photons minus atoms, is positive in a sphere of any radius up to `max_radius_mpc`.

    The radii grow from one cell in steps of 10%. Unless `is_periodic`, the last axis is reflected at its ends.
    """
    depth, padded = excess.shape[2], excess
    if not is_periodic:
        margin = math.ceil(max_radius_mpc / cell_sizes_mpc[2])
        length = next_fast_len(depth + 2 * margin, real=True)
        slices = np.roll(np.pad(np.arange(depth), (margin, length - depth - margin), "symmetric"), -margin)
        padded = excess[..., torch.tensor(slices, device=excess.device)]
    modes = fft.rfftn(padded)
    kx, ky, kz = (excess.new_tensor(k) for k in compute_wavenumber_grid(padded.shape, cell_sizes_mpc, 2))
    # The window is tabulated in k, since evaluating it for every mode would cost more than the transform.
    k = (kx**2 + ky**2 + kz**2).sqrt()
    table_k = np.linspace(0, float(k.max()), 2**16).clip(1e-4)
    table_indices = (k * ((len(table_k) - 1) / table_k[-1])).round().int()
    is_ionised, min_radius = excess >= 0, min(cell_sizes_mpc)
    step_count = math.ceil(math.log(max_radius_mpc / min_radius, RADIUS_STEP))
    for radius in np.minimum(min_radius * RADIUS_STEP ** np.arange(step_count + 1), max_radius_mpc):
        window = excess.new_tensor(compute_top_hat_window(table_k * radius)).index_select(0, table_indices.flatten())
        is_ionised |= fft.irfftn(modes * window.view_as(k), padded.shape)[..., :depth] >= 0
    return is_ionised


def _build_environment(matter: Matter, scale_index: int) -> _Environment:
    volume, field, growth = matter.volume, matter.smooth_density(scale_index).field, matter.growth[:, None]
    low, high = int(field.min()), int(field.max()) + 1
    level_indices = (field.astype(np.int32) - low) * DENSITY_LEVEL_COUNT // (high - low)
    indices = level_indices + DENSITY_LEVEL_COUNT * np.arange(volume.depth)
    fractions = np.bincount(indices.ravel(), minlength=DENSITY_LEVEL_COUNT * volume.depth) / field[..., 0].size
    # A histogram of one slice would remove the modes along the line of sight from the haloes.
    width = HISTOGRAM_WIDTH_MPC / volume.slice_mpc
    fractions = ndimage.gaussian_filter1d(fractions.reshape(volume.depth, -1), width, 0, truncate=3)
    levels = (
        low + (np.arange(DENSITY_LEVEL_COUNT) + 0.5) * (high - low) / DENSITY_LEVEL_COUNT
    ) * matter.quantisation_step
    density = (1 + levels * growth).clip(MIN_DENSITY)
    # The inverse of spherical collapse, in the approximation of Bernardeau (1994).
    linear_density = COLLAPSE_DENSITY * (1 - density ** (-1 / COLLAPSE_DENSITY)) / growth
    mass_fractions = fractions * density / (fractions * density).sum(1, keepdims=True)
    deviations = linear_density - (mass_fractions * linear_density).sum(1, keepdims=True)
    return _Environment(indices, density, linear_density, (mass_fractions * deviations**2).sum(1), fractions)
