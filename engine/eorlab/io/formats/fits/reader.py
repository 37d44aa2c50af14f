"""Read FITS cubes, identifying their axes from the WCS."""

import gzip
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from eorlab.errors import EorlabError
from eorlab.io.formats.fits.axes import SPECTRAL_TYPES, Axes
from eorlab.io.formats.fits.beams import add_beams
from eorlab.io.formats.fits.hdus import HDU, iter_hdus
from eorlab.io.formats.fits.line_of_sight import add_distances, find_line_of_sight
from eorlab.io.formats.fits.record import RECORD_NAME, apply_record
from eorlab.io.safety.limits import MAX_METADATA_BYTES, check_shape, make_truncation_error
from eorlab.io.settings import LoadSettings, MissingSettings
from eorlab.io.source import CubeSource, StreamedArray, check_cube, select_field, wrap_unlabelled_array
from eorlab.lightcone.recovered_maps import IONISED_PROBABILITY, MAP_KEY

MAX_AXES = 8
_BITPIX_DTYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
_STOKES = dict(
    zip(
        (1, 2, 3, 4, *range(-1, -9, -1)),
        ("I", "Q", "U", "V", "RR", "LL", "RL", "LR", "XX", "YY", "XY", "YX"),
        strict=True,
    )
)


@contextmanager
def open_fits(path: Path, settings: LoadSettings) -> Iterator[CubeSource]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=AstropyWarning))
        stream: Any = stack.enter_context(path.open("rb"))
        is_gzipped = stream.read(2) == b"\x1f\x8b"
        stream = stack.enter_context(gzip.open(path)) if is_gzipped else stream
        # Reading a gzipped file to its end also verifies its CRC.
        hdus = list(iter_hdus(path, stream))
        if not is_gzipped and hdus[-1].data_start + hdus[-1].data_bytes > path.stat().st_size:
            raise make_truncation_error(path.name)
        cubes = _find_cubes(path, hdus)
        extension, stokes = _split_field(settings.field, list(cubes))
        name = select_field(path, list(cubes), extension, next(iter(cubes)))
        cube = cubes[name]
        # Polarisations of every cube but the first have a prefix, as in SKY/Q.
        prefix = "" if name == next(iter(cubes)) else f"{name}/"
        check_shape(path, cube.shape, 4)
        if cube.is_tiled:
            image = stack.enter_context(fits.open(path, memmap=False))[cube.index]
            header, array = image.header, image.section
        else:
            header = cube.header
            array = StreamedArray(stream, cube.data_start, cube.shape, _BITPIX_DTYPES[header["BITPIX"]], path.name)
        other_cubes = [other for other in cubes if other != name]
        tables = _read_tables(hdus, stream)
        if RECORD_NAME in header and RECORD_NAME not in tables:
            _check_no_trailing_bytes(path, stream, hdus[-1])
        try:
            source = _build_source(path, array, header, tables, settings.replace(field=stokes))
        except MissingSettings as error:
            error.choices = (*(prefix + choice for choice in error.choices), *other_cubes)
            raise
        source.decode = None if cube.is_tiled else lambda values: _to_physical_values(values, header)
        if RECORD_NAME in header:
            apply_record(path, source, header, tables)
        if MAP_KEY in source.metadata and name == IONISED_PROBABILITY.upper():
            source.unit, source.metadata[MAP_KEY] = "", IONISED_PROBABILITY
        source.opened_field = prefix + source.opened_field if source.opened_field else name
        source.other_fields = [*(prefix + other for other in source.other_fields), *other_cubes]
        yield source


def _check_no_trailing_bytes(path: Path, stream: IO[bytes], last_hdu: HDU) -> None:
    """Distinguish an extension with a corrupt header from one that another program removed."""
    stream.seek(last_hdu.end)
    if stream.read(1):
        raise EorlabError(
            f"{path.name} is damaged: its {RECORD_NAME} extension cannot be read. Copy it or write it again."
        )


def _find_cubes(path: Path, hdus: list[HDU]) -> dict[str, HDU]:
    """Return the image cubes among `hdus` by name. A duplicate name gets its HDU index as a suffix."""
    images = [hdu for hdu in hdus if hdu.is_image]
    cubes = [hdu for hdu in images if len(hdu.shape) >= 3] or images
    if not cubes:
        raise EorlabError(f"{path.name} is a FITS file with no image HDU. Give an image cube.")
    counts = Counter(hdu.name for hdu in cubes)
    return {hdu.name if counts[hdu.name] == 1 else f"{hdu.name}-{hdu.index}": hdu for hdu in cubes}


def _split_field(field: str | None, extensions: list[str]) -> tuple[str | None, str | None]:
    """Split the value of `--field` into an extension name and a polarisation."""
    if not field or field.casefold() in map(str.casefold, extensions):
        return field, None
    extension, _, stokes = field.rpartition("/")
    is_stokes = stokes.upper() in _STOKES.values() or stokes.lstrip("-").isdecimal()
    return (extension or None, stokes) if is_stokes else (field, None)


