"""The methods of foreground cleaning."""

import eorlab
from eorlab.recovery import bands
from eorlab.recovery.data import build_measurement
from eorlab.recovery.foregrounds.covariance_model import fit_band_model
from recovered_maps import compute_map_correlation


def test_gp_cleaning_outperforms_pca_and_wedge_and_masks_unmeasured_bins(foreground_observation, lightcone):
    gp, pca, wedge = (eorlab.recover(foreground_observation, cleaning=name) for name in ("gp", "pca", "wedge"))
    assert gp.foregrounds and compute_map_correlation(gp, lightcone) > max(
        compute_map_correlation(pca, lightcone), compute_map_correlation(wedge, lightcone)
    )
    assert not gp.cylindrical_measured[3, 0] and gp.cylindrical_power[3, 0].isnull() and gp.cylindrical_measured[0, -1]
    assert gp.measured.sum() > wedge.measured.sum() > 0
    assert (gp.power_error < wedge.power_error)[wedge.measured.values].all()


def test_residual_foregrounds_give_warnings_and_nan_probability(foreground_observation):
    result = eorlab.recover(foreground_observation, cleaning="none")
    assert (
        "Residual foregrounds remain" in result.warnings and "outside the network's training domain" in result.warnings
    )
    assert result.ionised_probability.isnull().all()


def test_high_snr_signal_is_not_fitted_as_foreground():
    (band,) = bands.split_into_bands(build_measurement(eorlab.observe(eorlab.simulate())))
    assert not fit_band_model(band, eorlab.RecoverySettings()).has_foregrounds
