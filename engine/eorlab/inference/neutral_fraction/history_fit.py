"""Fit the neutral fraction history: validate the lightcone, then load or train an estimator for each segment."""

import hashlib
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from scipy import linalg

from eorlab.errors import EorlabError
from eorlab.inference.neutral_fraction.cache import load_or_train_estimator
from eorlab.inference.neutral_fraction.mocks import MockConfig
from eorlab.inference.neutral_fraction.model_error import MODEL_ERRORS, add_model_error
from eorlab.inference.neutral_fraction.segments import join_posteriors, split_channels
from eorlab.inference.neutral_fraction.sky_mocks import check_redshift_range
from eorlab.inference.neutral_fraction.source_prior import (
    LOG_CMB_OVER_SPIN,
    MEAN_NEUTRAL_FRACTION,
    compute_log_ratio,
    is_history_of,
)
from eorlab.inference.npe.estimator import PosteriorEstimator
from eorlab.inference.posterior.sampler import Chain
from eorlab.inference.prior import Prior
from eorlab.inference.settings import InferSettings
from eorlab.inference.summaries.chunked_cube import ChunkedCube
from eorlab.inference.summaries.protocol import measure_features
from eorlab.inference.summary_fit import SummaryFit, check_goodness_of_fit
from eorlab.lightcone import Lightcone
from eorlab.provenance import to_json
from eorlab.recovery.ancillary import Cube
from eorlab.recovery.bands import split_into_bands
from eorlab.recovery.data import build_measurement
from eorlab.recovery.foregrounds.filter import fit_default_models, fit_foreground_models
from eorlab.runtime.steps import GeneratorResult, Progress
from eorlab.simulation.model import get_cmb_over_spin
from eorlab.telescope.observation import check_not_synthesised_observation, get_observation_settings, observe

