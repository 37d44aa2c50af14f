"""Resolve a file's grid, cosmology and unit from its header and the `LoadSettings`. Missing values raise an error."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from eorlab.cosmology import (
    ASSUMED_COSMOLOGY,
    BOLTZMANN_JY_M2_PER_K,
    Cosmology,
    compute_frequency,
    compute_redshift,
    compute_wavelength,
)
from eorlab.errors import EorlabError
from eorlab.io.rounded_channels import restore_even_spacing
from eorlab.io.safety.limits import describe_shape
from eorlab.io.settings import LoadSettings, MissingSettings
from eorlab.io.source import CubeSource
from eorlab.io.tables.redshift_lists import read_redshift_list
from eorlab.io.units import get_conversion_factor
from eorlab.lightcone.checks import validate_cell_size, validate_redshifts

PARTICLE_UNIT = "particles per cell"
BEAM_SR_PER_FWHM2 = np.pi / (4 * np.log(2))
# The reference unit of each kind that converts to a temperature, keyed by its solid-angle denominator.
_BRIGHTNESS_UNITS = {"": "K", "beam": "Jy/beam", "pixel": "Jy/pixel", "sr": "Jy/sr"}
_SETTING_HINTS = {
    "cell_size": ("cell size", "`cell_size`"),
    "z_first": ("redshifts", "`z_first`, `z_last` and `spacing` (or `redshifts`, or `redshift` for a box)"),
    "z_last": ("last redshift", "`z_last`"),
    "spacing": ("spacing of channels", "`spacing` (distance, redshift or frequency)"),
    "redshift": ("redshift", "`redshift`"),
    "unit": ("unit", "`unit`"),
    "beam_arcmin": ("beam", "`beam_arcmin`"),
    "particles_per_cell": ("mean number of particles in a cell", "`particles_per_cell`"),
}


@dataclass(frozen=True)
class Grid:
    """The resolved grid of the entire file, in the file's channel order."""

    cosmology: Cosmology
    redshifts: np.ndarray
    rest_frequency_mhz: float
    # Exactly one is set: an image has a fixed pixel angle, and a simulation a fixed comoving cell size.
    cell_size_mpc: float | None
    pixel_rad: float | None
    mk_per_unit: np.ndarray
    notes: list[str]
    # The solid angle of each channel's beam, if the values are in Jy/beam.
    beam_sr: np.ndarray | float | None


def find_missing_settings(source: CubeSource, settings: LoadSettings) -> list[str]:
    """Return the names of the required settings that neither `source` nor `settings` provides."""
    missing = []
    if all(size is None for size in (source.cell_size_mpc, source.pixel_rad, settings.cell_size, settings.box_size)):
        missing.append("cell_size")
    unset_range = [name for name in ("z_first", "z_last", "spacing") if getattr(settings, name) is None]
    file_redshifts = (source.redshifts, source.distances_mpc, source.first_redshift, source.box_redshift)
    if (
        settings.redshifts is None
        and settings.redshift is None
        and (len(unset_range) < 3 or all(z is None for z in file_redshifts))
    ):
        missing += ["redshift"] if source.unit == PARTICLE_UNIT and len(unset_range) == 3 else unset_range
    unit = settings.unit or source.unit
    parsed = _parse_brightness_unit(unit or "")
    if unit == PARTICLE_UNIT:
        missing += ["particles_per_cell"] * (settings.particles_per_cell is None)
    elif unit != "" and not parsed:
        missing.append("unit")
    elif parsed and parsed[0] == "beam" and source.beam_sr is None and settings.beam_arcmin is None:
        missing.append("beam_arcmin")
    return missing


