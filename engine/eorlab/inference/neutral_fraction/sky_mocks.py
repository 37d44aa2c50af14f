"""Noise-free mocks on the grid of a lightcone, stored on coarse cells. Every observation of that grid shares them."""

import hashlib
from collections import defaultdict

import numpy as np
import xarray as xr
from scipy import fft

from eorlab.errors import EorlabError
from eorlab.inference.neutral_fraction.source_prior import (
    LOG_RATIO_RANGE,
    MAX_SATURATED_LOG_RATIO,
    get_source_parameters,
)
from eorlab.inference.summaries.preprocessing import SummaryPreprocessor
from eorlab.lightcone import Lightcone
from eorlab.provenance import to_json
from eorlab.simulation.linear_theory import LinearTheory
from eorlab.simulation.model import Universe
from eorlab.simulation.settings import MODEL
from eorlab.simulation.source_prior import sample_prior
from eorlab.simulation.volume import Volume

# Hashed into every cache file name. Increment it when a configuration gives different mocks, summaries or networks.
CACHE_VERSION = 3
REDSHIFT_RANGE = 5.5, 13.0
# Mocks use the lightcone's cell size unless that exceeds TARGET_CELL_COUNT cells. The cell then grows up to
# DEFAULT_CELL_MPC, and further only to stay within MAX_CELLS.
TARGET_CELL_COUNT = 3e5
DEFAULT_CELL_MPC = 3.15
MAX_CELLS = 2.5e6
# Additional fine mocks use the lightcone's cell size, within these limits, to measure the resolution bias.
MIN_CELL_MPC = 1.5
MAX_FINE_CELLS = 5e6
FINE_CELL_BUDGET = 3e8
MIN_FINE_SEEDS = 6
MAX_FINE_SEEDS = 18
SEEDS_PER_FINE_SEED = 8
# Approximate total number of cells in the mocks of one lightcone.
TOTAL_CELL_BUDGET = 1.6e9
MIN_MOCKS = 600
MAX_MOCKS = 6000
# Fewer mocks reach the same accuracy without the parameters of the heating.
MAX_HEATED_MOCKS = 4000
MOCKS_PER_SEED = 12
FIRST_SEED = 3 * 10**12
# Standard deviations of the log amplitude: common to all modes, and additional at PIVOT_K, where simulators differ.
GAIN_SIGMA = 0.03
TILT_SIGMA = 0.04
AXIS_TILT_SIGMA = 0.02
PIVOT_K = 0.5  # 1/Mpc
MAX_LEVEL = np.iinfo(np.int8).max


def check_redshift_range(lightcone: Lightcone) -> None:
    """Reject a lightcone that extends beyond `REDSHIFT_RANGE`."""
    if not REDSHIFT_RANGE[0] <= lightcone.redshifts[0] < lightcone.redshifts[-1] <= REDSHIFT_RANGE[1]:
        raise EorlabError(
            f"{lightcone.name} runs from z = {lightcone.redshifts[0]:.3g} to {lightcone.redshifts[-1]:.3g}, "
            "which is outside the model of reionisation. "
            f"Load a part between {REDSHIFT_RANGE[0]:g} and {REDSHIFT_RANGE[1]:g} (`z_range`)."
        )


def hash_identity(identity: dict[str, object]) -> str:
    return hashlib.sha256(to_json(identity).encode()).hexdigest()[:16]