NOISE_REALISATIONS = 64
DETECTION_SIGMAS = 4.0
SMOOTHING_IN_CELLS = 0.6
# Limits on the large-scale RMS: every mock with neutral gas exceeds the minimum, and none reaches the maximum for its
# prior.
MIN_SIGNAL_MK = 0.05
MAX_HEATED_SIGNAL_MK = 30.0
MAX_SIGNAL_MK = 200.0
# Neighbouring channels of a signal are correlated by more than this, if they are at most MAX_CORRELATED_MPC apart.
MIN_CHANNEL_CORRELATION = 0.05
MAX_CORRELATED_MPC = 6.0
# If at least this fraction of a lightcone lies between its flagged ends, it shares the mocks of the unflagged one.
MIN_LIVE_FRACTION = 0.6
# The result variable for the history of each parameter.
HISTORY_VARIABLES = {MEAN_NEUTRAL_FRACTION: "neutral_fraction", LOG_CMB_OVER_SPIN: LOG_CMB_OVER_SPIN}


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive channels of a lightcone, with the configuration of their mocks and their preprocessed data."""

    lightcone: Lightcone
    config: MockConfig
    chunks: ChunkedCube


class HistoryFit(SummaryFit):
    """The joint posterior of the `segments` of `lightcone`, each from the corresponding one of `estimators`."""

    def __init__(
        self,
        lightcone: Lightcone,
        segments: Sequence[Segment],
        estimators: Sequence[PosteriorEstimator],
        statistic: str,
        prior: Prior,
    ) -> None:
        self._segments, posteriors, fit_statistics = segments, [], []
        for segment, estimator in zip(segments, estimators, strict=True):
            features = measure_features(statistic, segment.chunks)
            name, assume_heated = segment.lightcone.name, segment.config.grid.assume_heated
            fit_statistics.append(
                check_goodness_of_fit(name, features, estimator, len(segments), assume_heated=assume_heated)
            )
            posteriors.append(estimator.predict_posterior(features, prior))
        density = add_model_error(join_posteriors(posteriors, [segment.lightcone.sides_mpc[2] for segment in segments]))
        identity = to_json([[estimator.fingerprint for estimator in estimators], MODEL_ERRORS])
        worst_fit = min(fit_statistics, key=lambda fit_statistic: fit_statistic.p_value)
        super().__init__(lightcone, density, worst_fit, hashlib.sha256(identity.encode()).hexdigest()[:16])

    def build_posterior(self, chain: Chain) -> xr.Dataset:
        posterior = super().build_posterior(chain)
        suffixes = {"median": "", "interval_68": "_68", "interval_95": "_95", "draws": "_draws"}
        derived = (
            posterior[[f"derived_{name}" for name in suffixes]].drop_vars("derived").rename_dims(derived="redshift")
        )
        posterior = posterior.drop_dims("derived")
        for parameter, variable in HISTORY_VARIABLES.items():
            if (mask := is_history_of(parameter, self.density.derived)).any():
                history = derived.isel(redshift=mask)
                posterior.update({variable + suffix: history[f"derived_{name}"] for name, suffix in suffixes.items()})
        redshifts = np.concatenate([segment.config.redshifts for segment in self._segments])
        if (neutral_fraction := self._lightcone.neutral_fraction) is not None:
            weights = linalg.block_diag(*(segment.config.channel_weights for segment in self._segments))
            posterior["true_neutral_fraction"] = "redshift", neutral_fraction @ weights
            if LOG_CMB_OVER_SPIN in posterior and (ratios := get_cmb_over_spin(self._lightcone)) is not None:
                posterior[f"true_{LOG_CMB_OVER_SPIN}"] = (
                    "redshift",
                    compute_log_ratio(neutral_fraction, ratios, weights),
                )
        return posterior.assign_coords(redshift=("redshift", redshifts, {"units": "1"}))


def fit_history(
    lightcone: Lightcone,
    settings: InferSettings,
    prior: Prior,
    ancillary_cubes: Mapping[str, Cube],
    *,
    scheduler: str | None,
    workers: int | None,
) -> Generator[Progress, None, HistoryFit]:
    """Build the posterior of `lightcone`. `ancillary_cubes` are keyword arguments of `build_measurement`."""
    lightcone, segments = prepare_segments(lightcone, settings, ancillary_cubes)
    estimators = []
    for number, segment in enumerate(segments, 1):
        suffix = f" (segment {number} of {len(segments)})" if len(segments) > 1 else ""
        preparation = GeneratorResult(
            load_or_train_estimator(segment.config, settings.statistic, scheduler=scheduler, workers=workers)
        )
        yield from (replace(step, stage=step.stage + suffix) for step in preparation)
        estimators.append(preparation.result)
    return HistoryFit(lightcone, segments, estimators, settings.statistic, prior)


def prepare_segments(
    lightcone: Lightcone, settings: InferSettings, ancillary_cubes: Mapping[str, Cube]
) -> tuple[Lightcone, list[Segment]]:
    """Return the lightcone that is fitted and its segments, after the checks that need no mocks."""
    measurement = build_measurement(lightcone, **ancillary_cubes) if ancillary_cubes else None
    untrimmed = lightcone if measurement is None else measurement.lightcone
    measurement = None if measurement is None else measurement.trimmed
    lightcone = _prepare_lightcone(lightcone, settings) if measurement is None else measurement.lightcone
    check_redshift_range(lightcone)
    channel_ranges, segments, excesses = split_channels(lightcone), [], []
    shares_mocks = len(channel_ranges) == 1 and lightcone.shape[2] >= MIN_LIVE_FRACTION * untrimmed.shape[2]
    for channels in channel_ranges:
        part = lightcone.select_channels(channels)
        if len(channel_ranges) > 1:
            part = part.replace(name=f"{lightcone.name} from z = {part.redshifts[0]:.3g} to {part.redshifts[-1]:.3g}")
        if measurement is None:
            foregrounds = fit_foreground_models(part)
        else:
            part = part.replace(metadata={})
            foregrounds = fit_default_models(split_into_bands(measurement.select_channels(channels)))
        config = MockConfig(
            part,
            settings.mocks,
            foregrounds,
            len(channel_ranges),
            assume_heated=settings.assume_heated,
            untrimmed=untrimmed if shares_mocks else None,
        )
        modes = config.preprocessor.compute_data_modes(part)
        segments.append(Segment(part, config, config.preprocessor.build_chunks(modes)))
        excesses.append(_measure_excess_variance(segments[-1], np.zeros_like(modes)))
    _check_signal_level(lightcone.name, *np.transpose(excesses), assume_heated=settings.assume_heated)
    if not segments[0].config.preprocessor.has_noise:
        _check_noise_free(lightcone)
    if measurement is not None:  # a stale observation record would report the wrong sensitivity model
        lightcone = lightcone.replace(
            metadata={key: value for key, value in lightcone.metadata.items() if key != "observation"}
        )
    return lightcone, segments


def _prepare_lightcone(lightcone: Lightcone, settings: InferSettings) -> Lightcone:
    """Trim the flagged end channels of `lightcone`, and observe it if `settings.hours` is set."""
    check_not_synthesised_observation(lightcone)
    lightcone.unflagged_values()
    if settings.hours and not get_observation_settings(lightcone):
        return observe(lightcone.trimmed, seed=settings.seed, hours=settings.hours)
    return lightcone.trimmed


def _check_noise_free(lightcone: Lightcone) -> None:
    """Reject a `lightcone` with no noise model whose channels are uncorrelated, as those of thermal noise are."""
    if lightcone.cell_sizes_mpc[2] > MAX_CORRELATED_MPC or get_observation_settings(lightcone):
        return
    cube = lightcone.unflagged_values()
    cube = cube - cube.mean((0, 1))
    is_pair = ~lightcone.flagged[1:] & ~lightcone.flagged[:-1]
    covariances, variances = np.einsum("xyc,xyc->c", cube[..., 1:], cube[..., :-1]), np.einsum("xyc,xyc->c", cube, cube)
    if covariances[is_pair].sum() < MIN_CHANNEL_CORRELATION * variances[1:][is_pair].sum():
        raise EorlabError(
            f"No model fits {lightcone.name}: it is outside the model, with neighbouring channels as uncorrelated as "
            "noise. If it contains noise that it does not record, give `eorlab infer` a cube of that noise (`noise`)."
        )


def _measure_excess_variance(segment: Segment, zero_modes: np.ndarray) -> tuple[float, float]:
    """Return the large-scale variance of `segment` above that of its noise, and its standard error, in mK²."""
    preprocessor = segment.config.preprocessor
    seeds = range(NOISE_REALISATIONS if preprocessor.has_noise else 1)
    realisations = (
        segment.chunks,
        *(preprocessor.build_chunks(preprocessor.observe_modes(zero_modes, seed)) for seed in seeds),
    )
    variance, *noise_variances = (chunks.standardised(SMOOTHING_IN_CELLS)[1].mean() for chunks in realisations)
    return float(variance - np.mean(noise_variances)), float(np.std(noise_variances))


def _check_signal_level(name: str, excesses: np.ndarray, errors: np.ndarray, *, assume_heated: bool) -> None:
    """Reject a lightcone if the `excesses` of its segments are too large in any, or too small in all."""
    prefix = f"No model fits {name}: it is outside the model, with"
    max_signal_mk = MAX_HEATED_SIGNAL_MK if assume_heated else MAX_SIGNAL_MK
    if (excesses > max_signal_mk**2 + DETECTION_SIGMAS * errors).any():
        raise EorlabError(
            f"{prefix} large scales that vary by {excesses.max() ** 0.5:.3g} mK, more than "
            f"{'heated gas (`assume_heated`)' if assume_heated else 'the 21-cm signal'} can. Check that it is in mK "
            "(`unit`). If it contains unrecorded noise or foregrounds, give `eorlab infer` a cube of that noise."
        )
    if (excesses < DETECTION_SIGMAS * errors).all():
        raise EorlabError(
            f"{prefix} no signal above its noise. Check that it was in mK when observed (`unit`), or observe longer."
        )
    if (excesses < MIN_SIGNAL_MK**2).all():
        raise EorlabError(
            f"{prefix} a large-scale RMS below {MIN_SIGNAL_MK:g} mK. Check that it contains a signal in mK (`unit`)."
        )
