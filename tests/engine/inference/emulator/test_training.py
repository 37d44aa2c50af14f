"""The correction of an emulator for the sample variance of its design."""

import numpy as np
import pytest

from eorlab.inference.emulator.mlp import Network
from eorlab.inference.emulator.training import correct_sample_variance


@pytest.mark.parametrize("factor", [0.3, 1.0, 1.2, 40.0])
def test_correction_recovers_a_known_factor_on_the_power(factor):
    """An undamped first step for a factor of 40 multiplies the power by exp(39)."""
    rng = np.random.default_rng(0)
    weights = tuple(rng.normal(0, 0.2, shape).astype(np.float32) for shape in ((3, 8), (8, 2)))
    network = Network(weights, (np.zeros(8, np.float32), np.full(2, 6, np.float32)), np.ones(2, np.float32))
    mock_coordinates, test_coordinates = rng.random((2, 60, 3))
    corrected = correct_sample_variance(network, mock_coordinates, factor * network(mock_coordinates), 3)
    np.testing.assert_allclose(corrected(test_coordinates), factor * network(test_coordinates), rtol=0.01)
