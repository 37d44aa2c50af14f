"""Measure an emulator's data vector on a lightcone, and match its noise to one of the emulator's arrays."""

from dataclasses import dataclass

import numpy as np

from eorlab.errors import EorlabError
from eorlab.inference.datasets.campaign_config import CampaignConfig
from eorlab.inference.emulator.covariance import NoiseLevel
from eorlab.lightcone import Lightcone
from eorlab.statistics.maps import subtract_noise
from eorlab.statistics.wedge import Wedge
from eorlab.telescope.noise import noise_variance
from eorlab.telescope.observation import check_not_synthesised_observation, get_observation_settings, recorded
from eorlab.telescope.settings import ObserveSettings

# Maximum fractional difference in shape between the noise power of an observation and that of an emulator's array.
NOISE_TOLERANCE = 0.1
CASES = {"no noise": None, "1000 h": 1000.0, "104 h": 104.0}


@dataclass(frozen=True, eq=False)
class MeasuredVector:
    """The full data `vector` of a campaign. If `wedge_removed`, only the bins outside the wedge are valid."""

    vector: np.ndarray
    noise: NoiseLevel | None
    wedge_removed: bool


def measure_signal(lightcone: Lightcone, config: CampaignConfig) -> MeasuredVector:
    """Measure the noise-subtracted data vector of `lightcone`. Raise if it is incompatible with `config`."""
    lightcone.check_21cm_line("An emulator")
    check_not_synthesised_observation(lightcone)
    if lightcone.flag_summary:
        raise EorlabError(
            f"{lightcone.flag_summary} The emulator's errors are valid only for a band without gaps, "
            "so train one on a redshift range that has no flags (eorlab campaign, then eorlab train)."
        )
    if mismatch := config.describe_grid_mismatch(lightcone):
        raise EorlabError(
            f"{mismatch} as the emulator has. Train one for this grid and band, or fit a summary (`statistic='power'`)."
        )
    maps, observation_settings = (
        config.annuli.compute_maps(config.annuli.extract_sky_modes(lightcone.usable_values())),
        get_observation_settings(lightcone),
    )
    if observation_settings is None:
        return MeasuredVector(config.spectra.compute_vector(maps), None, False)
    if observation_settings.resolution_arcmin or observation_settings.resolution_mhz:
        raise EorlabError(
            f"{lightcone.name} was smoothed, and the emulator's spectra are not. Observe it without smoothing."
        )
    if observation_settings.wedge_deg is not None and observation_settings.wedge_buffer_h_mpc > Wedge().buffer_h_mpc:
        raise EorlabError(
            f"{lightcone.name} has a wedge buffer of {observation_settings.wedge_buffer_h_mpc:g} h/Mpc, "
            "which removes more than the emulator's wedge. "
            f"Observe it with a buffer of at most {Wedge().buffer_h_mpc:g} h/Mpc."
        )
    power = config.annuli.compute_noise_power(_compute_noise_variance(lightcone, observation_settings))
    noise = _match_noise_level(power, config, lightcone.name) if power.any() else None
    return MeasuredVector(
        config.spectra.compute_vector(subtract_noise(maps, power)), noise, observation_settings.wedge_deg is not None
    )


def get_observation_cases(config: CampaignConfig) -> dict[str, float | None]:
    """Return the hours of each case; only the noise-free case if `config` has no arrays."""
    return {name: hours for name, hours in CASES.items() if hours is None or config.arrays}


def get_noise_level(config: CampaignConfig, layout: str | None, hours: float | None) -> NoiseLevel | None:
    """Return the noise level after `hours` of the array `layout` (by default the first), or None without `hours`."""
    names = [name.casefold() for name in config.arrays]
    if hours is None:
        return None
    if not names or (layout is not None and layout.casefold() not in names):
        raise EorlabError(
            f"The emulator supports {' and '.join(config.arrays) or 'no telescope'}. "
            "Run a campaign with the required array (`layouts`)."
        )
    index = names.index(layout.casefold()) if layout else 0
    return NoiseLevel(index, list(config.arrays.values())[index].hours / hours)


def create_observation_settings(config: CampaignConfig, noise: NoiseLevel) -> ObserveSettings:
    array = list(config.arrays.values())[noise.array]
    return array.replace(hours=array.hours / noise.level)


def _compute_noise_variance(lightcone: Lightcone, observation_settings: ObserveSettings) -> np.ndarray:
    if recorded(lightcone) is not None:
        return noise_variance(lightcone, observation_settings)
    return np.where(np.isfinite(noise_variance(lightcone, observation_settings.replace(resolution_mhz=0))), 0, np.inf)


def _match_noise_level(power: np.ndarray, config: CampaignConfig, name: str) -> NoiseLevel:
    for array, reference_power in enumerate(config.noise_power if np.isfinite(power).all() else ()):
        ratio = power / reference_power
        if abs(ratio / ratio.mean() - 1).max() <= NOISE_TOLERANCE:
            return NoiseLevel(array, float(ratio.mean()))
    raise EorlabError(
        f"The noise in {name} is not like that of the emulator's arrays ({', '.join(config.arrays) or 'it has none'}). "
        "Observe with one of them and its default track, or run a campaign with yours "
        "(`layouts`, `sensitivity`, `declination_deg`, `hours_per_day`)."
    )
