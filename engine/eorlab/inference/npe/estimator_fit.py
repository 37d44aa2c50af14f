"""Fit a posterior estimator to the summaries of mocks, and calibrate it on held-out mocks."""

from collections.abc import Generator

import numpy as np
from scipy import special
from scipy.cluster.vq import kmeans, vq

from eorlab.errors import EorlabError
from eorlab.inference.npe.compression import fit_linear_compression
from eorlab.inference.npe.estimator import (
    PosteriorEstimator,
    assign_layers,
    compute_feature_chi2,
    compute_network_inputs,
    standardise_features,
)
from eorlab.inference.npe.gaussian_network import (
    compute_covariance_root,
    compute_innovations,
)
from eorlab.inference.npe.mixture import compute_mixture_cdf, compute_mixture_quantile, from_probit, to_probit
from eorlab.inference.prior import Prior
from eorlab.runtime.steps import Progress

FOLD_COUNT = 5
TRAINING_STEPS = 600
SINGLE_FOLD_MIN_MOCKS = 1200
# With fewer distinct rows per input than this, the inputs are linearly compressed.
MIN_ROWS_PER_INPUT = 12
ROWS_PER_CLUSTER = 400
MAX_CLUSTERS = 8
# Added to the cluster variances to tolerate other simulators, as a fraction of each feature's variance over the prior.
VARIANCE_FLOOR = 2e-3


def fit_posterior_estimator(
    features: np.ndarray,
    values: np.ndarray,
    targets: Prior,
    parameter_count: int,
    groups: np.ndarray,
    steps: int = TRAINING_STEPS,
    components: np.ndarray | None = None,
) -> Generator[Progress, None, PosteriorEstimator]:
    """Train and calibrate an estimator from `features` over (mock, chunk, feature) and `values` over (mock, target).

    The first `parameter_count` targets are parameters, and the rest are derived. Mocks with equal `groups`, such as
    those of one seed, are held out together. The `rank`, `width` and residual (`miss`) of each are stored.

    `components` labels each mock from 0. The posterior then has one Gaussian per label, weighted by the probability of
    that label, so it can have several peaks.
    """
    from eorlab.inference.npe.ensemble_training import train_posterior_networks  # loads torch

    if not np.isfinite(features).all():
        raise EorlabError("A summary is not finite for some mocks. It must return finite values for every lightcone.")
    folds = assign_group_folds(groups)
    components = np.zeros(len(folds), int) if components is None else components
    dataset = targets.to_dataset().assign_attrs(joint=parameter_count, components=int(components.max()) + 1)
    dataset["centre"] = ("stretch", "feature"), features.mean(0)
    dataset["spread"] = ("stretch", "feature"), features.std(0) + 1e-4 * abs(features).mean(0) + 1e-6
    standardised_features = standardise_features(dataset, features)
    dataset["compression"] = ("feature", "input"), _fit_principal_components(standardised_features)
    chi2 = np.empty(len(folds), np.float32)
    for fold in range(FOLD_COUNT):
        chi2[folds == fold] = compute_feature_chi2(
            dataset.assign(_fit_clusters(standardised_features[folds != fold])), features[folds == fold]
        )
    dataset = dataset.assign(_fit_clusters(standardised_features)).assign(held_out_chi2=("mock", chi2))

    probits = to_probit(targets.to_unit_cube(values))
    # With few mocks, calibration needs all of them, so each member holds out a different fold. With many, all members
    # hold out the same fold, and the ensemble mean is calibrated.
    validation_mask = (
        folds == (np.arange(FOLD_COUNT) if len(folds) < SINGLE_FOLD_MIN_MOCKS else np.zeros(FOLD_COUNT))[:, None]
    )
    inputs = compute_network_inputs(dataset, features)
    needs_compression = MIN_ROWS_PER_INPUT * inputs.shape[2] > len(np.unique(values, axis=0))
    projections = fit_linear_compression(inputs, probits, validation_mask) if needs_compression else None
    layers = yield from train_posterior_networks(
        inputs, probits, components, parameter_count, validation_mask, steps, seed=0, projections=projections
    )
    dataset = assign_layers(dataset, layers)
    is_held_out = validation_mask.any(0)
    estimator = PosteriorEstimator(dataset)
    outputs = estimator.compute_outputs(features[is_held_out]).mean(0, where=validation_mask[:, is_held_out, None])
    calibration = _calibrate_scales(estimator, outputs, probits[is_held_out], components[is_held_out])
    return PosteriorEstimator(dataset.assign(calibration))


