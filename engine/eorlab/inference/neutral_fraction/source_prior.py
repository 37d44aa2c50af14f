"""The quantities that a fit of the history infers: their prior, and their true values in a mock."""

from collections.abc import Sequence

import numpy as np

from eorlab.inference.prior import Prior
from eorlab.simulation.settings import PARAMETERS, ModelSettings
from eorlab.simulation.source_prior import MASS_RANGE, N_ION_RANGE, R_MFP_RANGE

MEAN_NEUTRAL_FRACTION = "mean_neutral_fraction"
LOG_CMB_OVER_SPIN = "log_cmb_over_spin"
# The prefix of the names of each parameter's history.
HISTORY_PREFIXES = {MEAN_NEUTRAL_FRACTION: "x_HI at", LOG_CMB_OVER_SPIN: "log T_CMB / T_S at"}
LOG_RATIO_RANGE = -2.0, 1.3
# Below this, T_CMB / T_S changes the signal by less than the simulator's error, and its prior is flat.
MAX_SATURATED_LOG_RATIO = -1.5
# The posterior has one Gaussian for each range of log T_CMB / T_S: saturated, in emission and in absorption.
REGIME_EDGES = MAX_SATURATED_LOG_RATIO, 0.0

_LOW, _HIGH = np.transpose([MASS_RANGE, N_ION_RANGE, R_MFP_RANGE, (0, 1)])
HEATED_PRIOR = Prior(
    (*PARAMETERS, MEAN_NEUTRAL_FRACTION),
    (*(ModelSettings.param[name].label for name in PARAMETERS), "mean x_HI"),
    _LOW,
    _HIGH,
    logarithmic=PARAMETERS,
)
PRIOR = HEATED_PRIOR + Prior((LOG_CMB_OVER_SPIN,), ("log₁₀ T_CMB / T_S",), *np.transpose([LOG_RATIO_RANGE]))


def get_prior(*, assume_heated: bool) -> Prior:
    return HEATED_PRIOR if assume_heated else PRIOR


def build_targets(prior: Prior, redshifts: Sequence[float]) -> Prior:
    """Append to `prior` the history at `redshifts` of each parameter that has one."""
    targets, repeats = prior, np.ones(len(redshifts))
    for index, parameter in enumerate(prior.names):
        if parameter in HISTORY_PREFIXES:
            names = tuple(f"{HISTORY_PREFIXES[parameter]} z = {redshift:.3f}" for redshift in redshifts)
            targets += Prior(names, names, prior.low[index] * repeats, prior.high[index] * repeats)
    return targets


def is_history_of(parameter: str, targets: Prior) -> np.ndarray:
    """Return a mask of the `targets` that are redshift bins of `parameter`."""
    return np.array([name.startswith(HISTORY_PREFIXES[parameter]) for name in targets.names])


def get_parent_indices(targets: Prior) -> np.ndarray:
    """Return for each of `targets` the index of the parameter whose history it is part of, or else its own index."""
    indices = np.arange(len(targets.names))
    for parameter in HISTORY_PREFIXES.keys() & targets.names:
        indices[is_history_of(parameter, targets)] = targets.names.index(parameter)
    return indices


def get_source_parameters(model: ModelSettings) -> list[float]:
    """Return M_min, N_ion and R_mfp of `model`, where M_min is the cut-off or the turnover mass."""
    return [max(model.m_min, model.m_turn), model.n_ion, model.r_mfp]


def compute_log_ratio(neutral_fraction: np.ndarray, cmb_over_spin: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return log₁₀ of `cmb_over_spin` averaged over the neutral gas, with `weights` over (last axis, bin)."""
    neutral = neutral_fraction.clip(1e-9)
    return np.asarray(np.log10((neutral * cmb_over_spin) @ weights / (neutral @ weights)).clip(*LOG_RATIO_RANGE))