class MockGrid:
    """The grid, cosmology and prior of the mocks of `lightcone`, one of `segment_count` that share the cell budget."""

    def __init__(
        self, lightcone: Lightcone, mocks: int | None = None, segment_count: int = 1, *, assume_heated: bool = False
    ) -> None:
        self.assume_heated, self.redshifts = assume_heated, lightcone.redshifts
        self.preprocessor = SummaryPreprocessor(lightcone, None)
        cosmology, volume_mpc3 = lightcone.cosmology, float(np.prod(lightcone.sides_mpc))
        theory = LinearTheory(cosmology)
        cell_mpc = max(
            min(DEFAULT_CELL_MPC, np.cbrt(volume_mpc3 / TARGET_CELL_COUNT)), np.cbrt(volume_mpc3 / MAX_CELLS)
        )
        self.volume = _create_volume(lightcone, cell_mpc, theory)
        nx, ny, depth = self.volume.shape
        cells = nx * ny * (depth + max(0, lightcone.shape[2] - depth) / 4)
        max_mocks = MAX_HEATED_MOCKS if assume_heated else MAX_MOCKS
        mock_count = mocks or np.clip(TOTAL_CELL_BUDGET / (segment_count * cells), MIN_MOCKS, max_mocks)
        self.seeds = int(np.ceil(mock_count / MOCKS_PER_SEED))
        self.cells = cells * self.seeds * MOCKS_PER_SEED
        fine_volume = _create_volume(lightcone, max(MIN_CELL_MPC, np.cbrt(volume_mpc3 / MAX_FINE_CELLS)), theory)
        affordable_seeds = FINE_CELL_BUDGET / (segment_count * MOCKS_PER_SEED * np.prod(fine_volume.shape))
        fine_seeds = int(
            np.clip(min(self.seeds // SEEDS_PER_FINE_SEED, affordable_seeds), MIN_FINE_SEEDS, MAX_FINE_SEEDS)
        )
        is_finer = 1.1 * fine_volume.cell_mpc < self.volume.cell_mpc
        self.fine_volume, self.fine_seeds = (fine_volume, fine_seeds) if is_finer else (self.volume, 0)
        self.mock_count = (self.seeds + self.fine_seeds) * MOCKS_PER_SEED
        self.stored_bytes = self.mock_count * int(np.prod(self.preprocessor.sky_shape)) * lightcone.shape[2]
        self.identity: dict[str, object] = {
            "model": [MODEL, CACHE_VERSION],
            "shape": lightcone.shape,
            "cell_size_mpc": round(lightcone.cell_size_mpc, 3),
            "redshifts": np.quantile(lightcone.redshifts, np.linspace(0, 1, 7)).round(3),
            "cosmology": np.round(
                [cosmology.h, cosmology.omega_m, cosmology.omega_b, cosmology.sigma_8, cosmology.n_s], 4
            ),
            "seeds": [self.seeds, self.fine_seeds],
            "assume_heated": assume_heated,
        }
        self.key = hash_identity(self.identity)


def simulate_sky_mocks(seeds: range, grid: MockGrid) -> xr.Dataset:
    """Simulate `MOCKS_PER_SEED` mocks for each of `seeds`. Those from `grid.seeds` upwards use the fine volume.

    The brightness in mK is `levels` times `level_mk`, with the mean of each channel removed. `cmb_over_spin` has a
    floor, which is log-uniform over the range that counts as saturated.
    """
    rows = defaultdict[str, list[object]](list)
    for seed in seeds:
        volume = grid.volume if seed < grid.seeds else grid.fine_volume
        universe, rng = Universe(volume, FIRST_SEED + seed), np.random.default_rng([FIRST_SEED, seed])
        for _ in range(MOCKS_PER_SEED):
            model, drift = sample_prior(volume, rng, assume_heated=grid.assume_heated)
            gas = universe.compute_gas(model, drift=drift)
            neutral_fraction, cmb_over_spin = universe.average_gas(gas)
            floor = np.full_like(neutral_fraction, 10 ** rng.uniform(LOG_RATIO_RANGE[0], MAX_SATURATED_LOG_RATIO))
            modes = grid.preprocessor.compute_sky_modes(universe.compute_brightness(gas, model.velocities))
            modes = _apply_gain_error(modes, grid.preprocessor, rng)
            modes[0, 0] = 0
            cube = fft.irfft2(modes, grid.preprocessor.sky_shape, (0, 1), "forward")
            level_mk = abs(cube).max((0, 1)).clip(1e-20) / MAX_LEVEL
            rows["levels"].append(np.rint(cube / level_mk).astype(np.int8))
            rows["level_mk"].append(level_mk)
            rows["neutral_fraction"].append(neutral_fraction)
            rows["cmb_over_spin"].append(floor if cmb_over_spin is None else np.maximum(cmb_over_spin, floor))
            rows["sources"].append(get_source_parameters(model))
            rows["seed"].append(seed)
            rows["noise_seed"].append(rng.integers(2**62))
    dimensions = {"levels": ("x", "y", "channel"), "sources": ("source",), "seed": (), "noise_seed": ()}
    return xr.Dataset(
        {name: (("mock", *dimensions.get(name, ("channel",))), np.array(values)) for name, values in rows.items()}
    )


def _apply_gain_error(modes: np.ndarray, preprocessor: SummaryPreprocessor, rng: np.random.Generator) -> np.ndarray:
    """Multiply `modes` by a random gain error that is smooth in wavenumber."""
    gain, common_tilt, perp_tilt, par_tilt = rng.normal(0, [GAIN_SIGMA, TILT_SIGMA, AXIS_TILT_SIGMA, AXIS_TILT_SIGMA])
    perp_gain = np.exp(gain + (common_tilt + perp_tilt) * (preprocessor.k_perp / PIVOT_K) ** 2).astype(np.float32)
    par_gain = np.exp((common_tilt + par_tilt) * np.minimum(preprocessor.k_par / PIVOT_K, 1.2) ** 2).astype(np.float32)
    return np.asarray(fft.ifft(fft.fft(modes) * par_gain) * perp_gain)


def _create_volume(lightcone: Lightcone, cell_mpc: float, theory: LinearTheory) -> Volume:
    """Return a volume with cells of about `cell_mpc`, or those of `lightcone` if `cell_mpc` is at most 10% larger."""
    sides = lightcone.sides_mpc[:2]
    if cell_mpc <= 1.1 * lightcone.cell_size_mpc:
        return Volume.from_channels(lightcone.shape[:2], lightcone.cell_size_mpc, lightcone.redshifts, theory)
    cell_mpc = sides[0] / fft.next_fast_len(round(sides[0] / cell_mpc), real=True)
    return Volume.from_channels(
        (round(sides[0] / cell_mpc), round(sides[1] / cell_mpc)), cell_mpc, lightcone.redshifts, theory
    )
