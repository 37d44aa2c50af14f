"""The `paper` preset."""

import numpy as np
import pytest
from scipy import ndimage

import eorlab
from eorlab.synthesis.published_target import PublishedTarget
from lightcones import create_white_noise, load_demo_cutout

pytestmark = pytest.mark.slow

SHAPE = (24, 24, 24)
K_EDGES = np.geomspace(0.25, 1.2, 5)


def create_run(lightcone, iterations, **settings):
    settings = eorlab.SynthesisSettings(preset="paper", iterations=iterations, threads=1, device="cpu", **settings)
    return eorlab.Synthesis(lightcone, settings)


def measure_power_ratio(run):
    return (
        eorlab.spherical_power(run.result(), K_EDGES).power / eorlab.spherical_power(run.target, K_EDGES).power
    ).values


@pytest.fixture(scope="module")
def lognormal():
    field = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=SHAPE), 0.8, mode="wrap")
    return eorlab.Lightcone.from_box(np.exp(0.4 * field / field.std()), 2.0, 8.0)


def test_published_method_matches_power_and_histogram_of_lognormal_field(lognormal):
    run = create_run(lognormal, 30)
    losses = [step.loss for step in run.steps()]
    assert (np.diff(losses) <= 0).all()
    assert losses[-1] < 0.01 * losses[0]
    np.testing.assert_allclose(measure_power_ratio(run), 1, atol=0.15)
    realisation = run.result()
    assert realisation.brightness_temp.std() == pytest.approx(lognormal.brightness_temp.std(), rel=0.01)
    assert realisation.metadata["synthesis"]["traits"] == {"periodic": "xy", "match_brightness": "no"}
    assert realisation.metadata["synthesis"]["loss"] == losses[-1]
    expected, actual = (np.fft.rfftn(cube - cube.mean()) for cube in (lognormal.brightness_temp, run.snapshot()))
    for modes, (low, high) in (
        (np.s_[..., :2], (0.7, 1)),
        (np.s_[:2, :2], (0.7, 1)),
        (np.s_[3:-3, :, 3:], (-0.1, 0.1)),
    ):
        correlation = np.vdot(expected[modes], actual[modes]).real / np.linalg.norm(expected[modes])
        assert low < correlation / np.linalg.norm(actual[modes]) < high


def test_copied_modes_are_those_below_first_wavelet_on_either_axis():
    copied = PublishedTarget(create_white_noise(SHAPE), eorlab.SynthesisSettings(preset="paper")).copied_modes
    assert copied[..., :2].all()
    assert (copied[..., 2:].sum((0, 1)) == 9).all()


def test_exact_zeros_select_brightness_constraints_and_give_no_speckle():
    target = load_demo_cutout(SHAPE)
    run = create_run(target, 40)
    assert "brightness C00" in list(run.steps())[-1].terms
    cube = run.result().brightness_temp
    assert run.result().metadata["synthesis"]["traits"]["match_brightness"] == "yes"
    assert (cube == 0).sum() == (target.brightness_temp == 0).sum()
    np.testing.assert_allclose(measure_power_ratio(run), 1, atol=0.1)
    actual_edges, expected_edges = (np.diff(values == 0, axis=0).mean() for values in (cube, target.brightness_temp))
    assert actual_edges < 1.6 * expected_edges  # independent cells would give about 4 times as many


@pytest.mark.parametrize(("smoothing", "cause"), [(0, "of its cells have one value"), (0.01, "small-scale power")])
def test_published_method_warns_where_it_adds_speckle(smoothing, cause):
    target = load_demo_cutout(SHAPE)
    cube = target.brightness_temp + smoothing * ndimage.gaussian_filter(target.brightness_temp, 4)
    with pytest.warns(UserWarning, match=f"adds speckle.*{cause}.*`match_brightness='yes'`"):
        next(create_run(target.replace(brightness_temp=cube), 5, match_brightness="no").steps())


def test_scattering_spectra_are_matched_on_request():
    run = create_run(create_white_noise((16, 16, 16)).replace(name="noise"), 10, scattering_spectra=True, periodic="x")
    first, *_, last = run.steps()
    assert last.terms["S3, S4"] < 0.5 * first.terms["S3, S4"]


@pytest.mark.parametrize("settings", [{"scattering_spectra": True}, {"match_brightness": "yes"}])
def test_options_of_paper_preset_are_rejected_for_other_presets(settings):
    with pytest.raises(eorlab.EorlabError, match="Add `preset='paper'`"):
        eorlab.synthesise(create_white_noise(SHAPE), **settings)
