"""Constant cubes and invalid bins, for each statistic."""

import numpy as np
import pytest

from eorlab import EorlabError, Lightcone
from eorlab.statistics.bispectrum import bispectrum
from eorlab.statistics.bubbles import bubble_sizes
from eorlab.statistics.histogram import histogram, history
from eorlab.statistics.minkowski import minkowski_functionals
from lightcones import create_white_noise


def test_constant_cube_has_finite_statistics():
    lightcone = Lightcone.from_box(np.full((16, 16, 16), 3.0), 2.0, 8.0)
    for result in (
        histogram(lightcone),
        history(lightcone),
        minkowski_functionals(lightcone),
        bubble_sizes(lightcone),
        bispectrum(lightcone, 1),
    ):
        assert all(np.isfinite(values).all() for values in result.data_vars.values())


@pytest.mark.parametrize("statistic", [histogram, minkowski_functionals, bubble_sizes, bispectrum])
@pytest.mark.parametrize("bins", [0, [3, 1, 2]])
def test_invalid_bins_are_rejected(statistic, bins):
    with pytest.raises(EorlabError, match="rising"):
        statistic(create_white_noise((8,) * 3), bins)
