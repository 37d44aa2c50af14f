"""Every statistic of one lightcone, by name."""

from collections.abc import Callable, Generator, Sequence
from functools import cache

import xarray as xr

from eorlab.analysis.spectra import Spectra, cylindrical_power, needs_maps_estimator, spherical_power
from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.runtime.steps import Progress
from eorlab.statistics.binning import PUBLISHED_K_EDGES
from eorlab.statistics.bispectrum import bispectrum
from eorlab.statistics.bubbles import bubble_sizes
from eorlab.statistics.histogram import histogram, history
from eorlab.statistics.minkowski import minkowski_functionals
from eorlab.statistics.power import planar_power
from eorlab.statistics.settings import SpectrumSettings
from eorlab.statistics.wedge import build_wedge
from eorlab.telescope.observation import get_observation_settings, recorded
from eorlab.telescope.sensitivity import get_sensitivity_name

STATISTIC_NAMES = (
    *("maps", "cps", "sps", "eps", "eps_cylindrical", "power_3d", "power_cylindrical", "power_xy", "power_xz"),
    *("histogram", "history", "minkowski", "bubble_sizes", "bispectrum", "scattering"),
)
# These do not apply to every lightcone. Unless requested by name, one that fails is skipped with a note.
OPTIONAL_STATISTICS = ("power_xz", "minkowski", "bubble_sizes", "bispectrum", "scattering")
# The MAPS grows as the square of the channel count, and exceeds this size at about 530 channels.
MAX_DEFAULT_MAPS_MB = 40


def measure_statistics(
    lightcone: Lightcone, settings: SpectrumSettings | None = None, only: Sequence[str] = (), taper: str | None = None
) -> Generator[Progress, None, tuple[dict[str, xr.Dataset], list[str]]]:
    """Measure the statistics in `only` (default: all), returning them with notes. Spectra are noise-subtracted."""
    lightcone.unflagged_values()
    settings = settings or SpectrumSettings()
    get_spectra = cache(lambda: Spectra.of(lightcone, settings))
    measure_functions, results, notes = (
        _build_measure_functions(lightcone, settings, get_spectra, taper),
        {},
        _collect_notes(lightcone),
    )
    if unknown := [name for name in only if name not in measure_functions]:
        raise EorlabError(
            f"There is no statistic {unknown[0]!r} for this lightcone. Valid names: {', '.join(measure_functions)}."
        )
    names = list(only or measure_functions)
    if not only and (megabytes := 4e-6 * len(get_spectra().annuli) * lightcone.shape[2] ** 2) > MAX_DEFAULT_MAPS_MB:
        names.remove("maps")
        notes.append(f"Left out maps: its size is {megabytes:.0f} MB. To save it, request it by name (`only='maps'`).")
    for completed, name in enumerate(names, 1):
        try:
            results[name] = measure_functions[name]()
        except EorlabError as error:
            if only or name not in OPTIONAL_STATISTICS:
                raise
            notes.append(f"Left out {name}: {error}")
        yield Progress(completed, len(names))
    notes += [
        f"Left out of {name}: {result.attrs['left_out']}"
        for name, result in results.items()
        if "left_out" in result.attrs
    ]
    return results, notes


def _collect_notes(lightcone: Lightcone) -> list[str]:
    notes = [f"{lightcone.flag_summary} They are left out."] if lightcone.flag_summary else []
    if lightcone.is_synthesised_observation:
        notes.append(
            f"{lightcone.name} is a realisation of an observation: every statistic is of signal and noise together."
        )
    if noise_settings := recorded(lightcone):
        notes.append(
            "The recorded noise is subtracted from the MAPS and the spectra, "
            f"with {get_sensitivity_name(noise_settings)}. The other statistics include it."
        )
    return notes


def _build_measure_functions(
    lightcone: Lightcone, settings: SpectrumSettings, get_spectra: Callable[[], Spectra], taper: str | None
) -> dict[str, Callable[[], xr.Dataset]]:
    bins, bin_count, wedge = (
        PUBLISHED_K_EDGES if settings.published else settings.bins,
        settings.bins,
        build_wedge(settings),
    )
    fft_spectra: dict[str, Callable[[], xr.Dataset]] = {
        "power_3d": lambda: spherical_power(lightcone, bins, taper=taper, wedge=wedge),
        "power_cylindrical": lambda: cylindrical_power(lightcone, bin_count, bin_count, taper=taper, wedge=wedge),
        "power_xy": lambda: planar_power(lightcone, "xy", bins, taper=taper),
        "power_xz": lambda: planar_power(lightcone, "xz", bins, taper=taper),
    }
    if needs_maps_estimator(lightcone, taper, allow_flags=True):
        maps_spectra = {
            "power_3d": lambda: get_spectra().whole(),
            "power_cylindrical": lambda: get_spectra().cylindrical(),
        }
        fft_spectra = maps_spectra if get_observation_settings(lightcone) else fft_spectra | maps_spectra
    return {
        "maps": lambda: get_spectra().maps(),
        "cps": lambda: get_spectra().cylindrical(),
        "sps": lambda: get_spectra().sliced(),
        "eps": lambda: get_spectra().evolving(),
        "eps_cylindrical": lambda: get_spectra().evolving_cylindrical(),
        **fft_spectra,
        "histogram": lambda: histogram(lightcone),
        "history": lambda: history(lightcone),
        "minkowski": lambda: minkowski_functionals(lightcone),
        "bubble_sizes": lambda: bubble_sizes(lightcone),
        "bispectrum": lambda: bispectrum(lightcone),
        "scattering": lambda: _measure_scattering(lightcone),
    }


def _measure_scattering(lightcone: Lightcone) -> xr.Dataset:
    from eorlab.scattering.statistics import scattering_statistics  # loads torch

    return scattering_statistics(lightcone)
