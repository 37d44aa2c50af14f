"""Fit a band's signal spectrum and contaminant covariance, for each cleaning method."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import fft

from eorlab.errors import EorlabError
from eorlab.fourier import compute_wavenumbers
from eorlab.recovery.bands import Band, Ring
from eorlab.recovery.data import CHANNEL_DIFFERENCES, DIFFERENCE_KERNEL
from eorlab.recovery.foregrounds.kernels import KernelBasis, KernelType, compute_principal_components
from eorlab.recovery.foregrounds.likelihood import (
    LEAKAGE_PRIOR_MEAN,
    KernelFit,
    Likelihood,
    compute_weight_covariance,
    solve_active_set,
)
from eorlab.recovery.settings import GAUSSIAN_PROCESS, PCA, WEDGE, RecoverySettings
from eorlab.recovery.signal_model import KNEES, compute_basis_spectra
from eorlab.runtime.blas import use_single_blas_thread
from eorlab.statistics.foregrounds import build_foreground_projector
from eorlab.statistics.wedge import Wedge, build_wedge
from eorlab.telescope.noise import compute_sky_wavenumbers
from eorlab.telescope.observed_band import get_observed_band, get_wedge_redshift

# The minimum decrease in deviance for which a kernel of each type is retained.
KERNEL_PENALTIES = {
    KernelType.SIGNAL: 0.0,
    KernelType.SPECTRUM: 6.0,
    KernelType.WEDGE: 12.0,
    KernelType.STRIPE: 25.0,
    KernelType.WHITE: 9.0,
    KernelType.LEAKAGE: 0.0,
}
# The minimum decrease in deviance, from all foreground kernels together, for a foreground detection.
DETECTION_THRESHOLD = 60.0
# The signal is non-Gaussian and slightly anisotropic, so each signal-dominated mode raises the threshold by this.
DETECTION_PER_MODE = 0.025
# Stripes above this k∥, in 1/Mpc, indicate a ripple or a bandpass, whose spectrum is then learned from the data.
MIN_RIPPLE_K = 0.1
MAX_LEARNED_SPECTRA = 4
INITIAL_SIGNAL_WEIGHTS = np.array([0, 1e6, 1.5e5, 1e4, 0, 0])
# A projected-out spectrum gets a variance of max(first factor × data variance, second factor × noise variance).
PROJECTION_VARIANCE_FACTORS = 1e4, 1e8
# The variance of the smoothing null space, as a fraction of the data variance. Those spectra oscillate rapidly, so they
# contain little foreground power, and a larger value would raise the Cholesky jitter above the signal.
SMOOTHED_VARIANCE_FRACTION = 1e-2
# The model error of the leakage's amplitude: a fraction of it, and at least a fraction of the prediction.
LEAKAGE_RELATIVE_ERROR = 0.5
MIN_LEAKAGE_ERROR = 0.15
# The signal in the differences between channels is extrapolated from this k, in 1/Mpc, as a power law.
EXTRAPOLATION_K = 0.3
EXTRAPOLATION_INDEX = -2.8
EXTRAPOLATION_ERROR = 0.4  # as a fraction of the extrapolated power
MAX_EXTRAPOLATED_FRACTION = 0.8  # of the variance of the differences


@dataclass(frozen=True, eq=False)
class BandCovarianceModel:
    """The covariances of the fitted `foregrounds` and of the projected-out modes, for each sampled ring of `band`.

    `weights` are those of the signal basis spectra. `excess_covariances` are the `leakage_covariances` of the PSF plus
    any white excess over the noise, which is detected at `white_excess_sigmas`. Each entry of `systematics` is a 1σ
    error of the model, common to all rings. `has_residual_foregrounds` is true if the data contain foregrounds that no
    covariance describes.
    """

    band: Band
    weights: np.ndarray
    foregrounds: list[np.ndarray]
    projection_covariances: list[np.ndarray]
    excess_covariances: list[np.ndarray]
    systematics: list[list[np.ndarray]] = field(default_factory=list)
    white_excess_sigmas: float = 0.0
    leakage_covariances: list[np.ndarray] = field(default_factory=list)
    has_residual_foregrounds: bool = False

    @property
    def has_foregrounds(self) -> bool:
        return any(covariance.any() for covariance in self.foregrounds)

    @property
    def contaminant_covariances(self) -> list[np.ndarray]:
        """The sum of the foreground, projection and excess covariances in each sampled ring, without the noise."""
        covariances = zip(self.foregrounds, self.projection_covariances, self.excess_covariances, strict=True)
        return [fitted + projections + excess for fitted, projections, excess in covariances]

    def compute_signal_power(self, k_perp: float, k_par: np.ndarray) -> np.ndarray:
        """Return the fitted signal power in mK² Mpc³ at `k_perp` and `k_par`."""
        return compute_basis_spectra(k_perp, k_par) @ self.weights


@use_single_blas_thread()
def fit_band_model(band: Band, settings: RecoverySettings) -> BandCovarianceModel:
    if not band.sampled_rings:
        return BandCovarianceModel(band, np.zeros(len(KNEES)), [], [], [])
    model = _fit_kernels(band, settings)
    if band.measurement.noise_source != CHANNEL_DIFFERENCES:
        return model
    signal_variances = [_extrapolate_difference_variance(model, ring) for ring in band.sampled_rings]
    model = _fit_kernels(band.subtract_from_noise(signal_variances), settings)
    errors = [EXTRAPOLATION_ERROR * variance * np.eye(band.unflagged.sum()) for variance in signal_variances]
    return replace(model, systematics=[*model.systematics, errors])


def _fit_kernels(band: Band, settings: RecoverySettings) -> BandCovarianceModel:
    projections = _build_projection_covariances(band, settings)
    likelihood = Likelihood(kernels := KernelBasis(band), projections)
    is_signal, penalties = kernels.types == KernelType.SIGNAL, _build_penalties(kernels)
    fit = likelihood.maximise(_build_initial_weights(kernels), np.where(is_signal, 0, np.nan))
    mode_count = _count_signal_dominated_modes(band, kernels.get_signal_weights(fit.weights))
    threshold = DETECTION_THRESHOLD + DETECTION_PER_MODE * mode_count
    if kernels.is_excess.any():
        fit = likelihood.maximise(fit.weights, np.where(is_signal | kernels.is_excess, penalties, np.nan))
    step = solve_active_set(fit.fisher, fit.right_hand_side, fit.weights, penalties) - fit.weights
    has_residual_foregrounds = bool(step @ fit.fisher @ step > threshold)
    if settings.cleaning == GAUSSIAN_PROCESS and has_residual_foregrounds:
        foreground_likelihood, foreground_fit = _fit_foregrounds(band, likelihood, projections)
        if fit.deviance - foreground_fit.deviance > threshold:
            likelihood, fit = foreground_likelihood, foreground_fit
        has_residual_foregrounds = False
    return replace(_build_model(likelihood, fit, projections), has_residual_foregrounds=has_residual_foregrounds)


def _build_model(likelihood: Likelihood, fit: KernelFit, projections: list[np.ndarray]) -> BandCovarianceModel:
    kernels, weights = likelihood.kernels, fit.weights
    is_signal, is_leakage = kernels.types == KernelType.SIGNAL, kernels.types == KernelType.LEAKAGE
    is_fitted_excess = (kernels.is_excess & (weights > 0)) | kernels.is_marginalised
    systematics, white_excess_sigmas = [], 0.0
    if is_fitted_excess.any():
        covariance = compute_weight_covariance(fit, (weights > 0) | kernels.is_marginalised)
        if (is_white := is_fitted_excess & ~is_leakage).any():
            white_weights = weights[is_white]
            white_excess_sigmas = np.sqrt(
                white_weights @ np.linalg.solve(covariance[is_white][:, is_white], white_weights)
            )
        model_errors = is_leakage * np.maximum(LEAKAGE_RELATIVE_ERROR * weights, MIN_LEAKAGE_ERROR)
        if is_leakage.any():  # a white excess at some k⊥ is then leakage too, and need not be white at low k∥
            model_errors += (is_white & ~kernels.is_marginalised) * LEAKAGE_RELATIVE_ERROR * weights
        covariance += np.outer(model_errors, model_errors)
        roots = np.zeros((is_fitted_excess.sum(), len(weights)))
        roots[:, is_fitted_excess] = np.linalg.cholesky(covariance[is_fitted_excess][:, is_fitted_excess]).T
        for root in roots:
            parts = (likelihood.compute_covariances(part.clip(0)) for part in (root, -root))
            systematics.append([positive - negative for positive, negative in zip(*parts, strict=True)])
    return BandCovarianceModel(
        kernels.band,
        kernels.get_signal_weights(weights),
        likelihood.compute_covariances(weights * ~(is_signal | kernels.is_excess)),
        projections,
        likelihood.compute_covariances(weights * kernels.is_excess),
        systematics,
        float(white_excess_sigmas),
        likelihood.compute_covariances(weights * is_leakage),
    )


def _extrapolate_difference_variance(model: BandCovarianceModel, ring: Ring) -> float:
    """Return the variance in mK² that the signal of `model` adds to the differences between channels in `ring`."""
    band = model.band
    gains = np.square(abs(np.polyval(DIFFERENCE_KERNEL, np.exp(1j * band.delays.k * band.depth_mpc))))
    power_law = (np.hypot(ring.k, band.delays.k).clip(EXTRAPOLATION_K) / EXTRAPOLATION_K) ** EXTRAPOLATION_INDEX
    power = model.compute_signal_power(0.0, np.array([EXTRAPOLATION_K]))[0] * np.average(power_law, weights=gains)
    return float(
        min(power / (band.cell_mpc**2 * band.depth_mpc), MAX_EXTRAPOLATED_FRACTION * ring.noise_variance.mean())
    )


def _count_signal_dominated_modes(band: Band, weights: np.ndarray) -> float:
    """Estimate the number of modes in `band` where the signal with `weights` exceeds the noise."""
    mode_count = 0.0
    for ring in band.sampled_rings:
        signal = compute_basis_spectra(ring.k, band.delays.k) @ weights / (band.cell_mpc**2 * band.depth_mpc)
        mode_count += (
            ring.effective_count
            * len(band.channel_indices)
            * np.mean(np.square(signal / (signal + ring.noise_variance.mean())))
        )
    return mode_count


def _fit_foregrounds(band: Band, likelihood: Likelihood, projections: list[np.ndarray]) -> tuple[Likelihood, KernelFit]:
    fit = _fit_sparse_weights(likelihood)
    for component_count in range(1, MAX_LEARNED_SPECTRA + 1):
        kernels = likelihood.kernels
        if not fit.weights[(kernels.types == KernelType.STRIPE) & (kernels.extents > MIN_RIPPLE_K)].any():
            break
        trial_likelihood = Likelihood(
            KernelBasis(band, compute_principal_components(band)[:, :component_count]), projections
        )
        trial = _fit_sparse_weights(trial_likelihood)
        # A learned spectrum has one free parameter per channel.
        trial = trial._replace(deviance=trial.deviance + 3 * component_count * band.unflagged.sum())
        if trial.deviance >= fit.deviance:
            break
        likelihood, fit = trial_likelihood, trial
    return likelihood, fit


def _fit_sparse_weights(likelihood: Likelihood) -> KernelFit:
    """Fit every kernel. The deviance includes the penalties of the active ones."""
    kernels = likelihood.kernels
    penalties = _build_penalties(kernels)
    # The first fit fixes the signal weights, which would otherwise converge to a local optimum that absorbs
    # foregrounds.
    initial_penalties = np.where(
        np.isin(kernels.types, [KernelType.SIGNAL, KernelType.STRIPE, KernelType.WHITE]), np.nan, penalties
    )
    max_variance = max(np.trace(ring.covariance) * ring.k**2 for ring in kernels.band.sampled_rings)
    weights = likelihood.maximise(
        _build_initial_weights(kernels) + max_variance * (kernels.types == KernelType.SPECTRUM), initial_penalties
    ).weights
    fit = likelihood.drop_redundant_kernels(likelihood.maximise(weights, penalties), penalties)
    return fit._replace(deviance=fit.deviance + penalties[fit.weights > 0].sum())


def _build_initial_weights(kernels: KernelBasis) -> np.ndarray:
    weights = LEAKAGE_PRIOR_MEAN * (kernels.types == KernelType.LEAKAGE)
    weights[: len(KNEES)] = INITIAL_SIGNAL_WEIGHTS
    return np.asarray(weights)


def _build_penalties(kernels: KernelBasis) -> np.ndarray:
    return np.where(kernels.is_marginalised, 0, [KERNEL_PENALTIES[KernelType(value)] for value in kernels.types])


def _build_projection_covariances(band: Band, settings: RecoverySettings) -> list[np.ndarray]:
    """Return, per ring, a covariance that projects out the modes removed by the observation, PCA or the wedge cut."""
    measurement, pca_projector = band.measurement, np.zeros((len(band.channel_indices),) * 2)
    null_space_projector = np.zeros_like(pca_projector)
    if measurement.smoothing_null_space is not None:
        null_space_projector = (basis := measurement.smoothing_null_space[band.channel_indices]) @ basis.T
    if settings.cleaning == PCA:
        if settings.components >= len(band.channel_indices):
            raise EorlabError(
                f"PCA cannot remove {settings.components} components from {len(band.channel_indices)} "
                "unflagged channels. Reduce components."
            )
        pca_projector += (basis := compute_principal_components(band)[:, : settings.components]) @ basis.T
    k_perp, projections = compute_sky_wavenumbers(measurement.lightcone).ravel(), []
    for ring in band.sampled_rings:
        projector, max_k_perp = pca_projector, k_perp[ring.mode_indices].max()
        if measurement.removed_wedge is not None:
            projector = projector + _build_observed_wedge_projector(band, measurement.removed_wedge, max_k_perp)
        if settings.cleaning == WEDGE:
            projector = projector + _build_wedge_leakage_projector(band, build_wedge(settings), max_k_perp)
        data_variance, min_variance = (
            np.trace(ring.covariance),
            PROJECTION_VARIANCE_FACTORS[1] * ring.noise_variance.max(),
        )
        projections.append(
            projector * max(PROJECTION_VARIANCE_FACTORS[0] * data_variance, min_variance)
            + null_space_projector * max(SMOOTHED_VARIANCE_FRACTION * data_variance, min_variance)
        )
    return projections


def _build_observed_wedge_projector(band: Band, wedge: Wedge, k_perp: float) -> np.ndarray:
    """Return the projector onto the full lightcone's Fourier modes that `observe` zeroed inside `wedge` at `k_perp`."""
    lightcone = band.measurement.lightcone
    observed_band = get_observed_band(lightcone)
    near, far = lightcone.cosmology.distance([observed_band.min_redshift, observed_band.max_redshift])
    k_par = compute_wavenumbers(
        observed_band.channel_count, (far - near) / (observed_band.channel_count - 1), real=True
    )
    edge = wedge.edge(k_perp, get_wedge_redshift(lightcone), lightcone.cosmology)
    lags = fft.irfft(k_par < edge, observed_band.channel_count)
    return lags[abs(band.channel_indices[:, None] - band.channel_indices)]


def _build_wedge_leakage_projector(band: Band, wedge: Wedge | None, k_perp: float) -> np.ndarray:
    assert wedge is not None
    full_lightcone, channel_count = band.measurement.lightcone, len(band.redshifts)
    lightcone = full_lightcone.replace(brightness_temp=np.zeros((2, 2, channel_count)), redshifts=band.redshifts)
    edge, horizon = (
        float(region.edge(k_perp, lightcone.central_redshift, lightcone.cosmology)) for region in (wedge, wedge.horizon)
    )
    outside_wedge = compute_wavenumbers(channel_count, band.depth_mpc, real=True) >= edge
    return band.select_unflagged(
        np.eye(channel_count) - build_foreground_projector(lightcone, outside_wedge, horizon * band.depth_mpc)
    )
