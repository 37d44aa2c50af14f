"""Mass assignment."""

from itertools import product

import numpy as np

from eorlab.simulation.deposit import deposit_mass


def test_deposit_mass_matches_particle_loop():
    shape = (5, 4, 6)
    displacements = list(np.random.default_rng(0).normal(0, 2.5, (3, *shape)).astype(np.float32))
    expected = np.zeros(shape)
    for cell, offset in product(np.ndindex(shape), product((-1 / 3, 0, 1 / 3), repeat=3)):
        position = np.add(cell, offset) + [displacement[cell] for displacement in displacements]
        for corner in np.floor(position).astype(int) + list(product((0, 1), repeat=3)):
            expected[tuple(corner % shape)] += np.prod(1 - abs(position - corner)) / 27
    np.testing.assert_allclose(deposit_mass(displacements), expected, atol=1e-5)
