"""A user's own simulator."""

import numpy as np
import pytest

import eorlab
from binary_simulator import simulate_binary_field


@pytest.mark.parametrize(
    ("function", "ranges", "message"),
    [
        (simulate_binary_field, {"zeta": (0, 1)}, "The simulator failed at"),
        (lambda seed, a: np.zeros((4, 4, 4)), {"a": (0, 1)}, "must return an eorlab.Lightcone"),
        (simulate_binary_field, {"filled": (1, 0)}, r"low < high; got \(1, 0\)"),
        (simulate_binary_field, {"seed": (0, 1)}, "cannot be called"),
    ],
)
def test_invalid_simulator_raises_descriptive_error(tmp_path, function, ranges, message):
    with pytest.raises(eorlab.EorlabError, match=message):
        eorlab.finish(eorlab.run_campaign(tmp_path, eorlab.OwnSimulator(function, ranges), workers=0))
