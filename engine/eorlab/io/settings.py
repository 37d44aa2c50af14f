"""The options for loading a file."""

from collections.abc import Sequence

import param

from eorlab.errors import EorlabError
from eorlab.settings import Settings


def _create_positive_number(doc: str) -> param.Number:
    return param.Number(None, bounds=(0, None), inclusive_bounds=(False, True), doc=doc)


class LoadSettings(Settings):
    """The region of a file to load, and the values that it lacks. A value given here overrides the file's."""

    field = param.String(None, doc="The field, dataset or Stokes parameter to open, where a file holds several.")
    z_range = param.Range(None, doc="Keep only the channels in this range of redshift.")
    crop = param.Tuple(None, length=2, doc="Keep this many cells in x and y, from the middle of the sky.")
    crop_origin = param.Tuple(None, length=2, doc="Start the crop at this cell, counted from 0.")
    downsample = param.Integer(1, bounds=(1, None), doc="Average this many cells into one, along every axis.")
    downsample_los = param.Integer(None, bounds=(1, None), doc="A separate downsampling factor for the line of sight.")
    fill = param.Number(None, bounds=(-1e7, 1e7), doc="A value in mK for isolated NaN and corrupt voxels. Flags stay.")

    cell_size = _create_positive_number("Comoving side of a cell on the sky.")
    box_size = _create_positive_number("Comoving side of the whole file along x, in place of the cell size.")
    length_unit = param.Selector(objects=["Mpc", "Mpc/h"], doc="Unit of the cell size or box size given here.")
    z_first = param.Number(None, bounds=(0, 1000), doc="Redshift of the file's first channel.")
    z_last = param.Number(None, bounds=(0, 1000), doc="Redshift of the file's last channel.")
    spacing = param.Selector(
        objects=[None, "distance", "redshift", "frequency"], doc="The quantity in which the channels are evenly spaced."
    )
    redshifts = param.Parameter(None, doc="A table or .npy file with each channel's redshift or frequency.")
    redshift = param.Number(None, bounds=(0, 1000), doc="Redshift of a coeval box of cubic cells.")
    rest_frequency_mhz = _create_positive_number(
        "Rest frequency of the spectral line in MHz. By default, the file's or 21 cm."
    )
    unit = param.String(None, doc="Unit of the values, such as mK, K, Jy/beam, Jy/pixel or MJy/sr.")
    beam_arcmin = _create_positive_number("FWHM of the beam, for values in Jy/beam.")
    particles_per_cell = _create_positive_number("Mean number of simulation particles in a cell of a ReionYuga map.")
    little_h = param.Number(None, bounds=(0.2, 2), doc="H0 / (100 km/s/Mpc).")
    omega_m = param.Number(None, bounds=(0, 1), doc="Density of matter.")
    omega_b = param.Number(None, bounds=(0, 1), doc="Density of baryons.")
    sigma_8 = param.Number(None, bounds=(0.1, 3), doc="RMS linear density today, in spheres of 8 Mpc/h.")
    n_s = param.Number(None, bounds=(0.1, 2), doc="Primordial spectral index.")

    format = param.Selector(objects=[None, "raw", "cbin", "loreli", "reionyuga"], doc="Kind of binary file.")
    shape = param.Tuple(None, length=3, doc="Cells along each axis of a file with no header.")
    dtype = param.String(None, doc="Type of the values in a file with no header, such as float32, float64 or '>f4'.")
    order = param.Selector(objects=[None, "C", "F"], doc="Order of a binary file's values: C, the default, or Fortran.")
    los_axis = param.Integer(None, bounds=(0, 2), doc="Which axis of a bare array is the line of sight; by default, 2.")


class MissingSettings(EorlabError):
    """A file lacks required values. `missing` names the `LoadSettings` fields that the user must supply.

    `hint` says how to pass them, which a form does not need, so it shows only `cause`.
    """

    def __init__(self, cause: str, hint: str = "", missing: Sequence[str] = (), choices: Sequence[str] = ()) -> None:
        super().__init__(f"{cause} {hint}".strip())
        self.cause, self.missing = cause, tuple(missing)
        # The valid values of `field`, if that setting is missing.
        self.choices = tuple(choices)