def resolve_grid(path: Path, source: CubeSource, settings: LoadSettings) -> Grid:
    if settings.unit and not _parse_brightness_unit(settings.unit):
        raise EorlabError(f"The unit {settings.unit!r} is not supported. Give mK, K, uK, Jy/beam, Jy/pixel or Jy/sr.")
    if missing := find_missing_settings(source, settings):
        reported = [name for name in missing if "z_first" not in missing or name not in ("z_last", "spacing")]
        labels, options = zip(*(_SETTING_HINTS[name] for name in reported), strict=True)
        unknown = f" ({source.unit!r} is not one that eorlab converts)" if "unit" in missing and source.unit else ""
        cause = f"{path.name}, of {describe_shape(source.shape)} cells, does not say its {' or '.join(labels)}"
        reasons = "".join(f" {source.rejections[name]}" for name in missing if name in source.rejections)
        raise MissingSettings(f"{cause}{unknown}.{reasons}", f"Give {'; '.join(options)}.", missing)
    cosmology, notes = _resolve_cosmology(source, settings)
    cell_size = _resolve_cell_size(source, settings, cosmology)
    rest_frequency_mhz = source.get_rest_frequency(settings)
    listed, list_notes = (
        (None, []) if settings.redshifts is None else read_redshift_list(settings.redshifts, rest_frequency_mhz)
    )
    notes += list_notes
    redshifts = _resolve_redshifts(path, source, settings.replace(redshifts=listed), cosmology, cell_size)
    if listed is not None and (even := restore_even_spacing(redshifts, cosmology, rest_frequency_mhz)) is not None:
        notes.append("The listed channels are evenly spaced to within their last decimal, and are made exactly so.")
        redshifts = even
    pixel_sr = (
        source.pixel_rad**2
        if cell_size is None and source.pixel_rad
        else (cell_size / cosmology.distance(redshifts)) ** 2
    )
    scale = _compute_mk_per_unit(source, settings, cosmology, redshifts, pixel_sr)
    if (settings.unit or source.unit) == "":
        notes.append("This field is not a brightness temperature. Its values are kept as they are, and labelled mK.")
    if source.unit and settings.unit and _parse_brightness_unit(source.unit) != _parse_brightness_unit(settings.unit):
        notes.append(f"The values are taken to be in {settings.unit}, though {path.name} has them in {source.unit}.")
    if (
        (file_cell_size := _get_file_cell_size(source, cosmology)) is not None
        and cell_size
        and not np.allclose(cell_size, file_cell_size)
    ):
        notes.append(f"The cell size given replaces that of {path.name}, {file_cell_size} Mpc.")
    pixel_rad = source.pixel_rad if cell_size is None else None
    return Grid(
        cosmology,
        redshifts,
        rest_frequency_mhz,
        cell_size,
        pixel_rad,
        np.broadcast_to(scale, redshifts.shape),
        notes,
        _resolve_beam_sr(source, settings),
    )


def _parse_brightness_unit(text: str) -> tuple[str, float] | None:
    """Return the kind of the unit `text` and its factor to that kind's K or Jy, or None if it is not a brightness."""
    factors = ((kind, get_conversion_factor(text, unit)) for kind, unit in _BRIGHTNESS_UNITS.items())
    return next(((kind, factor) for kind, factor in factors if factor), None)


def _resolve_cosmology(source: CubeSource, settings: LoadSettings) -> tuple[Cosmology, list[str]]:
    base = source.cosmology or ASSUMED_COSMOLOGY
    overrides = {"h": settings.little_h, "omega_m": settings.omega_m, "omega_b": settings.omega_b}
    is_complete = None not in overrides.values()
    overrides |= {"sigma_8": settings.sigma_8, "n_s": settings.n_s}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if not overrides:
        return base, []
    cosmology = replace(base, **overrides, assumed=False)
    fallback = "Planck 2018" if base.assumed else "the file"
    return cosmology, [f"The cosmology is {cosmology}; what was not given is from {fallback}."] * (not is_complete)


def _resolve_cell_size(source: CubeSource, settings: LoadSettings, cosmology: Cosmology) -> float | None:
    if settings.cell_size and settings.box_size:
        raise EorlabError("Both a cell size and a box size are given. Give only one.")
    if requested := settings.cell_size or (settings.box_size or 0) / source.shape[0]:
        return requested / (cosmology.h if settings.length_unit == "Mpc/h" else 1)
    file_cell_size = _get_file_cell_size(source, cosmology)
    return None if file_cell_size is None else validate_cell_size(file_cell_size)


