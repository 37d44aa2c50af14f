"""The linear response of the data to the signal."""

import numpy as np
from scipy import fft

import eorlab
from eorlab.recovery import bands
from eorlab.recovery.data import build_measurement
from eorlab.recovery.foregrounds.covariance_model import fit_band_model
from eorlab.recovery.signal_model import compute_fiducial_power
from eorlab.recovery.unet.grid import WorkingGrid
from eorlab.recovery.unet.response import FIDUCIAL_NEUTRAL_MK, compute_response


def test_wiener_filter_matches_direct_solve(foreground_observation):
    """Compare one sky mode with `np.linalg.solve` on the fitted covariances."""
    (band,) = bands.split_into_bands(build_measurement(foreground_observation))
    model, grid = fit_band_model(band, eorlab.RecoverySettings()), WorkingGrid(band)
    response, data = compute_response(band, grid, model.contaminant_covariances)
    filtered = fft.rfft2(
        grid.to_band_mk(response.apply_wiener_filter(data, grid.shape)[0].numpy()), axes=(0, 1), norm="ortho"
    )
    ring, basis = (
        band.sampled_rings[3],
        grid.channel_matrix @ grid.cosine_basis * grid.neutral_mk[:, None] / FIDUCIAL_NEUTRAL_MK,
    )
    signal = (
        basis
        * compute_fiducial_power(np.hypot(ring.k, grid.k_par))
        @ basis.T
        / np.prod(foreground_observation.cell_sizes_mpc)
    )
    total = signal + ring.relative_noise_variance[0] * (model.contaminant_covariances[3] + np.diag(ring.noise_variance))
    expected = signal @ np.linalg.solve(total, band.get_modes(ring.mode_indices)[0])
    np.testing.assert_allclose(
        filtered.reshape(-1, len(total))[ring.mode_indices[0]], expected, atol=0.01 * abs(expected).max()
    )
