"""Redshift-space distortions."""

import numpy as np
import pytest

import eorlab
from eorlab.simulation.settings import SimulationSettings
from eorlab.simulation.volume import Volume
from simulated_volumes import NEGLIGIBLE_SOURCES


@pytest.mark.parametrize(
    ("velocities", "boost", "quadrupole"), [("gradient", 28 / 15, 50 / 49), ("shift", 28 / 15, 50 / 49), ("none", 1, 0)]
)
def test_neutral_gas_power_matches_linear_kaiser_spectrum(velocities, boost, quadrupole):
    settings = SimulationSettings(cells=64, side_mpc=300, velocities=velocities, sigma_8=0.6, **NEGLIGIBLE_SOURCES)
    boxes, theory = [eorlab.coeval_box(8.0, settings, seed) for seed in range(6)], Volume.from_settings(settings).theory
    mean = theory.cosmology.neutral_brightness_mk(8.0)
    assert boxes[0].brightness_temp.mean() == pytest.approx(mean, rel=0.01 if velocities == "gradient" else 1e-3)
    spectra = [eorlab.evolving_power(box, [0.06, 0.09], redshift_bins=1).squeeze() for box in boxes]
    linear = mean**2 * theory.compute_growth_factor(8.0) ** 2 * theory.compute_power(spectra[0].k.values)
    assert np.mean([spectrum.power for spectrum in spectra]) == pytest.approx(boost * linear, rel=0.15)
    assert np.mean([spectrum.quadrupole / spectrum.power for spectrum in spectra]) == pytest.approx(
        quadrupole, abs=0.25
    )
