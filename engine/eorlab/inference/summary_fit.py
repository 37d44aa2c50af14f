"""Fit a summary statistic with a neural posterior estimator trained on mocks."""

from typing import NamedTuple, Self

import numpy as np
import xarray as xr
from scipy import special

from eorlab.errors import EorlabError
from eorlab.inference.emulator.emulator import Emulator
from eorlab.inference.npe.estimator import PosteriorEstimator
from eorlab.inference.npe.mixture import MixturePosterior
from eorlab.inference.posterior.chain_summary import MIN_P_VALUE, compute_intervals, summarise_chain
from eorlab.inference.posterior.sampler import Chain
from eorlab.inference.prior import Prior
from eorlab.inference.settings import InferSettings
from eorlab.inference.summaries.protocol import measure_features
from eorlab.lightcone import Lightcone
from eorlab.telescope.observation import check_not_synthesised_observation, get_observation_settings, observe, recorded
from eorlab.telescope.sensitivity import get_sensitivity_name

# Samples of the derived quantities: for their intervals, and stored in the posterior.
DERIVED_SAMPLE_COUNT = 20_000
STORED_SAMPLE_COUNT = 400
# Maximum fractional difference between the hours of an observation and those of the mocks.
HOURS_TOLERANCE = 0.05


class GoodnessOfFit(NamedTuple):
    """The distance between the features of a lightcone and those of the nearest mocks."""

    chi2: float
    degrees_of_freedom: int
    p_value: float


def check_goodness_of_fit(
    name: str, features: np.ndarray, estimator: PosteriorEstimator, trial_count: int = 1, *, assume_heated: bool = True
) -> GoodnessOfFit:
    """Reject `features` that are outliers among the mocks. The p-value is corrected for `trial_count` tests."""
    chi2, p_value = estimator.compute_goodness_of_fit(features)
    p_value = float(special.bdtrc(0, trial_count, p_value))
    if not p_value >= MIN_P_VALUE:
        raise EorlabError(
            f"No model fits {name}: it is outside the model (p = {p_value:.2g}), so there are no intervals. "
            f"Check that it is in mK (`unit`), {'is in emission from heated gas, ' if assume_heated else ''}has no "
            "foregrounds, and records any noise in it."
        )
    return GoodnessOfFit(chi2, features.shape[1], p_value)


class SummaryFit:
    """The posterior `density` of `lightcone`. `fingerprint` identifies it in a checkpoint of the chain."""

    def __init__(
        self, lightcone: Lightcone, density: MixturePosterior, goodness: GoodnessOfFit, fingerprint: str
    ) -> None:
        self._lightcone, self.density, self._goodness, self.fingerprint = lightcone, density, goodness, fingerprint

    @classmethod
    def from_emulator(cls, lightcone: Lightcone, emulator: Emulator, settings: InferSettings, prior: Prior) -> Self:
        """Build the fit from the estimator of `emulator` whose observation matches that of `lightcone`."""
        config, estimators = emulator.setup, emulator.get_estimators(settings.statistic)
        check_not_synthesised_observation(lightcone := config.trim_to_band(lightcone))
        if mismatch := config.describe_grid_mismatch(lightcone):
            raise EorlabError(f"{mismatch} as the emulator has. Train one for this grid, or leave out `emulator`.")
        lightcone.usable_values("This emulator")
        if settings.hours and not get_observation_settings(lightcone):
            lightcone = observe(
                lightcone, next(iter(config.arrays.values()), None), settings.seed, hours=settings.hours
            )
        actual_settings = get_observation_settings(lightcone)
        for case, observation_settings in config.cases.items():
            is_matching = (
                observation_settings
                and actual_settings
                and recorded(lightcone)
                and observation_settings.replace(hours=actual_settings.hours).as_dict() == actual_settings.as_dict()
            )
            if observation_settings is actual_settings or (
                observation_settings
                and actual_settings
                and is_matching
                and abs(actual_settings.hours / observation_settings.hours - 1) <= HOURS_TOLERANCE
            ):
                preprocessor = config.preprocessors[case]
                chunks = preprocessor.build_chunks(preprocessor.compute_sky_modes(lightcone.brightness_temp))
                features, estimator = measure_features(settings.statistic, chunks), estimators[case]
                goodness = check_goodness_of_fit(lightcone.name, features, estimator)
                return cls(lightcone, estimator.predict_posterior(features, prior), goodness, estimator.fingerprint)
        raise EorlabError(
            f"The observation of {lightcone.name} matches none of this emulator's cases ({', '.join(config.cases)}; "
            "first array, no smoothing or wedge removal). "
            "Observe it with those settings, or run a campaign for its observation (`summary_hours`)."
        )

    def build_posterior(self, chain: Chain) -> xr.Dataset:
        posterior = summarise_chain(chain, self.density.prior).assign_attrs(self._goodness._asdict())
        post_burn_in = chain.unit_coordinates[posterior.attrs["burn_in"] :].reshape(-1, self.density.parameters)
        if (
            self.density.prior.is_narrower_than(self.density.full_prior)
            and self.density.compute_p_value(post_burn_in) < MIN_P_VALUE
        ):
            raise EorlabError(f"No model fits {self._lightcone.name} inside this prior. Loosen `fix` and `prior`.")
        if (derived := self.density.derived).names:
            rng = np.random.default_rng(0)
            unit_coordinates, prior = (
                post_burn_in[rng.integers(len(post_burn_in), size=DERIVED_SAMPLE_COUNT)],
                self.density.prior,
            )
            draws = self.density.sample_derived(unit_coordinates, rng)
            posterior["drawn_parameters"] = (
                ("model", "parameter"),
                prior.from_unit_cube(unit_coordinates[:STORED_SAMPLE_COUNT])[:, prior.free],
            )
            posterior["derived_draws"] = ("model", "derived"), draws[:STORED_SAMPLE_COUNT]
            posterior = posterior.assign(
                {f"derived_{name}": variable for name, variable in compute_intervals(draws, "derived").items()}
            )
            posterior = posterior.assign_coords(derived=list(derived.names))
        if observation_settings := recorded(self._lightcone):
            posterior.attrs["sensitivity"] = get_sensitivity_name(observation_settings)
        return posterior
