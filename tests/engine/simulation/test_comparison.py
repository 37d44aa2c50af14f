"""The evolving spectrum against coeval boxes."""

import numpy as np

from eorlab.runtime.steps import finish
from eorlab.simulation.comparison import compare_with_coeval
from eorlab.simulation.settings import SimulationSettings


def test_eps_matches_coeval_power_while_sps_and_spherical_are_biased():
    comparison = finish(compare_with_coeval(SimulationSettings(cells=64), seeds=range(24)))
    residual, error = abs(comparison.residual), comparison.residual_error.sel(spectrum="eps")
    reported = residual.sel(spectrum="eps").notnull()
    assert reported.sum() >= 21
    assert (residual.sel(spectrum="eps") < np.maximum(10, 3 * error)).values[reported].all()
    assert (residual.sel(spectrum="sps")[:, :3] > 40).all()
    assert residual.sel(spectrum="whole").max() > 20
