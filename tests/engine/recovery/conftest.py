"""Fixtures that the tests of eorlab.recovery share."""

import pytest

import eorlab
from independent_foregrounds import add_foregrounds


@pytest.fixture(scope="session")
def lightcone():
    return eorlab.simulate(cells=32, side_mpc=96, z_min=7.5, z_max=7.97, n_ion=17, seed=2)


@pytest.fixture(scope="session")
def observation(lightcone):
    return eorlab.observe(lightcone)


@pytest.fixture(scope="session")
def foreground_observation(observation):
    return add_foregrounds(observation, 0)


@pytest.fixture(scope="session")
def result(observation):
    return eorlab.recover(observation)
