"""Phase-randomised surrogates."""

import numpy as np

import eorlab
from eorlab.validation.ensemble import validate
from eorlab.validation.surrogates import gaussian_twin


def test_gaussian_twin_preserves_power_and_channel_means_but_not_bubbles(target):
    twin = gaussian_twin(target, 1)
    np.testing.assert_allclose(eorlab.spherical_power(twin).power, eorlab.spherical_power(target).power, rtol=1e-3)
    np.testing.assert_allclose(twin.brightness_temp.mean((0, 1)), target.brightness_temp.mean((0, 1)), atol=1e-3)
    assert twin.fingerprint == gaussian_twin(target, 1).fingerprint != gaussian_twin(target, 2).fingerprint
    scorecard = validate(target, [twin], twins=0)["scorecard"]
    assert scorecard.passed.sel(score="power_3d")
    assert not scorecard.passed.sel(score=["ionised_cell_fraction", "m1_xy", "m2_xz", "bubble_sizes"]).any()
