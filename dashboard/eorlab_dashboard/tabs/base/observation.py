"""The observation that the Telescope, Recovery and Inference tabs, their captions and their scripts all read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

import numpy as np

from eorlab.lightcone import Lightcone
from eorlab.simulation.model import get_simulation_settings
from eorlab.statistics.ionisation import ionised_cells
from eorlab.telescope.observation import (
    get_observation_settings,
    has_recorded_foregrounds,
    inline_tables,
    observe,
    recorded,
)
from eorlab.telescope.sensitivity import get_sensitivity_name
from eorlab.telescope.settings import ObserveSettings

AUTO, SKY, DATA = "auto", "sky", "data"
CUBE_TYPES = {"Detect from its values": AUTO, "A noise-free sky": SKY, "Observed data": DATA}
# Noise-free 21-cm emission lies in this range. Interferometer data have zero mean, and foregrounds are far brighter.
EMISSION_RANGE_MK = (0.0, 200.0)
MAX_TESTED_CHANNELS = 16
ANALYSIS_NAME = "This tab"
# Placeholder for an uploaded station or sensitivity table, in a menu or a link.
UPLOADED = "Uploaded"
# In the metadata of a primary beam that was computed, not uploaded.
STATION_DIAMETER_KEY = "station_diameter_m"
# Caption text for each field of `ObserveSettings` that is named only if it differs from its default.
SETTING_FORMATS = {
    "declination_deg": "declination {:g}°",
    "hours_per_day": "{:g} h a day",
    "latitude_deg": "latitude {:g}°",
    "min_baselines": "at least {:g} baselines per uv cell",
    "wedge_deg": "wedge cut to {:g}°",
    "wedge_buffer_h_mpc": "wedge buffer {:g} h/Mpc",
    "resolution_arcmin": "smoothed to {:g}′",
    "resolution_mhz": "smoothed over {:g} MHz",
}


@dataclass(frozen=True, eq=False)
class MockParameters:
    """The arguments of `observe`, other than the sky."""

    settings: ObserveSettings = field(default_factory=ObserveSettings)
    seed: int = 0
    foregrounds: bool = False


@dataclass(frozen=True, eq=False)
class Observation:
    """A mock of `source` if `mock` is set. Otherwise `source` itself, with any cubes that describe its noise.

    `sky` is the true signal, if it is known. `source_variable` is the name of `source` in a script.
    """

    source: Lightcone
    mock: MockParameters | None = None
    sky: Lightcone | None = None
    ancillary_cubes: Mapping[str, Lightcone] = field(default_factory=dict)
    source_variable: str = "cone"

    @property
    def arguments(self) -> tuple[Lightcone, ObserveSettings | None, int, bool]:
        """The arguments of `create_data`. Equal observations have equal arguments, and so share one cache entry."""
        mock = self.mock
        return (self.source, mock.settings, mock.seed, mock.foregrounds) if mock else (self.source, None, 0, False)

    @property
    def settings(self) -> ObserveSettings | None:
        """The settings of the mock, or those in the record of `source`, or None if it has no record."""
        return self.mock.settings if self.mock else get_observation_settings(self.source)

    @property
    def has_foregrounds(self) -> bool:
        return self.mock.foregrounds if self.mock else has_recorded_foregrounds(self.source)

    @property
    def sky_variable(self) -> str:
        """The expression for `sky` in a script."""
        return "None" if self.sky is None else self.source_variable if self.sky is self.source else "sky"

    def has_same_parameters(self, other: Observation) -> bool:
        """Return whether this mock has the settings, seed and foregrounds in the record of `other.source`."""
        record = other.source.metadata.get("observation", {})
        return self.mock is not None and (
            inline_tables(self.mock.settings).as_dict() == record.get("settings")
            and (self.mock.seed, self.mock.foregrounds) == (record.get("seed"), bool(record.get("foregrounds")))
        )

    def replace_settings(self, **changes: float) -> Self:
        """Return the mock with these fields of `ObserveSettings` changed. Existing data are returned unchanged."""
        if self.mock is None:
            return self
        return replace(self, mock=replace(self.mock, settings=self.mock.settings.replace(**changes)))

    def remove_telescope(self) -> Self:
        """Return the noise-free sky instead of the mock. Existing data are returned unchanged."""
        return replace(self, mock=None)

    def describe(self, *, include_draws: bool = True, include_model: bool = True) -> str:
        """Return a caption that names the lightcone and everything that determines the data.

        Pass `include_draws=False` for a figure that depends on neither the seed nor the foregrounds, and
        `include_model=False` to omit the parameters of a simulation.
        """
        lightcone = self.sky or self.source
        parts = [describe_lightcone(lightcone) if include_model else lightcone.name]
        if self.ancillary_cubes:
            return f"{self.source.name}, with {' and '.join(cube.name for cube in self.ancillary_cubes.values())}"
        if (settings := self.settings) is None:
            return f"{parts[0]}, {'with no record of its noise' if self.sky is None else 'with no telescope'}"
        parts += _describe_settings(settings)
        if not include_draws:
            return ", ".join(parts)
        parts += ["with foregrounds"] * self.has_foregrounds
        if self.mock:
            parts.append(f"noise seed {self.mock.seed}")
        elif recorded(self.source):
            parts.append(f"noise seed {self.source.metadata['observation'].get('seed', 'unknown')}")
        else:
            parts.append("without noise")
        return ", ".join(parts)

    def describe_unknown_noise(self) -> str:
        """Return a hint if neither an observation record nor an ancillary cube describes the noise; otherwise ""."""
        if self.sky or self.ancillary_cubes or has_observation_record(self.source) or not self.source.is_21cm_line:
            return ""
        return self.source.fault or (
            f"{self.source.name} is used as observed data, but has no record of its noise. Give its noise cube or "
            "other half on Recovery. If it is a simulation without noise, set “Cube type” to "
            "“A noise-free sky”."
        )

    def to_code(self) -> str:
        """Return a Python expression for the data."""
        if (mock := self.mock) is None:
            return self.source_variable
        arguments = f"eorlab.{mock.settings!r}, seed={mock.seed}, foregrounds={mock.foregrounds}"
        return f"eorlab.observe({self.source_variable}, {arguments})"

    def format_ancillary_code(self) -> str:
        """Return Python that assigns `cubes`, the keyword arguments that pass the ancillary cubes to the engine."""
        if not self.ancillary_cubes:
            return "cubes = {}"
        sources = {
            name: cube.metadata.get(STATION_DIAMETER_KEY, cube.name) for name, cube in self.ancillary_cubes.items()
        }
        paths = ", ".join(f"{name}={source!r}" for name, source in sources.items())
        return f"from eorlab.recovery.ancillary import load_observation\n\ncubes = load_observation(cone, {paths})[1]"


def create_data(source: Lightcone, settings: ObserveSettings | None, seed: int, foregrounds: bool) -> Lightcone:
    """Return the data of the `Observation` that has these `arguments`."""
    source.check_21cm_line(ANALYSIS_NAME)
    return source if settings is None else observe(source, settings, seed, foregrounds=foregrounds)


def has_observation_record(lightcone: Lightcone) -> bool:
    """Return whether the metadata identify `lightcone` as an observation, or as a realisation of one."""
    return lightcone.observation is not None or lightcone.is_synthesised_observation


@lru_cache(maxsize=1)  # opening a lightcone asks several times
def is_noise_free(lightcone: Lightcone) -> bool:
    """Return whether the values rule out noise: they lie in `EMISSION_RANGE_MK`, or form bubbles at one exact level."""
    unflagged_channels = np.flatnonzero(~lightcone.flagged)
    if lightcone.fault or len(unflagged_channels) < 2:
        return False
    channels = unflagged_channels[:: -(-len(unflagged_channels) // MAX_TESTED_CHANNELS)]
    values = lightcone.brightness_temp[..., channels]
    if EMISSION_RANGE_MK[0] <= values.min() and values.max() <= EMISSION_RANGE_MK[1]:
        return True
    sample = lightcone.replace(brightness_temp=values, redshifts=lightcone.redshifts[channels], metadata={})
    return not sample.fault and ionised_cells(sample) is not None


def describe_lightcone(lightcone: Lightcone) -> str:
    if (simulation := get_simulation_settings(lightcone)) is None:
        return lightcone.name
    model, seed = simulation
    parameters = f"M_min {model.m_min:.3g}, N_ion {model.n_ion:.4g}, R_mfp {model.r_mfp:.4g}"
    parameters += "" if model.log_lx is None else f", log L_X {model.log_lx:g}"
    return f"{lightcone.name} ({parameters}, seed {seed})"


def _describe_settings(settings: ObserveSettings) -> list[str]:
    array = settings.layout if isinstance(settings.layout, str) else f"{len(settings.layout)} stations"
    values, defaults = settings.as_dict(), ObserveSettings().as_dict()
    return [
        f"{settings.hours:g} h of {array} with {get_sensitivity_name(settings)}",
        *(text.format(values[name]) for name, text in SETTING_FORMATS.items() if values[name] != defaults[name]),
    ]
