"""Telescope, Recovery and Inference, with their captions and scripts, read one observation."""

import re

import numpy as np
import pytest

import eorlab
from eorlab_dashboard import Lab
from eorlab_dashboard.app.links import get_fit_view
from eorlab_dashboard.tabs import inference, recovery
from eorlab_dashboard.tabs.base.observation import is_noise_free
from eorlab_dashboard.workspace.store import Artifact
from lightcones import load_demo_cutout

pytestmark = pytest.mark.slow

SKY = load_demo_cutout((16, 16, 24)).replace(cell_size_mpc=12.0)
DISPLAY_SETTINGS = {"resolution_arcmin", "resolution_mhz"}
# For each setting: the values that differ from the default, and the text that a caption must then contain.
CASES = {
    "hours": ({"hours": 104.0}, "104 h of"),
    "layout": ({"layout": "AA4"}, "of AA4"),
    "sensitivity": ({"sensitivity": "SKAO"}, "SKAO's"),
    "declination_deg": ({"declination_deg": -45.0}, "declination -45°"),
    "hours_per_day": ({"hours_per_day": 2.0}, "2 h a day"),
    "latitude_deg": ({"latitude_deg": -10.0}, "latitude -10°"),
    "min_baselines": ({"min_baselines": 500.0}, "at least 500 baselines"),
    "wedge_deg": ({"wedge_deg": 30.0}, "wedge cut to 30°"),
    "wedge_buffer_h_mpc": ({"wedge_deg": 30.0, "wedge_buffer_h_mpc": 0.3}, "wedge buffer 0.3 h/Mpc"),
    "seed": ({"seed": 5}, "noise seed 5"),
    "foregrounds": ({"foregrounds": True}, "with foregrounds"),
}


class EngineCallError(eorlab.EorlabError):
    """Raised by a stub of an engine function, once it has recorded its lightcone."""


@pytest.fixture
def lab():
    lab = Lab(SKY)
    yield lab
    lab.close()


@pytest.fixture
def engine_inputs(monkeypatch):
    """The lightcone last passed to recovery ("recover") and to inference ("infer"). Both engine calls are stubbed."""
    inputs = {}

    def create_recorder(name):
        def record_call(lightcone, *arguments, **options):
            inputs[name] = lightcone
            raise EngineCallError(name)

        return record_call

    monkeypatch.setattr(recovery, "recover", create_recorder("recover"))
    monkeypatch.setattr(eorlab, "recover", create_recorder("recover"))
    monkeypatch.setattr("eorlab_dashboard.workspace.tasks.infer_per_statistic", create_recorder("infer"))
    monkeypatch.setattr(inference, "_sample_preview_posterior", lambda lightcone: {})
    return inputs


def run_script(tab):
    variables = {"cone": SKY}
    exec(tab.code(), variables)
    return variables


def check_tabs(lab, engine_inputs, expected, caption_text):
    lab.inference.start()
    lab.wait()
    assert engine_inputs.pop("infer").fingerprint == expected.fingerprint
    assert run_script(lab.inference)["observed"].fingerprint == expected.fingerprint
    for run_recovery in (lab.recovery.run, lambda: run_script(lab.recovery)):
        with pytest.raises(EngineCallError):
            run_recovery()
        assert engine_inputs.pop("recover").fingerprint == expected.fingerprint
    assert caption_text in lab.state.find_job("chains").record.details["fitted"]
    assert caption_text in lab.inference.get_caption("corner")
    assert caption_text in lab.recovery.get_caption("power")
    assert caption_text in lab.telescope.get_caption("observed_sky")


def test_cases_cover_every_setting():
    assert CASES.keys() == eorlab.ObserveSettings.get_fields().keys() - DISPLAY_SETTINGS | {"seed", "foregrounds"}


@pytest.mark.parametrize("name", CASES)
def test_setting_reaches_every_tab_caption_and_script(lab, engine_inputs, name):
    changes, caption_text = CASES[name]
    expected = eorlab.observe(SKY, **changes)
    baseline = eorlab.observe(SKY, **{key: value for key, value in changes.items() if key != name})
    assert expected.fingerprint != baseline.fingerprint
    assert caption_text not in lab.observation.describe()
    lab.telescope.param.update(changes)
    lab.telescope.set_viewer("test", True)
    lab.wait()
    assert lab.telescope.observation.fingerprint == expected.fingerprint
    assert run_script(lab.telescope)["observation"].fingerprint == expected.fingerprint
    check_tabs(lab, engine_inputs, expected, caption_text)

    lab.telescope.adopt()
    assert lab.cone.fingerprint == expected.fingerprint
    assert "still use" not in lab.telescope.messages.html
    check_tabs(lab, engine_inputs, expected, caption_text)


