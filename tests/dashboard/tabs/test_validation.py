import numpy as np
import pytest
import xarray as xr

import eorlab
from lab_helpers import run_synthesis

pytestmark = pytest.mark.slow


def test_realisations_are_validated_only_against_their_target(lab, lightcone):
    run_synthesis(lab, count=2)
    assert [realisation.metadata["synthesis"]["settings"]["seed"] for realisation in lab.ensemble] == [0, 1]
    assert lab.validation.run()["results"]["histogram"].sizes["realisation"] == 2
    lab.synthesis.start()
    lab.cone = lightcone.between(8.5, 8.65)
    assert lab.validation.results is None
    lab.wait()
    assert lab.ensemble == []
    lab.cone = lightcone
    assert len(lab.ensemble) == 4


@pytest.mark.parametrize("name", ["constant.npz", "tiny.npz"])
def test_validation_accepts_constant_and_tiny_cubes(lab, name):
    lab.lightcone.open(name)
    lab.wait()
    lab.validation.create_layout().get_root()
    for section in lab.validation.sections:
        lab.validation.section = section
        lab.validation.run()
    assert [name for name, figure in lab.validation.figures.items() if isinstance(figure.content, str)] == [
        "correlation"
    ]
    assert "needs 3 realisations" in lab.validation.figures["correlation"].content


def test_validation_omits_bubble_figures_for_observation(lab, lightcone):
    lab.cone = eorlab.observe(lightcone, resolution_arcmin=3)
    lab.validation.twins = 1
    reason = lab.validation.run()["results"]["scorecard"].left_out
    assert "observ" in reason
    assert [lab.validation.figures[name].content for name in ("ionised_history", "bubble_sizes")] == [reason] * 2


def test_validation_directory_and_z_range_are_stored_per_lightcone(lab, lightcone, data_directory):
    def count_realisations():
        return lab.validation.run()["results"]["histogram"].sizes["realisation"]

    lab.validation.param.update(saved="made", z_range=(8.55, 8.7), twins=1)
    assert count_realisations() == 2
    run_synthesis(lab)
    assert count_realisations() == 2

    lab.cone = eorlab.gaussian_twin(lightcone)
    assert (lab.validation.saved, lab.validation.z_range, count_realisations()) == (None, None, 0)
    lab.validation.param.update(saved="made", z_range=(8.55, 8.7))
    assert count_realisations() == 0
    assert "another lightcone" in lab.validation.messages.html
    lab.cone = lightcone
    assert (lab.validation.saved, count_realisations()) == ("made", 2)


def test_validation_tab_scorecard_matches_validate(lab, lightcone, data_directory):
    lab.validation.saved = "made"
    xr.testing.assert_allclose(
        lab.validation.run()["results"]["scorecard"], eorlab.validate(lightcone, data_directory / "made")["scorecard"]
    )


def test_large_target_is_validated_with_one_surrogate_then_all(lab, lightcone, monkeypatch):
    monkeypatch.setattr("eorlab_dashboard.tabs.validation.LARGE_CELL_COUNT", 0)
    lab.validation.param.update(twins=3, seed=71)
    histograms = []
    lab.validation.param.watch(lambda event: histograms.append(event.new["histogram"]), "results")
    lab.validation.run()
    expected = eorlab.validate(lightcone, [eorlab.gaussian_twin(lightcone)], twins=3, seed=71)["histogram"]
    assert [bool(result.twin_scatter.count()) for result in histograms] == [False, True]
    np.testing.assert_array_equal(histograms[1].twin_scatter, expected.twin_scatter)


def test_long_target_is_previewed_around_the_channel_and_then_validated_whole(lab, lightcone, monkeypatch):
    monkeypatch.setattr("eorlab_dashboard.tabs.validation.LARGE_CELL_COUNT", 0)
    monkeypatch.setattr("eorlab_dashboard.tabs.base.preview.PREVIEW_CELL_COUNT", 0)
    monkeypatch.setattr("eorlab_dashboard.tabs.base.preview.MIN_PREVIEW_CHANNELS", 12)
    tab, stages = lab.validation, []
    tab.param.update(twins=1, seed=72)
    tab.param.watch(lambda event: stages.append((event.new["mean_history"], tab.get_caption("histogram"))), "results")
    tab.run()
    (preview, preview_caption), (complete, caption) = stages
    means = lightcone.brightness_temp.mean((0, 1))
    np.testing.assert_allclose(preview.target, means[14:26], 1e-4)
    np.testing.assert_allclose(complete.target, means, 1e-4)
    assert "only" in preview_caption and "only" not in caption
