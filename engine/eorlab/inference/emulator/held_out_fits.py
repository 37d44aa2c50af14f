"""Fit a campaign's mocks as data, each with a network and a covariance estimated without it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr
from scipy.special import softmax

from eorlab.inference.emulator.calibration import TEMPERATURES
from eorlab.inference.emulator.covariance import Covariance, NoiseLevel
from eorlab.inference.emulator.emulator import StatisticEmulator
from eorlab.inference.emulator.measured_vector import get_noise_level, get_observation_cases
from eorlab.inference.posterior.importance import draw_importance_samples
from eorlab.inference.posterior.likelihood import Likelihood

MAX_TRIALS = 120
SEED_FOLD_COUNT = 8


def fit_held_out_mocks(
    fold_models: Sequence[StatisticEmulator],
    mocks: xr.Dataset,
    model_indices: np.ndarray,
    estimate_covariance: Callable[[np.ndarray], Covariance],
) -> xr.Dataset:
    """Return each best fit over (case, held_out), and the `rank` of the truth at each of `TEMPERATURES`.

    `model_indices` gives, for each of `mocks`, the one of `fold_models` that was trained without it.
    `estimate_covariance` takes a boolean mask of `mocks`.
    """
    config, rng = fold_models[0].setup, np.random.default_rng(0)
    seeds, seed_indices = np.unique(mocks.seed.values, return_inverse=True)
    shuffled = rng.permutation(len(seed_indices))
    # Select one mock per seed before any second one, ordered by fold so that a large campaign needs few folds.
    is_first_of_seed = np.zeros(len(seed_indices), bool)
    is_first_of_seed[shuffled[np.unique(seed_indices[shuffled], return_index=True)[1]]] = True
    folds = rng.permutation(len(seeds))[seed_indices] % SEED_FOLD_COUNT
    selected = shuffled[np.argsort(np.where(is_first_of_seed, folds, SEED_FOLD_COUNT)[shuffled], stable=True)][
        :MAX_TRIALS
    ]

    noises = [get_noise_level(config, None, hours) for hours in get_observation_cases(config).values()]
    terms, points = [mocks[name].values for name in ("signal", "cross", "noise")], mocks.point.values
    fits, ranks = [], []
    for fold in np.unique(folds[selected]):
        covariance = estimate_covariance(folds != fold)
        models = [replace(fold_model, covariance=covariance) for fold_model in fold_models]
        for row in selected[folds[selected] == fold]:
            model, row_terms = models[model_indices[row]], [term[row] for term in terms]
            likelihoods = [model.build_likelihood(_combine_terms(row_terms, noise), noise) for noise in noises]
            fits.append(
                [
                    (
                        model.minimise_chi2(likelihood),
                        likelihood.degrees_of_freedom,
                        likelihood.mocks,
                        likelihood.noise_fraction,
                    )
                    for likelihood in likelihoods
                ]
            )
            ranks.append(
                [_compute_ranks(likelihood, config.prior.to_unit_cube(points[row]), rng) for likelihood in likelihoods]
            )
    columns = zip(("chi2", "freedom", "mocks", "noise_share"), np.transpose(fits), strict=True)
    return xr.Dataset(
        {name: (("case", "held_out"), values) for name, values in columns},
        {"case": list(get_observation_cases(config))},
    ).assign(rank=(("case", "held_out", "temperature", "parameter"), np.swapaxes(ranks, 0, 1)))


def _compute_ranks(likelihood: Likelihood, truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    unit_coordinates, weights = draw_importance_samples(likelihood, rng, effective_size=100)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights) + np.outer(1 / TEMPERATURES - 1, np.nan_to_num(likelihood(unit_coordinates)))
    return np.asarray(softmax(log_weights, 1) @ (unit_coordinates < truth))


def _combine_terms(terms: list[np.ndarray], noise: NoiseLevel | None) -> np.ndarray:
    signal, cross, thermal = terms
    return signal + noise.level**0.5 * cross[noise.array] + noise.level * thermal[noise.array] if noise else signal