def test_smoothing_applies_only_to_telescope_images(lab, engine_inputs):
    lab.telescope.param.update(resolution_arcmin=9.0, resolution_mhz=0.5)
    smoothed = eorlab.observe(SKY, resolution_arcmin=9.0, resolution_mhz=0.5)
    assert lab.telescope.run()["smoothed"].fingerprint == smoothed.fingerprint
    assert "smoothed to 9′, smoothed over 0.5 MHz" in lab.telescope.get_caption("observed_sky")
    assert "smoothed" not in lab.recovery.get_caption("power") + lab.inference.get_caption("corner")
    check_tabs(lab, engine_inputs, eorlab.observe(SKY), "1000 h")
    lab.telescope.adopt()
    assert lab.cone.fingerprint == eorlab.observe(SKY).fingerprint
    assert lab.evolution.run()["spectra"]["eps"].power.notnull().any()


def test_adopted_observation_ignores_later_settings_and_shows_notice(lab, engine_inputs):
    lab.telescope.adopt()
    lab.hours = 104.0
    assert lab.observation.settings.hours == 1000
    assert lab.state.planned_observation.settings.hours == 104
    assert "still use bubbles.npz, observed for 1000 h" in lab.telescope.messages.html


def test_foregrounds_disable_preview_and_emulated_spectra(monkeypatch):
    monkeypatch.setattr(
        inference, "infer_per_statistic", lambda *arguments: pytest.fail("the preview would simulate new mocks")
    )
    lab = Lab(eorlab.simulate())
    lab.foregrounds = True
    assert lab.inference.run()["first_look"] == {}
    assert "foregrounds" in lab.inference.figures["model"].content
    lab.inference.statistic = "eps"
    with pytest.raises(eorlab.EorlabError, match="foregrounds"):
        lab.inference.start()
    lab.close()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (SKY.brightness_temp, True),
        (-3 * SKY.brightness_temp, True),
        (SKY.brightness_temp - SKY.brightness_temp.mean((0, 1)), True),
        (SKY.with_flags([3]).brightness_temp, True),
        (eorlab.observe(SKY, hours=1e5).brightness_temp, False),
        (eorlab.observe(SKY, resolution_arcmin=6).brightness_temp, False),
        (eorlab.observe(SKY, foregrounds=True).brightness_temp + 3e5, False),
        (SKY.brightness_temp + np.random.default_rng(0).normal(size=SKY.shape), False),
    ],
)
def test_is_noise_free(values, expected):
    assert is_noise_free(SKY.replace(brightness_temp=values, metadata={})) is expected


def test_unrecorded_data_are_not_observed_again_unless_declared_a_sky(lab):
    lab.cone = data = eorlab.observe(SKY).replace(metadata={})
    assert lab.telescope.run()["observation"] is data
    assert lab.inference.build_script().count("eorlab.observe") == 0
    with pytest.raises(eorlab.EorlabError, match="no record of its noise"):
        lab.recovery.run()
    assert lab.recovery.observation.fingerprint == data.fingerprint
    assert "A noise-free sky" in lab.recovery.messages.html
    for figures in (lab.telescope.figures, lab.recovery.figures):
        assert all(isinstance(figures[name].content, str) for name in figures if name.startswith("true"))

    lab.cube_type = "sky"
    assert lab.telescope.run()["observation"].fingerprint == eorlab.observe(data).fingerprint
    assert "cube_type=sky" in lab.link()
    lab.cone = eorlab.observe(SKY, seed=1).replace(metadata={})
    assert (lab.cube_type, lab.observation.sky) == ("auto", None)
    lab.cone = data
    assert lab.observation.sky is data


def test_view_of_a_fit_from_version_0_3_selects_the_data_that_were_fitted():
    details = {"view": {"hours": 104.0, "foregrounds": True}, "statistics": ["eps", "sps"]}
    expected = {"hours": 104.0, "cube_type": "sky", "inference.statistic": "eps", "tab": "Inference"}
    assert get_fit_view(Artifact("fit", "id", "key", "title", details)) == expected
    details["view"]["cube_type"] = "sky"
    assert get_fit_view(Artifact("fit", "id", "key", "title", details)) == expected | {"foregrounds": True}


@pytest.mark.parametrize("offset_mk", [0, -10])
def test_other_line_is_rejected_by_21cm_tabs_and_axis_uses_its_rest_frequency(offset_mk):
    noise = offset_mk * np.random.default_rng(0).random(SKY.shape)
    lab = Lab(SKY.replace(brightness_temp=SKY.brightness_temp + noise, rest_frequency_mhz=1900536.9))
    for tab in (lab.telescope, lab.recovery, lab.inference):
        with pytest.raises(eorlab.EorlabError, match="only the 21-cm line"):
            tab.run()
        assert tab.messages.html.count("<p") == 1
        assert "“Rest frequency (MHz)”" in tab.messages.html
        assert not [name for name, figure in tab.figures.items() if figure.dimmed]
    lab.lightcone.run()
    (top_axis,) = lab.lightcone.figures["line_of_sight"].content.opts.get("plot").kwargs["hooks"]
    redshift, frequency = re.findall(r"[\d.]+", next(iter(top_axis.ticks.values())))
    assert float(frequency) == pytest.approx(1900536.9 / (1 + float(redshift)), abs=0.1)
    lab.close()
