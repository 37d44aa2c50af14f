"""Linear theory, against direct integrals and 21cmFAST."""

import numpy as np
import pytest
from scipy import integrate, special

from eorlab.cosmology import Cosmology
from eorlab.simulation.linear_theory import LinearTheory
from eorlab.simulation.settings import ModelSettings
from eorlab.simulation.sources import ZETA_PER_N_ION, compute_photons_per_atom
from simulated_volumes import PLANCK


def test_sigma_and_photons_per_atom_match_21cmfast():
    """Expected values are from 21cmFAST's `evaluate_sigma`, and `nion_unconditional_acg` at z = 7.8 for each model."""
    sigma = np.sqrt(PLANCK.compute_variance([1e8, 1e9, 1e10, 1e12]))
    assert sigma == pytest.approx([5.8202, 4.7960, 3.8440, 2.2059], rel=1e-4)
    constant = ModelSettings(m_min=1e9, n_ion=35 / ZETA_PER_N_ION)
    turnover = ModelSettings(m_min=1e7, m_turn=10**8.7, n_ion=5000 * 10**-2.3 / ZETA_PER_N_ION)
    assert [compute_photons_per_atom(model, PLANCK, 7.8) for model in (constant, turnover)] == pytest.approx(
        [0.8164, 0.6697], 5e-3
    )


def test_growth_factor_and_sigma_8_match_direct_integrals():
    theory = LinearTheory(Cosmology(0.7, 0.25, 0.04, sigma_8=0.9, n_s=1.0))

    def integrate_growth(a):
        return np.sqrt(0.25 / a**3 + 0.75) * integrate.quad(lambda x: (0.25 / x + 0.75 * x**2) ** -1.5, 0, a)[0]

    assert theory.compute_growth_factor(8) == pytest.approx(integrate_growth(1 / 9) / integrate_growth(1), rel=3e-3)
    k = np.geomspace(1e-4, 50, 20000)
    window = 3 * special.spherical_jn(1, k * 8 / 0.7) / (k * 8 / 0.7)
    assert np.trapezoid(theory.compute_power(k) * (k * window) ** 2, k) / (2 * np.pi**2) == pytest.approx(
        0.81, rel=1e-3
    )
