"""Fit a power spectrum with an emulator of its mean and an explicit likelihood."""

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.inference.emulator.emulator import Emulator, StatisticEmulator
from eorlab.inference.emulator.measured_vector import (
    MeasuredVector,
    create_observation_settings,
    get_noise_level,
    measure_signal,
)
from eorlab.inference.posterior.chain_summary import MIN_P_VALUE, summarise_spectrum_fit
from eorlab.inference.posterior.likelihood import Likelihood
from eorlab.inference.posterior.sampler import Chain
from eorlab.inference.prior import Prior
from eorlab.inference.settings import InferSettings
from eorlab.lightcone import Lightcone
from eorlab.telescope.observation import observe, recorded
from eorlab.telescope.sensitivity import get_sensitivity_name

# Minimum median ratio of the measured power to the emulator's floor, below which it cannot resolve power.
MIN_POWER_RATIO = 1e-3
UNCALIBRATED_WARNING = (
    "This emulator was stored with no calibration of its p-value. Train it again from its campaign for one."
)


class SpectrumFit:
    """The likelihood `density` of a spectrum of `lightcone`. Raises if the best fit has p < `MIN_P_VALUE`."""

    def __init__(self, lightcone: Lightcone, emulator: Emulator, settings: InferSettings, prior: Prior) -> None:
        self._lightcone, self._model, self.fingerprint = lightcone, emulator[settings.statistic], emulator.fingerprint
        self._is_prior_restricted = prior.is_narrower_than(emulator.setup.prior)
        measurement = _observe_and_measure(lightcone, emulator, settings)
        self.density = build_likelihood(measurement, emulator, settings.statistic, prior)
        self._observation_settings = measurement.noise and (
            recorded(lightcone) or create_observation_settings(emulator.setup, measurement.noise)
        )
        self._check_chi2(self._model.minimise_chi2(self.density))

    def build_posterior(self, chain: Chain) -> xr.Dataset:
        posterior = summarise_spectrum_fit(chain, self.density).assign_coords(self._model.bins.coords)
        self._check_chi2(posterior.attrs["chi2"])
        if self._observation_settings:
            posterior.attrs["sensitivity"] = get_sensitivity_name(self._observation_settings)
        if self._model.calibration is None:
            posterior.attrs["warnings"].append(UNCALIBRATED_WARNING)
        return posterior

    def _check_chi2(self, chi2: float) -> None:
        if not (p_value := self.density.compute_p_value(chi2)) >= MIN_P_VALUE:
            hint = "Loosen `fix` and `prior`, or check" if self._is_prior_restricted else "Check"
            raise EorlabError(
                f"No model fits {self._lightcone.name} (χ² = {chi2:.4g} for "
                f"{self.density.degrees_of_freedom} degrees of freedom, p = {p_value:.2g}), so there are no intervals. "
                f"{hint} that it is in mK, comes from the emulator's model and prior, and records any noise in it."
            )


def build_likelihood(
    measurement: MeasuredVector, emulator: Emulator, statistic: str, prior: Prior | None = None
) -> Likelihood:
    if measurement.wedge_removed and statistic != "eps-wedge":
        raise EorlabError(
            "The wedge was removed from this lightcone. Fit the ePS outside it (`statistic='eps-wedge'`)."
        )
    model = emulator[statistic]
    return model.build_likelihood(measurement.vector[model.positions], measurement.noise, prior)


def _observe_and_measure(lightcone: Lightcone, emulator: Emulator, settings: InferSettings) -> MeasuredVector:
    """Measure the data vector of `lightcone`, observed with the emulator's first array if `settings.hours` is set."""
    lightcone = emulator.setup.trim_to_band(lightcone)
    measurement = measure_signal(lightcone, emulator.setup)
    if measurement.noise is None:
        _check_power_level(lightcone, measurement, emulator[settings.statistic])
        if noise := get_noise_level(emulator.setup, None, settings.hours):
            return measure_signal(
                observe(lightcone, create_observation_settings(emulator.setup, noise), settings.seed), emulator.setup
            )
    return measurement


def _check_power_level(lightcone: Lightcone, measurement: MeasuredVector, model: StatisticEmulator) -> None:
    """Reject `measurement` if its power is negligible: zeros or a cube in K would fit any nearly ionised model."""
    if (ratio := np.median(abs(measurement.vector[model.positions]) / model.network.floor)) < MIN_POWER_RATIO:
        raise EorlabError(
            f"No model fits {lightcone.name}: its median power is {ratio:.1e} times the emulator's power floor, "
            f"and the minimum is {MIN_POWER_RATIO:g}. Check that it contains a signal, and its unit (`unit`)."
        )
