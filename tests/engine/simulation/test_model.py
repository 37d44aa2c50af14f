"""`simulate` and `Universe`."""

import tracemalloc
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import eorlab
from eorlab.cosmology import Cosmology
from eorlab.simulation.model import Universe, estimate_simulation_bytes, get_simulation_settings
from eorlab.simulation.settings import GridSettings, ModelSettings, SimulationSettings
from eorlab.statistics.settings import SpectrumSettings
from paths import TEST_DATA_DIRECTORY
from simulated_volumes import NEGLIGIBLE_SOURCES, build_cubic_volume, get_mean_neutral_fraction

pytestmark = pytest.mark.slow


def test_default_simulation_matches_published_volume_band_and_history():
    lightcone = eorlab.simulate()
    assert lightcone.shape == (128, 128, 128)
    assert lightcone.sides_mpc == pytest.approx((286.7,) * 3)
    assert lightcone.redshifts[[0, -1]] == pytest.approx([7.53, 8.51], abs=0.005)
    assert [get_mean_neutral_fraction(eorlab.coeval_box(z)) for z in (7.53, 8.51)] == pytest.approx(
        [0.34, 0.65], abs=0.015
    )
    assert lightcone.neutral_fraction[::127] == pytest.approx([0.34, 0.65], abs=0.03)
    assert (lightcone.brightness_temp == 0).mean() > 0.1


@pytest.mark.parametrize("template", ["const-zeta", "simple"])
def test_neutral_fraction_and_power_match_21cmfast(template):
    """The table is 21cmFAST 4.3.2's, from `benchmarks/real_cones.py FOLDER` and `benchmarks/simulator.py --table`."""
    reference = pd.read_csv(TEST_DATA_DIRECTORY / "21cmfast.csv").query("template == @template")
    bins, edges, volume = reference.filter(like="power"), np.geomspace(0.06, 0.7, 6), build_cubic_volume(64)
    k = np.sqrt(sum(axis**2 for axis in np.ix_(*[2 * np.pi * np.fft.fftfreq(64, 3)] * 3)))
    fractions, powers = [], []
    for seed, (row, _) in enumerate(product(reference.to_dict("records"), range(3))):
        lightcone = Universe(volume, seed).lightcone(
            ModelSettings(**{name: row[name] for name in ModelSettings.get_fields() if name in row})
        )
        power = (
            abs(np.fft.fftn(lightcone.brightness_temp - lightcone.brightness_temp.mean((0, 1)))) ** 2 * (3 / 64) ** 3
        )
        fractions.append(get_mean_neutral_fraction(lightcone))
        powers.append(np.histogram(k, edges, weights=power)[0] / np.histogram(k, edges)[0])
    fractions, powers = np.reshape(fractions, (-1, 3)).mean(1), np.reshape(powers, (len(reference), 3, -1)).mean(1)
    assert np.mean(fractions) == pytest.approx(reference.neutral_fraction.mean(), abs=0.02)
    assert np.std(fractions - reference.neutral_fraction) < 0.02
    excess = np.log(powers / bins.values)
    assert (abs(excess.mean(0)) < np.maximum(0.1, 2.5 * stats.sem(excess))).all()


def test_recorded_settings_and_seed_reproduce_lightcone():
    first, other = (eorlab.simulate(cells=32, seed=seed, n_ion=20, omega_m=0.3, slope=0.1) for seed in (3, 4))
    settings, seed = get_simulation_settings(first)
    assert Universe(settings, seed).lightcone(settings).fingerprint == first.fingerprint != other.fingerprint
    assert first.cosmology.omega_m == 0.3
    assert get_simulation_settings(eorlab.coeval_box(8.0, cells=32)) is None
    assert get_simulation_settings(Universe(first, seed).lightcone(settings))[1] == seed
    assert get_simulation_settings(Universe(first.between(7.6, 8.2), seed).lightcone(settings)) is None


def test_previous_model_lightcone_loads_without_simulation_settings():
    """The stored file was written by version 0.2.0's `simulate(cells=16, seed=2, n_ion=20)`."""
    old, new = eorlab.load(TEST_DATA_DIRECTORY / "first-model-cone.h5"), eorlab.simulate(cells=16, seed=2, n_ion=20)
    assert (old.shape, old.metadata["simulation"]["n_ion"], len(old.neutral_fraction)) == (new.shape, 20, 16)
    assert get_simulation_settings(old) is None
    assert eorlab.coeval_truth(old, eorlab.spherical_power(new).assign(redshift=8.0), SpectrumSettings()) == {}
    assert (
        get_simulation_settings(new.replace(metadata={"simulation": new.metadata["simulation"] | {"model": "other"}}))
        is None
    )


@pytest.mark.parametrize("velocities", ["gradient", "shift", "none"])
@pytest.mark.parametrize(
    ("sky_shape", "cell", "redshifts"),
    [
        ((37, 22), 2.0, np.linspace(7, 7.5, 31)),
        ((9, 15), 8.0, np.linspace(6, 12, 500)),
        ((120, 121), 1.5, [9, 9.001, 9.003, 9.01]),
    ],
)
def test_universe_matches_target_grid_and_cosmology(sky_shape, cell, redshifts, velocities):
    target = eorlab.Lightcone(
        np.ones((*sky_shape, len(redshifts))), cell, redshifts, cosmology=Cosmology(0.7, 0.28, 0.045)
    )
    lightcone = Universe(target, 0).lightcone(ModelSettings(velocities=velocities, **NEGLIGIBLE_SOURCES))
    assert (lightcone.shape, lightcone.cell_size_mpc, lightcone.cosmology) == (target.shape, cell, target.cosmology)
    np.testing.assert_array_equal(lightcone.redshifts, redshifts)
    neutral_mk = target.cosmology.neutral_brightness_mk(lightcone.redshifts)
    assert (lightcone.brightness_temp / neutral_mk).mean() == pytest.approx(1, abs=0.1)


def test_with_neutral_fraction_reaches_target():
    universe = Universe(build_cubic_volume(32), 0)
    model = universe.with_neutral_fraction(ModelSettings(m_turn=1e9, collapse="ellipsoidal"), 0.6)
    assert get_mean_neutral_fraction(universe.lightcone(model)) == pytest.approx(0.6, abs=0.003)
    assert universe.with_neutral_fraction(model, 1).n_ion == 1


@pytest.mark.parametrize("channels", [None, 256])
def test_memory_estimate_bounds_peak_usage(channels):
    settings = SimulationSettings(cells=64, side_mpc=143, z_max=8, channels=channels, r_mfp=100, velocities="shift")
    eorlab.simulate(cells=16)
    tracemalloc.start()
    Universe(settings, 0).lightcone(settings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.5 < peak / estimate_simulation_bytes(settings) < 1


@pytest.mark.parametrize("collapse", ["spherical", "ellipsoidal"])
@pytest.mark.parametrize(("side", "z_min", "z_max"), [(50, 5, 9), (3000, 7, 9), (200, 25, 30)])
def test_parameter_bounds_give_finite_lightcone(side, z_min, z_max, collapse):
    universe = Universe(GridSettings(cells=16, side_mpc=side, z_min=z_min, z_max=z_max), 0)
    names = ("m_min", "n_ion", "r_mfp", "slope", "m_turn")
    for values in product(*(ModelSettings.param[name].bounds for name in names)):
        lightcone = universe.lightcone(ModelSettings(collapse=collapse, **dict(zip(names, values, strict=True))))
        assert lightcone.fault is None
        assert lightcone.brightness_temp.min() >= 0
        assert lightcone.neutral_fraction is not None