def _read_tables(hdus: list[HDU], stream: IO[bytes]) -> fits.HDUList:
    tables, total_bytes = fits.HDUList([fits.PrimaryHDU()]), 0
    for hdu in hdus:
        if hdu.is_table and total_bytes + hdu.data_bytes <= MAX_METADATA_BYTES:
            tables.append(hdu.read_table(stream))
            total_bytes += hdu.data_bytes
    return tables


def _to_physical_values(values: np.ndarray, header: fits.Header) -> np.ndarray:
    if values.dtype.kind != "f" and "BLANK" in header:
        values = np.where(values == header["BLANK"], np.nan, values)
    scale, zero = float(header.get("BSCALE", 1)), float(header.get("BZERO", 0))
    return values if (scale, zero) == (1, 0) else values * scale + zero


def _build_source(
    path: Path, array: Any, header: fits.Header, tables: fits.HDUList, settings: LoadSettings
) -> CubeSource:
    # Below, axes are counted from 0 in the header's order, the reverse of the array's.
    lengths, last = array.shape[::-1], len(array.shape) - 1
    axis_types = [str(header.get(f"CTYPE{axis + 1}", "")).upper() for axis in range(last + 1)]
    spectral = next((axis for axis, axis_type in enumerate(axis_types) if axis_type.startswith(SPECTRAL_TYPES)), None)
    stokes = next((axis for axis, axis_type in enumerate(axis_types) if axis_type.startswith("STOKES")), None)
    check_cube(path, [length for axis, length in enumerate(lengths) if axis != stokes], array.dtype)
    if max(len(lengths), header.get("WCSAXES", 0)) > MAX_AXES:
        raise EorlabError(f"{path.name} has over {MAX_AXES} axes. Save the cube with 3 or 4.")
    axes = Axes(header, tables, lengths)
    wcs = axes.wcs
    if spectral is None and wcs.has_celestial:
        spectral = next(
            axis for axis, length in enumerate(lengths) if length > 1 and axis not in (wcs.wcs.lng, wcs.wcs.lat, stokes)
        )
    sky_axes = [axis for axis, length in enumerate(lengths) if length > 1 and axis not in (spectral, stokes)]
    if spectral is None and len(sky_axes) == 3:
        spectral = find_line_of_sight(path, axes, sky_axes, settings)
        sky_axes = [axis for axis in sky_axes if axis != spectral]
    if spectral is None or len(sky_axes) != 2:
        spectral = None
        source = wrap_unlabelled_array(path, "FITS", array, settings)
    else:
        sky_axes = [wcs.wcs.lng, wcs.wcs.lat] if wcs.has_celestial else sky_axes
        source = CubeSource("FITS", array, (last - sky_axes[0], last - sky_axes[1], last - spectral))
        axes.add_pixel_size(path, source, sky_axes)
    if (
        RECORD_NAME in header
        and "LINEMHZ" in header
        and np.isclose(header["LINEMHZ"], axes.header_rest_frequency_mhz, 1e-9)
    ):
        source.rest_frequency_mhz = axes.header_rest_frequency_mhz
    elif settings.rest_frequency_mhz is None:
        axes.add_rest_frequency(path, source, spectral)
    if spectral is not None:
        axes.add_redshifts(source, spectral, source.get_rest_frequency(settings))
        add_distances(source, axes, spectral)
    plane = 0
    if stokes is not None:
        names = [_STOKES.get(round(code), f"{code:g}") for code in axes.get_world_coordinates(stokes)]
        plane = source.fixed_indices[last - stokes] = _select_stokes_plane(path, source, names, settings.field)
    elif settings.field and settings.field.upper() != "I":
        raise MissingSettings(
            f"{path.name} has no Stokes axis, and no field {settings.field!r}.", "Omit `field`.", ["field"]
        )
    source.unit = str(header.get("BUNIT") or "").strip() or None
    add_beams(path, source, header, tables, plane)
    return source


def _select_stokes_plane(path: Path, source: CubeSource, names: list[str], requested: str | None) -> int:
    """Return the index in `names` of the `requested` plane, by default Stokes I, which contains the 21-cm signal."""
    if not requested and "I" not in names:
        raise MissingSettings(
            f"{path.name} has no Stokes I, only {', '.join(names)}.",
            "Give a cube of Stokes I, or name the plane to open with `field`.",
            ["field"],
            names,
        )
    source.opened_field = name = select_field(path, names, requested, "I")
    source.other_fields = [other for other in names if other != name]
    if name != "I":
        source.metadata["stokes"] = name
        source.notes.append(f"This is the {name} polarisation of {path.name}, and not Stokes I.")
    return names.index(name)
