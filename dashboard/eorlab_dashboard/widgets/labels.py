"""The labels of the controls, which replace the names of settings and parameters in the engine's messages."""

import re

from eorlab.errors import SettingReference, format_setting_references
from eorlab.io.settings import LoadSettings
from eorlab.simulation.settings import PARAMETERS, SimulationSettings
from eorlab.statistics.settings import SpectrumSettings
from eorlab.synthesis.settings import SynthesisSettings
from eorlab.telescope.settings import ObserveSettings

LABELS = {
    name: field.label
    for settings_class in (LoadSettings, SpectrumSettings, SynthesisSettings, ObserveSettings)
    for name, field in settings_class.get_fields().items()
} | {
    "z_range": "Redshift range",
    "downsample_los": "Downsample the line of sight",
    "fill": "Fill (mK)",
    "z_first": "First redshift",
    "z_last": "Last redshift",
    "spacing": "Evenly spaced in",
    "redshifts": "Redshift file",
    "redshift": "One redshift",
    "beam_arcmin": "Beam (arcmin)",
    "little_h": "h",
    "omega_m": "Ωm",
    "omega_b": "Ωb",
    "sigma_8": "σ₈",
    "n_s": "Spectral index n_s",
    "rest_frequency_mhz": "Rest frequency (MHz)",
    "dtype": "Type of values",
    "los_axis": "Line-of-sight axis",
    "hours": "Integration time",
    "hours_per_day": "Hours a day",
    "layout": "Array",
    "declination_deg": "Declination (°)",
    "resolution_arcmin": "Beam FWHM (arcmin)",
    "resolution_mhz": "Frequency FWHM (MHz)",
    "wedge_deg": "Foreground wedge",
    "cleaning": "Cleaning",
    "noise": "Noise cube",
    "other_half": "Other half",
    "psf": "PSF cube",
    "primary_beam": "Primary beam",
    "station_diameter_m": "Station diameter (m)",
    "constraints": "Other probes",
    "assume_heated": "Assume heated gas",
    "steps": "Steps",
    "statistic": "Statistic",
    "count": "Realisations",
    "twins": "Gaussian twins",
}
SYMBOLS = {name: SimulationSettings.param[name].label.split(" [")[0] for name in PARAMETERS}
_SYMBOL = re.compile(rf"(?<![\w/'`])({'|'.join(SYMBOLS)})\b(?![.'/]\w)")
_PARENTHESES = re.compile(r" \(`(\w+)[^()]*\)")


def format_control_labels(message: str) -> str:
    """Return `message` with each setting that it names as its control. One with no control is cut from parentheses."""
    message = _PARENTHESES.sub(lambda match: match[0] if match[1] in LABELS else "", message)
    return format_setting_references(_SYMBOL.sub(lambda symbol: SYMBOLS[symbol[1]], message), _format_control)


def get_control_label(name: str) -> str:
    return SYMBOLS.get(name) or LABELS.get(name, name.replace("_", " ").capitalize())


def _format_control(setting: SettingReference) -> str:
    label = f"“{get_control_label(setting.name)}”"
    match setting.value:
        case None | True:
            return label
        case False:
            return f"{label} off"
        case (low, high):
            return f"{label} {low} to {high}"
        case value:
            return f"{label} {value}"
