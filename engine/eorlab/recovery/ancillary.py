"""Load an image and its ancillary cubes onto one grid: the noise, a second data split, the PSF and the primary beam."""

import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import interpolate

from eorlab.errors import EorlabError
from eorlab.io.load import open_selection
from eorlab.io.low_pass import LOW_PASS_KEY, iter_read_low_passed
from eorlab.io.selection import Selection
from eorlab.io.settings import LoadSettings, MissingSettings
from eorlab.io.storage import PathLike
from eorlab.lightcone import Lightcone
from eorlab.runtime.steps import Progress, finish
from eorlab.telescope.primary_beam import compute_airy_beam

Cube = Lightcone | ArrayLike | PathLike
LABELS = {
    "noise": "The noise cube",
    "other_half": "The other half",
    "psf": "The PSF",
    "primary_beam": "The primary beam",
}
DIMENSIONLESS_CUBES = ("psf", "primary_beam")
# Converts an image in Jy/beam whose header has no beam. The PSF then replaces this flux scale.
PROVISIONAL_BEAM_ARCMIN = 5.0
# An image with a PSF and more pixels than this along an axis is low-pass filtered onto cells of up to the second size.
MAX_UNFILTERED_PIXELS = 256
FILTERED_CELL_MPC = 3.2
# The beam is interpolated in frequency, so it is read this far beyond the selected redshifts.
BEAM_REDSHIFT_MARGIN = 0.1
PRIMARY_BEAM_RANGE = (-0.1, 1.5)


def load_observation(
    image: Lightcone | PathLike, settings: LoadSettings | None = None, **cubes: Cube | None
) -> tuple[Lightcone, dict[str, Any]]:
    """Return `image` and those `cubes` that are not None, with every path loaded. See `iter_load_observation`."""
    return finish(iter_load_observation(image, settings, cubes))


def iter_load_observation(
    image: Lightcone | PathLike, settings: LoadSettings | None, cubes: Mapping[str, Cube | None]
) -> Generator[Progress, None, tuple[Lightcone, dict[str, Any]]]:
    """Load each path among `image` and `cubes`, which are keyed as in `LABELS`.

    `settings` apply to every file. By default they are those with which the lightcone `image` was loaded.
    """
    loaded: dict[str, Any] = {name: cube for name, cube in cubes.items() if cube is not None}
    if not isinstance(image, Lightcone):
        if not _is_path(image):
            raise EorlabError(f"The image must be a Lightcone or a path; got a {type(image).__name__}.")
        settings, has_psf = settings or LoadSettings(), "psf" in loaded
        with _open_cube(image, settings, needs_beam=not has_psf) as selection:
            is_large = max(selection.shape[:2]) > MAX_UNFILTERED_PIXELS and "pixel_rad" in selection.metadata
            can_filter = is_large and _is_path(loaded.get("psf")) and settings.downsample == 1 and settings.fill is None
            can_filter &= settings.downsample_los is None and all(_is_path(c) or _is_number(c) for c in loaded.values())
            factor = int(FILTERED_CELL_MPC / selection.cell_size_mpc) if can_filter else 1
            image = yield from _iter_read(selection, factor)
    for name, cube in loaded.items():
        if _is_path(cube):
            loaded[name] = yield from _iter_load_ancillary_cube(name, cube, image, settings, has_psf="psf" in loaded)
    return image, loaded


def to_matching_lightcone(image: Lightcone, cube: Lightcone | ArrayLike, name: str) -> Lightcone:
    """Return the ancillary `cube` called `name` with the channels of `image`. Only a PSF may have another size."""
    label = LABELS[name]
    if isinstance(cube, Lightcone) and cube.shape[2] > image.shape[2]:
        first = int(abs(cube.redshifts - image.redshifts[0]).argmin())
        cube = cube.select_channels(slice(min(first, cube.shape[2] - image.shape[2]), first + image.shape[2]))
    shape = cube.shape if isinstance(cube, Lightcone) else np.shape(cube)
    if shape[2:] != image.shape[2:] or (shape != image.shape and name != "psf"):
        raise EorlabError(f"{label} has shape {shape}; {image.name} has shape {image.shape}. Both must be on one grid.")
    if not isinstance(cube, Lightcone):
        return image.replace(brightness_temp=cube, name=label, metadata={})
    if abs(cube.distances_mpc - image.distances_mpc).max() > image.cell_sizes_mpc[2] / 2:
        raise EorlabError(f"{label} and {image.name} have different channel redshifts. Both must be on one grid.")
    _check_pixel_angle(image, cube, label)
    return cube


