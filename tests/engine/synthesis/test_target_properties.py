import numpy as np
import pytest
from scipy import ndimage

import eorlab
from lightcones import create_white_noise, load_demo_cutout

pytestmark = pytest.mark.slow

FAST_SETTINGS = {"threads": 1, "device": "cpu", "iterations": 5}


def get_target_properties(lightcone):
    return lightcone.metadata["synthesis"]["traits"]


@pytest.fixture(scope="module")
def target_and_realisation():
    lightcone = load_demo_cutout((20, 20, 16))
    return lightcone, eorlab.synthesise(lightcone, **FAST_SETTINGS)


def test_detected_properties_are_recorded_and_reproduce_cube_as_settings(target_and_realisation):
    lightcone, baseline = target_and_realisation
    assert get_target_properties(baseline) == {"walls": "sharp", "flats": "yes", "periodic": "none"}
    assert np.array_equal(
        eorlab.synthesise(lightcone, **FAST_SETTINGS | get_target_properties(baseline)).brightness_temp,
        baseline.brightness_temp,
    )


def test_single_periodic_axis_is_detected():
    cube = ndimage.gaussian_filter(create_white_noise((32, 16, 16)).brightness_temp, (1.5, 1.5, 0), mode="wrap")[:16]
    realisation = eorlab.synthesise(eorlab.Lightcone.from_box(cube, 2.0, 8.0), preset="preview", **FAST_SETTINGS)
    assert get_target_properties(realisation) == {"walls": "soft", "flats": "no", "periodic": "y"}


@pytest.mark.parametrize(("name", "value"), [("walls", "soft"), ("flats", "no"), ("periodic", "x")])
def test_property_override_applies_and_persists_in_checkpoint(name, value, target_and_realisation, tmp_path):
    lightcone, baseline = target_and_realisation
    eorlab.Synthesis(lightcone, eorlab.SynthesisSettings(**FAST_SETTINGS, **{name: value})).save_checkpoint(
        tmp_path / "run.npz"
    )
    run = eorlab.Synthesis(lightcone, eorlab.SynthesisSettings(**FAST_SETTINGS))
    run.restore(tmp_path / "run.npz")
    list(run.steps())
    realisation = run.result()
    assert get_target_properties(realisation)[name] == value
    assert not np.array_equal(realisation.brightness_temp, baseline.brightness_temp)
