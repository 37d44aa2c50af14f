"""The density field."""

import numpy as np
import pytest
from scipy import stats

import eorlab
from eorlab.simulation.model import Universe
from eorlab.simulation.settings import GridSettings, ModelSettings
from simulated_volumes import build_cubic_volume, get_mean_neutral_fraction


def test_density_variance_and_skewness_match_21cmfast():
    """A 21cmFAST box of 64³ cells of 3 Mpc at z = 7.8 has a standard deviation of 0.239 and a skewness of 1.05."""
    matter = Universe(build_cubic_volume(64).to_coeval(7.8), 0).matter
    density = matter.density.ravel() * matter.growth[0]
    assert (density.std(), stats.skew(density)) == pytest.approx((0.239, 1.05), rel=0.1)


def test_linearly_evolved_coeval_box_matches_direct_simulation():
    universe, model = Universe(GridSettings(cells=48), 1), ModelSettings()
    reused, direct = (
        coeval.lightcone(model) for coeval in (universe.at(7.7), Universe(universe.volume.to_coeval(7.7), 1))
    )
    assert get_mean_neutral_fraction(reused) == pytest.approx(get_mean_neutral_fraction(direct), abs=0.003)
    np.testing.assert_allclose(*(eorlab.spherical_power(coeval, 4).power for coeval in (reused, direct)), rtol=0.03)
