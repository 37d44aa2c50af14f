"""Other spectral lines are far fainter or brighter than 21 cm, and have other rest frequencies."""

import numpy as np
import pytest

import eorlab
from lightcones import FAST_SYNTHESIS_OPTIONS, load_demo_cutout

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_scaled_target_gives_scaled_realisation(preset):
    target = load_demo_cutout((16, 16, 20))
    values = target.brightness_temp
    expected, *results = (
        eorlab.synthesise(target.replace(brightness_temp=values * scale), 1, preset=preset, iterations=8, threads=1)
        for scale in (1, 1e-9, 1e6, 1e-25)
    )
    for scale, actual in zip((1e-9, 1e6, 1e-25), results, strict=True):
        assert actual.metadata["synthesis"]["traits"] == expected.metadata["synthesis"]["traits"]
        assert (
            np.median(abs(actual.brightness_temp / scale - expected.brightness_temp)[values > 0]) < 1e-3 * values.std()
        )


def test_realisation_inherits_rest_frequency_and_cosmology(tmp_path):
    cosmology = eorlab.Cosmology(sigma_8=0.9, n_s=0.95)
    target = load_demo_cutout((16, 16, 16)).replace(rest_frequency_mhz=1665.4018, cosmology=cosmology)
    settings = eorlab.SynthesisSettings(**FAST_SYNTHESIS_OPTIONS)
    list(eorlab.synthesise_ensemble(target, tmp_path, 1, settings))
    realisation = eorlab.load(tmp_path / "realisation-000.h5")
    assert (realisation.rest_frequency_mhz, realisation.cosmology) == (1665.4018, cosmology)
    with pytest.raises(eorlab.EorlabError, match="another target"):
        list(eorlab.synthesise_ensemble(target.replace(rest_frequency_mhz=1667.359), tmp_path, 2, settings))
    with pytest.raises(eorlab.EorlabError, match="differs in sigma_8"):
        list(eorlab.synthesise_ensemble(target.replace(cosmology=eorlab.Cosmology(n_s=0.95)), tmp_path, 2, settings))


def test_record_without_sigma_8_matches_target_with_any_sigma_8(tmp_path):
    target = load_demo_cutout((16, 16, 16))
    realisation = eorlab.synthesise(target, **FAST_SYNTHESIS_OPTIONS)
    record = realisation.metadata["synthesis"]
    cosmology = {name: value for name, value in record["cosmology"].items() if name not in ("sigma_8", "n_s")}
    stored = realisation.replace(metadata={"synthesis": record | {"cosmology": cosmology}})
    eorlab.save(stored, tmp_path / "realisation-000.h5")
    target = target.replace(cosmology=eorlab.Cosmology(**cosmology, sigma_8=0.8347))
    steps = eorlab.synthesise_ensemble(target, tmp_path, 2, eorlab.SynthesisSettings(**FAST_SYNTHESIS_OPTIONS))
    assert [step.written.name for step in steps if step.written] == ["realisation-001.h5"]
