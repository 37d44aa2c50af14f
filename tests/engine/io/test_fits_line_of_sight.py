"""FITS cubes with no spectral CTYPE."""

import numpy as np
import pytest
from astropy.cosmology import Planck18
from astropy.io import fits

import eorlab

CUBE = np.random.default_rng(0).normal(size=(6, 6, 6)).astype(np.float32)
OPTIONS = {"cell_size": 2.0, "z_first": 8.0, "z_last": 8.1, "spacing": "distance"}


def write_cube(directory, cube=CUBE, unit="Mpc", **cards):
    """Write `cube` with its axes in the header's order."""
    header = fits.Header({"BUNIT": "mK"})
    for number in "123" if unit else "":
        header.update({f"CUNIT{number}": unit, f"CRPIX{number}": 1.0, f"CDELT{number}": 2.0})
    header.update(cards)
    fits.writeto(directory / "cube.fits", cube.T, header)
    return directory / "cube.fits"


@pytest.mark.parametrize(("unit", "mpc_per_unit"), [("Mpc", 1), ("cMpc", 1), ("Mpc/h", 1 / 0.6766)])
@pytest.mark.parametrize("number", [1, 3])
def test_distance_axis_is_line_of_sight(number, unit, mpc_per_unit, tmp_path):
    distance = Planck18.comoving_distance(8).value / mpc_per_unit
    lightcone = eorlab.load(write_cube(tmp_path, unit=unit, **{f"CRVAL{number}": distance}))
    np.testing.assert_array_equal(lightcone.brightness_temp, np.moveaxis(CUBE, number - 1, 2))
    assert [lightcone.redshifts[0], *lightcone.cell_sizes_mpc] == pytest.approx([8, *[2 * mpc_per_unit] * 3], rel=1e-5)


@pytest.mark.parametrize("cards", [{"CTYPE3": "LOS"}, {"CTYPE1": "X", "CTYPE2": "Y", "CTYPE3": "Z"}], ids=str)
def test_named_axis_is_line_of_sight(cards, tmp_path):
    np.testing.assert_array_equal(eorlab.load(write_cube(tmp_path, **cards), **OPTIONS).brightness_temp, CUBE)


def test_axis_in_megahertz_gives_frequencies(tmp_path):
    lightcone = eorlab.load(write_cube(tmp_path, CUNIT3="MHz", CRVAL3=160.0, CDELT3=-0.1))
    np.testing.assert_array_equal(lightcone.brightness_temp, CUBE)
    np.testing.assert_allclose(lightcone.frequencies_mhz, 160 - 0.1 * np.arange(6))


@pytest.mark.parametrize(("cube", "unit"), [(CUBE, "Mpc"), (CUBE[..., :4], None)])
def test_ambiguous_axis_requires_option(cube, unit, tmp_path):
    path = write_cube(tmp_path, cube, unit)
    with pytest.raises(eorlab.EorlabError, match="`los_axis=0` for FITS axis 3"):
        eorlab.load(path, **OPTIONS)
    actual = eorlab.load(path, los_axis=0, **OPTIONS).brightness_temp
    np.testing.assert_allclose(actual.mean((0, 1)), cube.mean((0, 1)), atol=1e-6)
