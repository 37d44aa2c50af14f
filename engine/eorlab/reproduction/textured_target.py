"""A simulated stand-in for the LoReLi II lightcone of Hothi et al. (2026)."""

import numpy as np

from eorlab.lightcone import Lightcone, history_record
from eorlab.simulation.model import Universe
from eorlab.simulation.settings import SimulationSettings

STAND_IN_NAME = "a simulated stand-in for LoReLi II"
PUBLISHED_CELLS = 128
PUBLISHED_CHANNELS = 170
PUBLISHED_SIDE_MPC = 295.0
CENTRAL_REDSHIFT = 9.0
# Partly heated gas and many small bubbles: like their target, it is highly textured, in absorption and 62% neutral.
MODEL = SimulationSettings(
    little_h=0.678, omega_m=0.308, omega_b=0.0484, collapse="haloes", m_min=3e8, n_ion=26, r_mfp=2, log_lx=39.2
)
# Of ionised gas. With it, no two cells have the same brightness.
RESIDUAL_NEUTRAL_FRACTION = 1e-3


def simulate_textured_target(cells: int = PUBLISHED_CELLS, seed: int = 0, **changes: float) -> Lightcone:
    """Simulate at twice `cells` a side, and average 2 × 2 across the sky. `changes` replace fields of `MODEL`.

    With fewer `cells` than 128, the volume shrinks and the cells keep their size.
    """
    fraction = cells / PUBLISHED_CELLS
    settings = MODEL.replace(
        cells=2 * cells,
        side_mpc=PUBLISHED_SIDE_MPC * fraction,
        channels=2 * round(PUBLISHED_CHANNELS * fraction / 2),
        z_min=CENTRAL_REDSHIFT - fraction / 2,
        z_max=CENTRAL_REDSHIFT + fraction / 2,
        **changes,
    )
    universe = Universe(settings, seed)
    gas, volume = universe.compute_gas(settings), universe.volume
    gas = gas._replace(neutral_fraction=np.maximum(gas.neutral_fraction, RESIDUAL_NEUTRAL_FRACTION))
    cube = universe.compute_brightness(gas, settings.velocities).reshape(cells, 2, cells, 2, -1).mean((1, 3))
    return Lightcone(
        cube,
        2 * volume.cell_mpc,
        volume.redshifts,
        cosmology=volume.theory.cosmology,
        name=STAND_IN_NAME,
        metadata=history_record(volume.redshifts, universe.average_gas(gas)[0]),
    )
