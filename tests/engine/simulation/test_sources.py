"""The collapsed fraction."""

import numpy as np
import pytest
from scipy import special

from eorlab.simulation.settings import ModelSettings
from eorlab.simulation.sources import compute_collapsed_fraction
from simulated_volumes import PLANCK


def test_collapsed_fraction_matches_direct_mass_integral():
    model, radius, growth, density = ModelSettings(m_min=1e8, m_turn=1e9, slope=0.3), 5.0, 0.14, 1.5
    masses = np.geomspace(1e8, PLANCK.compute_enclosed_mass(radius) * 0.999, 4000)
    excess_variance = PLANCK.compute_variance(masses) - PLANCK.compute_variance(PLANCK.compute_enclosed_mass(radius))
    cumulative_fraction = special.erfc((1.686 / growth - density) / np.sqrt(2 * excess_variance))
    expected = -np.trapezoid((masses / 1e10) ** 0.3 * np.exp(-1e9 / masses), cumulative_fraction)
    actual = compute_collapsed_fraction(model, PLANCK, np.array([radius]), np.array([growth]), np.array([[density]]))
    assert actual.item() == pytest.approx(expected, rel=1e-3)
