"""The scorecard."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import eorlab
from eorlab.validation.ensemble import Validation, validate
from eorlab.validation.surrogates import gaussian_twin


def test_shifted_copy_has_zero_errors_and_full_correlation(target):
    copies = [target.replace(brightness_temp=np.roll(target.brightness_temp, (5, y), (0, 1))) for y in (9, 2)]
    error = validate(target, copies, twins=0)["scorecard"].error
    np.testing.assert_allclose(error.sel(score=["power_3d", "histogram", "bispectrum", "mean_history"]), 0, atol=0.01)
    np.testing.assert_allclose(error.sel(score=["likeness_to_target", "likeness_to_sibling"]), 100, rtol=1e-4)


def test_scorecard_errors_are_percentages(target):
    scaled = target.replace(brightness_temp=1.1 * target.brightness_temp)
    error = validate(target, [scaled], twins=0)["scorecard"].error
    np.testing.assert_allclose(
        error.sel(score=["power_3d", "power_xy", "power_xz", "power_cylindrical"]), 21, rtol=1e-3
    )


def test_passed_is_true_only_for_met_verdict(target):
    assert not Validation(target).results()["scorecard"].passed.any()
    with pytest.raises(eorlab.EorlabError, match="no realisations"):
        validate(target, [])
    scorecard = validate(target, [target], twins=0)["scorecard"]
    rows = scorecard.sel(score=["histogram", "bispectrum", "likeness_to_target", "likeness_to_sibling"])
    assert rows.verdict.values.tolist() == ["met", "no goal", "over", "not measured"]
    assert rows.passed.values.tolist() == [True, False, False, False]


def test_scorecard_classifies_evidence_of_each_row(target):
    scorecard = Validation(target).results()["scorecard"]
    rows = {kind: set(group.score.values) for kind, group in scorecard.groupby("evidence")}
    assert rows["imposed"] == {"histogram", "ionised_cell_fraction", "m0_xy", "m0_xz"}
    assert rows["independent"] == {"bubble_sizes", "bispectrum", "likeness_to_target", "likeness_to_sibling"}
    assert rows["fitted"] > {"power_3d", "m1_xy", "m2_xz"}


@pytest.mark.parametrize(
    "transform",
    [
        eorlab.observe,
        lambda lightcone: lightcone.replace(brightness_temp=gaussian_filter(lightcone.brightness_temp, 1)),
    ],
    ids=["observed", "smoothed"],
)
def test_bubble_scores_are_omitted_without_sharp_bubbles(target, transform):
    lightcone = transform(target)
    results = validate(lightcone, [gaussian_twin(lightcone)], twins=1)
    scorecard = results["scorecard"]
    assert not {"ionised_cell_fraction", "ionised_cell_history", "bubble_sizes"} & {*results, *scorecard.score.values}
    assert "observed, noisy, smoothed" in scorecard.left_out
