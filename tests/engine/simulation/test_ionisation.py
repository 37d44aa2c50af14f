"""Excursion-set ionisation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import eorlab
from eorlab.simulation.model import Universe
from eorlab.simulation.settings import ModelSettings
from eorlab.simulation.sources import compute_photons_per_atom
from eorlab.simulation.volume import Volume
from simulated_volumes import PLANCK, get_mean_neutral_fraction


@pytest.mark.parametrize("sky_shape", [(32, 32), (35, 28)])
def test_ionisation_thresholds_match_direct_excursion_set(sky_shape):
    universe = Universe(Volume.from_channels(sky_shape, 3.0, np.linspace(7.7, 8, 32), PLANCK).to_coeval(7.8), 0)
    matter, volume = universe.matter, universe.volume
    radii, growth = matter.get_filter_radius(np.arange(16)), PLANCK.compute_growth_factor(7.8)
    model = ModelSettings(r_mfp=radii[-1] * 1.1**0.5, velocities="none")
    axes = (
        2 * np.pi * np.fft.fftfreq(*axis_grid) for axis_grid in zip(volume.shape, volume.cell_sizes_mpc, strict=True)
    )
    k, photons = np.sqrt(sum(axis**2 for axis in np.ix_(*axes))), []
    for radius in radii:
        in_passband = (k * radius * 0.413567 <= 1) | (radius == radii[0])
        erfc_scale = np.sqrt(
            2 * (PLANCK.compute_variance(model.m_min) - PLANCK.compute_variance(PLANCK.compute_enclosed_mass(radius)))
        )
        collapsed = special.erfc(
            (1.686 / growth - np.fft.ifftn(np.fft.fftn(matter.density) * in_passband).real).clip(0) / erfc_scale
        )
        photons.append(collapsed / collapsed.mean() * compute_photons_per_atom(model, PLANCK, 7.8))
    expected = np.where(np.max(photons, 0) >= 1, 0, 1 - photons[0])
    neutral_mk = PLANCK.cosmology.neutral_brightness_mk(7.8) * (1 + growth * matter.density)
    lightcone = universe.lightcone(model)
    assert 0.3 < expected.mean() < 0.7
    assert abs(lightcone.brightness_temp / neutral_mk - expected).mean() < 0.01
    np.testing.assert_allclose(lightcone.neutral_fraction, expected.mean((0, 1)), atol=0.012)


@given(st.floats(10e8, 30e8), st.floats(16, 30), st.floats(15, 25))
def test_ionisation_is_monotonic_in_source_parameters(m_min, n_ion, r_mfp):
    values = {"cells": 32, "m_min": m_min, "n_ion": n_ion, "r_mfp": r_mfp}
    baseline = eorlab.simulate(**values)
    for change in ({"n_ion": 1.1 * n_ion}, {"r_mfp": 1.1 * r_mfp}):
        assert (eorlab.simulate(**values | change).brightness_temp <= baseline.brightness_temp + 1e-4).all()
    assert get_mean_neutral_fraction(eorlab.simulate(**values | {"m_min": 0.9 * m_min})) < get_mean_neutral_fraction(
        baseline
    )


@pytest.mark.parametrize(
    ("name", "span"),
    [("m_min", (1e9, 3e9)), ("n_ion", (16, 30)), ("r_mfp", (15, 25)), ("slope", (-0.3, 0.3)), ("m_turn", (0, 2e9))],
)
def test_power_varies_smoothly_with_each_parameter(name, span):
    lightcones = [eorlab.simulate(cells=64, **{name: sample}) for sample in np.linspace(*span, 25)]
    for curve in (
        np.log([eorlab.spherical_power(sample, [0.15, 0.5]).power[0] for sample in lightcones]),
        [get_mean_neutral_fraction(sample) for sample in lightcones],
    ):
        assert np.ptp(curve) > 0.005
        assert abs(np.diff(curve, 2)).max() < 0.08 * np.ptp(curve)  # a jump between filters would give about 0.2
