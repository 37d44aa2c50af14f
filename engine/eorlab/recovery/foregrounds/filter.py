"""The fitted Gaussian process as a linear filter on selected sky modes, applied identically to data and mocks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.recovery.bands import Band, compute_blend_weights, split_into_bands
from eorlab.recovery.data import MIN_SKY_CELLS, build_measurement
from eorlab.recovery.foregrounds.covariance_model import BandCovarianceModel, fit_band_model
from eorlab.recovery.foregrounds.likelihood import compute_noisy_cholesky
from eorlab.recovery.settings import RecoverySettings
from eorlab.recovery.signal_model import compute_fiducial_power
from eorlab.runtime.blas import use_single_blas_thread
from eorlab.telescope.observation import has_recorded_foregrounds, recorded

# Factor on the fitted foreground covariance. It bounds the residual foreground variance at 1 / (4 *
# FOREGROUND_INFLATION) = 2.5% of the signal-plus-noise variance, so errors in the fit have little effect.
FOREGROUND_INFLATION = 10.0


class FilterBlock(NamedTuple):
    """The filter `matrix` for one ring's `rows` in one band, and a root of the residual covariance.

    Both are over the band's `channels`, with zeros for the flagged ones, and in the single precision of the mocks.
    """

    rows: np.ndarray
    channels: slice
    matrix: np.ndarray
    residual_covariance_root: np.ndarray


class ForegroundFilter:
    """Foreground filter for the flat `mode_indices`, in the layout of `rfft2(cube, norm="forward")`.

    `data` holds the filtered, deconvolved modes of the observation.
    """

    @use_single_blas_thread()
    def __init__(self, models: Sequence[BandCovarianceModel], mode_indices: np.ndarray) -> None:
        measurement, self._blocks = models[0].band.measurement, []
        scale = np.prod(measurement.lightcone.shape[:2]) ** -0.5
        modes = measurement.modes.reshape(-1, measurement.modes.shape[2])[mode_indices.ravel()] * scale
        data = np.zeros(modes.shape, np.complex64)
        for model, weights in zip(models, compute_blend_weights([model.band for model in models]), strict=True):
            band = model.band
            for ring, foreground, projection, excess in zip(
                band.sampled_rings,
                model.foregrounds,
                model.projection_covariances,
                model.excess_covariances,
                strict=True,
            ):
                if len(rows := np.flatnonzero(np.isin(mode_indices, ring.mode_indices))):
                    signal = band.select_unflagged(
                        band.delays.compute_covariance(compute_fiducial_power(np.hypot(ring.k, band.delays.k)))
                    )
                    root = compute_noisy_cholesky(
                        signal + FOREGROUND_INFLATION * foreground + projection + excess, ring.noise_variance
                    )
                    filter_matrix = (
                        linalg.cho_solve((root, True), signal + np.diag(ring.noise_variance)) * weights[band.unflagged]
                    )
                    variances, eigenvectors = np.linalg.eigh(filter_matrix.T @ (foreground + excess) @ filter_matrix)
                    residual_root = (eigenvectors * np.sqrt(variances.clip(0)) * scale).T
                    cells = np.ix_(rows, band.channel_indices)
                    data[cells] += modes[cells] @ filter_matrix  # in double precision, for the bright foregrounds
                    matrices = np.zeros((2, len(band.unflagged), len(band.unflagged)), np.complex64)
                    matrices[:, *np.ix_(band.unflagged, band.unflagged)] = filter_matrix, residual_root
                    self._blocks.append(FilterBlock(rows, band.channels, *matrices))
        self.data = data.reshape(*mode_indices.shape, -1)

    def filter_mock(self, modes: np.ndarray, white_noise: np.ndarray) -> np.ndarray:
        """Filter a mock's `modes`, and add residual foregrounds generated from unit-variance `white_noise`."""
        signal, noise = (values.reshape(-1, modes.shape[2]) for values in (modes, white_noise))
        cleaned = np.zeros(signal.shape, np.complex64)
        for rows, channels, matrix, residual_root in self._blocks:
            cleaned[rows, channels] += signal[rows, channels] @ matrix + noise[rows, channels] @ residual_root
        return cleaned.reshape(modes.shape)


def fit_default_models(bands: Sequence[Band]) -> list[BandCovarianceModel]:
    return [fit_band_model(band, RecoverySettings()) for band in bands]


def fit_foreground_models(lightcone: Lightcone) -> list[BandCovarianceModel] | None:
    """Fit the band models as `recover` does. Return None if no foregrounds are detected or the fit is impossible."""
    try:
        bands = split_into_bands(build_measurement(lightcone)) if recorded(lightcone) else []
    except EorlabError:  # too small, or too noisy
        bands = []
    if not bands and has_recorded_foregrounds(lightcone):
        raise EorlabError(
            f"The foregrounds in {lightcone.name} cannot be cleaned. Cleaning requires an observation with noise (not "
            f"`noise=False`), at least {MIN_SKY_CELLS} cells along each axis, and enough integration time to "
            "measure a signal."
        )
    models = fit_default_models(bands)
    return models if any(model.has_foregrounds for model in models) else None