def to_primary_beam(image: Lightcone, beam: Lightcone | ArrayLike) -> np.ndarray:
    """Return `beam`, which may be a station diameter in metres or one plane, as a cube on the grid of `image`."""
    if _is_number(beam):
        return compute_airy_beam(image, float(beam))  # type: ignore[arg-type]
    if isinstance(beam, Lightcone):
        _check_pixel_angle(image, beam, LABELS["primary_beam"])
        redshifts, values = beam.redshifts[~beam.flagged], beam.brightness_temp[..., ~beam.flagged]
        margin = np.diff(beam.redshifts).max()
        if (
            len(redshifts) < 2
            or image.redshifts[0] < beam.redshifts[0] - margin
            or image.redshifts[-1] > beam.redshifts[-1] + margin
        ):
            raise EorlabError(f"The primary beam does not cover the redshifts of {image.name}. Pass one that does.")
        weights = interpolate.make_interp_spline(redshifts, np.eye(len(redshifts)), 1)(image.redshifts)
        values = values @ weights.T.astype(np.float32)
    else:
        values = np.asarray(beam, np.float32)
        values = np.repeat(values[..., None], image.shape[2], 2) if values.ndim == 2 else values
    if values.shape != image.shape:
        raise EorlabError(
            f"The primary beam has shape {values.shape}; {image.name} has shape {image.shape}. Use one grid."
        )
    values = np.nan_to_num(values)  # imagers blank the beam below a cut-off
    peaks = values.max((0, 1))[~image.flagged]
    if not (PRIMARY_BEAM_RANGE[0] <= values.min() and peaks.min() > 0 and peaks.max() <= PRIMARY_BEAM_RANGE[1]):
        raise EorlabError(
            f"The primary beam has values from {values.min():.3g} to {values.max():.3g}. Pass a power pattern that is "
            "1 at the pointing centre in every channel (`primary_beam`), or a station diameter (`station_diameter_m`)."
        )
    return values


def _iter_load_ancillary_cube(
    name: str, path: PathLike, image: Lightcone, settings: LoadSettings | None, *, has_psf: bool
) -> Generator[Progress, None, Lightcone]:
    settings, factor = (
        settings or LoadSettings(**image.metadata.get("loaded_with", {})),
        image.metadata.get(LOW_PASS_KEY, 1),
    )
    if name in DIMENSIONLESS_CUBES:
        settings = settings.replace(unit="mK", beam_arcmin=None)
    if name == "primary_beam" and settings.z_range and settings.downsample == 1 and not settings.downsample_los:
        low, high = settings.z_range
        settings = settings.replace(z_range=(low - BEAM_REDSHIFT_MARGIN, high + BEAM_REDSHIFT_MARGIN))
    if name == "psf" and (settings.crop or settings.crop_origin):
        # Convolution across the image needs lags of up to its full width, on both sides of the peak.
        with open_selection(path, settings := settings.replace(crop=None, crop_origin=None)) as selection:
            sizes = np.minimum(selection.source.shape[:2], 2 * factor * settings.downsample * np.array(image.shape[:2]))
        settings = settings.replace(crop=tuple(sizes.tolist()))
    if name == "noise" and _has_stokes_v_noise(path, image, settings):
        settings = settings.replace(field="V")
    with _open_cube(path, settings, needs_beam=not has_psf) as selection:
        return (yield from _iter_read(selection, factor))


def _has_stokes_v_noise(path: PathLike, image: Lightcone, settings: LoadSettings) -> bool:
    """Return whether `path` has a Stokes V plane, and either has no Stokes I or has the image as its Stokes I."""
    try:
        with _open_cube(path, settings.replace(field=None), needs_beam=False) as selection:
            return "V" in selection.source.other_fields and selection.name == image.name
    except MissingSettings as error:
        return "V" in error.choices


@contextmanager
def _open_cube(path: PathLike, settings: LoadSettings, *, needs_beam: bool) -> Iterator[Selection]:
    with ExitStack() as stack:
        try:
            selection = stack.enter_context(open_selection(path, settings))
        except MissingSettings as error:
            if needs_beam or error.missing != ("beam_arcmin",):
                raise
            selection = stack.enter_context(open_selection(path, settings.replace(beam_arcmin=PROVISIONAL_BEAM_ARCMIN)))
        yield selection


def _iter_read(selection: Selection, factor: int) -> Generator[Progress, None, Lightcone]:
    if factor > 1:
        return (yield from iter_read_low_passed(selection, factor))
    yield from (Progress(step.done, step.total, f"Reading {selection.name}") for step in selection.read())
    return selection.to_lightcone()


def _check_pixel_angle(image: Lightcone, cube: Lightcone, label: str) -> None:
    expected, actual = (lightcone.metadata.get("pixel_rad") for lightcone in (image, cube))
    if expected and actual and abs(actual / expected - 1) > 0.01:
        raise EorlabError(
            f"{label} has pixels of {3600 * np.degrees(actual):.4g}″, and {image.name} of "
            f"{3600 * np.degrees(expected):.4g}″. Both must be on one grid."
        )


def _is_path(cube: object) -> bool:
    return isinstance(cube, str | os.PathLike)


def _is_number(cube: object) -> bool:
    return isinstance(cube, Real) and not isinstance(cube, bool)
