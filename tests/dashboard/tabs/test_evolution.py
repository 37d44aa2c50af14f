import numpy as np
import pytest
import xarray as xr

import eorlab
from eorlab_dashboard import Lab
from eorlab_dashboard.export import export_figure
from lightcones import create_white_noise

pytestmark = pytest.mark.slow


def get_curves(figure):
    return {element.label: element.dimension_values(1) for element in figure.content}


def test_channel_selects_redshift_bin_of_eps_and_coeval_spectrum():
    lightcone = eorlab.simulate(cells=32, seed=1)
    lab = Lab(lightcone)
    for channel, index in ((2, 0), (21, 5)):
        lab.channel = channel
        lab.evolution.run()
        eps, plotted = (
            eorlab.evolving_power(lightcone).isel(redshift=index),
            get_curves(lab.evolution.figures["at_redshift"]),
        )
        np.testing.assert_allclose(plotted["ePS"], eps.delta2.where(eps.delta2 > 0))
        box = eorlab.coeval_box(float(eps.redshift), cells=32, seed=1)
        np.testing.assert_allclose(plotted["coeval"], eorlab.spherical_power(box).delta2, rtol=1e-4)


def test_lightcone_without_simulation_record_has_no_coeval_curve(lab):
    lab.evolution.estimator, lab.evolution.wedge_deg = "least-squares", 30
    assert lab.evolution.run()["truth"] == {}
    assert list(get_curves(lab.evolution.figures["at_redshift"])) == ["whole cone", "sPS", "ePS"]
    for name in ("maps", "residuals", "every_redshift", "whole_cylinder", "evolving_cylinder", "multipoles"):
        assert export_figure(lab.evolution.figures[name].content, "svg").startswith(b"<?xml")


def test_generated_code_reproduces_coeval_comparison(lab):
    lab.evolution.seeds, lab.evolution.section = 2, "Mean of many seeds"
    comparison = lab.evolution.run()["comparison"]
    assert lab.evolution.figures["many_seeds"].content.shape == (2, 3)
    exec(lab.evolution.code(), variables := {"cone": lab.cone})
    xr.testing.assert_identical(variables["comparison"], comparison)


def test_run_raises_for_too_few_channels():
    with pytest.raises(eorlab.EorlabError, match="4 channels, too few"):
        Lab(create_white_noise((16, 16, 4))).evolution.run()