def assign_group_folds(groups: np.ndarray) -> np.ndarray:
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    if len(unique_groups) < 2 * FOLD_COUNT:
        raise EorlabError(f"A summary needs {2 * FOLD_COUNT} seeds; got {len(unique_groups)}. Add realisations.")
    return np.asarray(np.random.default_rng(0).permutation(len(unique_groups))[group_indices] % FOLD_COUNT)


def subtract_resolution_bias(
    estimator: PosteriorEstimator, features: np.ndarray, values: np.ndarray, components: np.ndarray, parents: np.ndarray
) -> PosteriorEstimator:
    """Subtract each component's mean probit residual on the higher-resolution mocks `features` and `values`.

    Each target gets the shift of the parameter at its index in `parents`: there are too few mocks to estimate those of
    the redshift bins separately. Residuals are weighted by their inverse variance.
    """
    probits = to_probit(estimator.targets.to_unit_cube(values))
    _, means, log_scales, slopes = estimator.unpack_outputs(estimator.compute_outputs(features).mean(0))
    variances = np.square(compute_covariance_root(slopes, np.exp(log_scales))).sum(-1)
    weights = (components[:, None] == np.arange(estimator.component_count))[..., None] / variances
    errors = (weights * (means - probits[:, None])).sum(0) / weights.sum(0).clip(1e-9)
    biases = estimator.stored.biases_out.copy()
    block_size = len(parents) * (3 + estimator.parameter_count)
    for index, component_errors in enumerate(errors):
        biases.values[..., index * block_size : index * block_size + len(parents)] -= component_errors[parents]
    return PosteriorEstimator(estimator.stored.assign(biases_out=biases))


def _fit_principal_components(standardised_features: np.ndarray) -> np.ndarray:
    """Return the projection onto principal components, partly whitened so that low-variance ones converge too."""
    variances, eigenvectors = np.linalg.eigh(
        np.atleast_2d(np.cov(standardised_features.reshape(-1, standardised_features.shape[2]).T))
    )
    return (eigenvectors / (variances.clip(0) + 0.05) ** 0.25).astype(np.float32)


def _fit_clusters(standardised_features: np.ndarray) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """Return k-means centres and whitening matrices: a Gaussian mixture that follows the curved feature manifold."""
    rows = standardised_features.reshape(-1, standardised_features.shape[2]).astype(float)
    count = int(np.clip(len(standardised_features) // ROWS_PER_CLUSTER, 1, MAX_CLUSTERS))
    nearest = vq(rows, kmeans(rows[:: max(1, len(rows) // 1000)], count, iter=1, seed=0)[0])[0]
    clusters = [rows[nearest == cluster] for cluster in np.unique(nearest)]
    whiteners = []
    for cluster in clusters:
        offsets = cluster - cluster.mean(0)
        variances, eigenvectors = np.linalg.eigh(offsets.T @ offsets / len(cluster))
        whiteners.append(eigenvectors / np.sqrt(variances + VARIANCE_FLOOR))
    return {
        "group_centre": (("group", "feature"), np.array([cluster.mean(0) for cluster in clusters], np.float32)),
        "whitener": (("group", "feature", "component"), np.array(whiteners, np.float32)),
    }


def _calibrate_scales(
    estimator: PosteriorEstimator, outputs: np.ndarray, probits: np.ndarray, components: np.ndarray
) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    targets, true_component = estimator.targets, (np.arange(len(probits)), components)
    weights, means, log_scales, slopes = estimator.unpack_outputs(outputs)
    residuals = (abs(compute_innovations(probits[:, None] - means, slopes)) / np.exp(log_scales))[true_component]
    # Average the factors that the 68% and 95% intervals require, since the residuals are heavier-tailed than Gaussian.
    scale_inflation = np.mean(np.quantile(residuals, [0.68, 0.95], 0) / special.ndtri([[0.84], [0.975]]), 0)
    deviations = np.linalg.norm(compute_covariance_root(slopes, np.exp(log_scales) * scale_inflation), axis=-1)
    low, middle, high = (
        targets.from_unit_cube(from_probit(compute_mixture_quantile(weights, means, deviations, level)))
        for level in special.ndtr([-1, 0, 1])
    )
    diagnostics = {
        "rank": compute_mixture_cdf(weights, means, deviations, probits),
        "width": high - low,
        "miss": middle - targets.from_unit_cube(from_probit(probits)),
    }
    return {"widening": (("parameter",), scale_inflation)} | {
        name: (("held_out", "parameter"), values.astype(np.float32)) for name, values in diagnostics.items()
    }
