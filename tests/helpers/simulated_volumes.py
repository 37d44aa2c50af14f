"""Volumes and settings that the tests of the simulator share."""

import numpy as np

from eorlab.cosmology import Cosmology
from eorlab.simulation.linear_theory import LinearTheory
from eorlab.simulation.volume import Volume

PLANCK = LinearTheory(Cosmology())


NEGLIGIBLE_SOURCES = {"n_ion": 1, "m_min": 1e11}


def get_mean_neutral_fraction(lightcone):
    return lightcone.neutral_fraction.mean()


def build_cubic_volume(cell_count, z_min=7.5):
    distances = PLANCK.cosmology.distance(z_min) + 3.0 * np.arange(cell_count)
    return Volume.from_channels((cell_count, cell_count), 3.0, PLANCK.cosmology.redshift_at(distances), PLANCK)