def _get_file_cell_size(source: CubeSource, cosmology: Cosmology) -> float | None:
    return source.cell_size_mpc / cosmology.h if source.cell_size_mpc and source.per_little_h else source.cell_size_mpc


def _resolve_redshifts(
    path: Path, source: CubeSource, settings: LoadSettings, cosmology: Cosmology, cell_size: float | None
) -> np.ndarray:
    channel_count = source.shape[2]
    option_groups = [settings.redshifts], [settings.z_first, settings.z_last, settings.spacing], [settings.redshift]
    if sum(any(value is not None for value in group) for group in option_groups) > 1:
        raise EorlabError(
            "The redshifts are given in two ways. Give "
            "`redshifts`, or `redshift`, or `z_first` with `z_last` and `spacing`."
        )
    if settings.redshifts is not None:
        redshifts = settings.redshifts
    elif settings.z_first is not None:
        redshifts = _compute_even_redshifts(
            [settings.z_first, settings.z_last], channel_count, settings.spacing, cosmology
        )
    elif settings.redshift is None and source.redshifts is not None:
        redshifts = source.redshifts
    elif settings.redshift is None and source.distances_mpc is not None:
        redshifts = cosmology.redshift_at(
            source.distances_mpc / (cosmology.h if source.has_distances_per_little_h else 1)
        )
    elif cell_size is None:
        raise MissingSettings(
            f"{path.name} has only pixel angles, so it is not a box.", "Give `cell_size` too.", ["cell_size"]
        )
    elif (centre := source.box_redshift if settings.redshift is None else settings.redshift) is not None:
        redshifts = cosmology.redshifts_around(centre, channel_count, cell_size)
    else:
        first_distance = cosmology.distance(np.asarray(source.first_redshift))
        redshifts = cosmology.redshift_at(first_distance + cell_size * np.arange(channel_count))
    if np.size(redshifts) != channel_count and np.size(redshifts) in source.shape:
        raise MissingSettings(
            f"There are {np.size(redshifts)} redshifts, and {path.name} has {describe_shape(source.shape)} cells.",
            "Specify the line-of-sight axis (`los_axis`).",
            ["los_axis"],
        )
    return validate_redshifts(redshifts, channel_count)


def _compute_even_redshifts(z_range: list[float], channel_count: int, spacing: str, cosmology: Cosmology) -> np.ndarray:
    if spacing == "distance":
        return cosmology.redshift_at(
            np.linspace(cosmology.distance(z_range[0]), cosmology.distance(z_range[1]), channel_count)
        )
    if spacing == "frequency":
        return compute_redshift(
            np.linspace(compute_frequency(z_range[0]), compute_frequency(z_range[1]), channel_count)
        )
    return np.linspace(z_range[0], z_range[1], channel_count)


def _resolve_beam_sr(source: CubeSource, settings: LoadSettings) -> np.ndarray | float | None:
    if (_parse_brightness_unit(settings.unit or source.unit or "") or ("",))[0] != "beam":
        return None
    return BEAM_SR_PER_FWHM2 * np.radians(settings.beam_arcmin / 60) ** 2 if settings.beam_arcmin else source.beam_sr


def _compute_mk_per_unit(
    source: CubeSource,
    settings: LoadSettings,
    cosmology: Cosmology,
    redshifts: np.ndarray,
    pixel_sr: np.ndarray | float,
) -> np.ndarray | float:
    unit = (settings.unit or source.unit or "mK").strip()
    if unit == PARTICLE_UNIT:
        centre = cosmology.redshift_at(cosmology.distance(redshifts[[0, -1]]).mean())
        return cosmology.neutral_brightness_mk(centre) / settings.particles_per_cell
    denominator, factor = _parse_brightness_unit(unit) or ("", 1.0)
    scale = 1e3 * factor
    if not denominator:
        return scale
    solid_angle: Any = {"beam": _resolve_beam_sr(source, settings), "sr": 1.0}.get(denominator, pixel_sr)
    wavelengths_m = compute_wavelength(redshifts, source.get_rest_frequency(settings))
    return scale * wavelengths_m**2 / (2 * BOLTZMANN_JY_M2_PER_K * solid_angle)
