"""Channels, and lightcones longer than they are wide."""

import numpy as np
import pytest

import eorlab
from eorlab.simulation.model import Universe
from eorlab.simulation.settings import GridSettings, ModelSettings


@pytest.mark.parametrize("velocities", ["gradient", "shift"])
@pytest.mark.parametrize("even_in", ["distance", "frequency"])
def test_finer_channels_preserve_mean_brightness(even_in, velocities):
    coarse = eorlab.simulate(cells=32, velocities=velocities)
    fine = eorlab.simulate(cells=32, velocities=velocities, channels=512, even_in=even_in)
    steps = np.diff(fine.frequencies_mhz if even_in == "frequency" else fine.distances_mpc)
    assert fine.shape == (32, 32, 512)
    np.testing.assert_allclose(steps, steps.mean(), rtol=1e-6)
    assert fine.brightness_temp.mean() == pytest.approx(coarse.brightness_temp.mean(), rel=0.01)
    if even_in == "distance":
        np.testing.assert_allclose(
            fine.brightness_temp.reshape(32, 32, 32, 16).mean(3), coarse.brightness_temp, atol=0.01
        )


def test_long_lightcone_spans_reionisation_without_repetition():
    lightcone = eorlab.simulate(cells=32, z_min=6, z_max=12)
    history = lightcone.metadata["neutral_fraction"]
    assert history[0] < 0.05 < 0.9 < history[-1]
    far = lightcone.brightness_temp[..., -64:] - lightcone.brightness_temp[..., -64:].mean((0, 1))
    assert abs(np.corrcoef(far[..., :32].ravel(), far[..., 32:].ravel())[0, 1]) < 0.1


@pytest.mark.parametrize("redshift", [6.8, 8, 11])
def test_long_lightcone_matches_coeval_box_at_each_redshift(redshift):
    universe, model = Universe(GridSettings(cells=32, side_mpc=128, z_min=6, z_max=12), 0), ModelSettings()
    lightcone, box = universe.lightcone(model), universe.at(redshift).lightcone(model)
    centre = abs(lightcone.redshifts - redshift).argmin()
    channels = slice(centre - 4, centre + 5)
    assert lightcone.neutral_fraction[channels].mean() == pytest.approx(box.neutral_fraction[channels].mean(), abs=0.02)
    assert lightcone.brightness_temp[..., channels].std() == pytest.approx(
        box.brightness_temp[..., channels].std(), rel=0.03
    )
    assert np.corrcoef(*(cube.brightness_temp[..., channels].ravel() for cube in (lightcone, box)))[0, 1] > 0.95
