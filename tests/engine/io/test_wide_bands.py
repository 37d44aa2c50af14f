"""Image cubes with a wide band, across which a fixed pixel angle has no single comoving size."""

import numpy as np
import pytest
from astropy.io import fits

import eorlab
from lightcones import parse_suggested_range

PIXEL_DEG = 0.02


@pytest.fixture
def wide_band_path(tmp_path):
    image = fits.PrimaryHDU(np.random.default_rng(0).normal(size=(100, 32, 32)).astype("f4"))
    image.header.update(BUNIT="mK", CTYPE1="RA---SIN", CTYPE2="DEC--SIN", CDELT1=-PIXEL_DEG, CDELT2=PIXEL_DEG)
    image.header.update(CTYPE3="FREQ", CRVAL3=1e8, CDELT3=1e6, CRPIX3=1)
    image.writeto(tmp_path / "wide.fits")
    return tmp_path / "wide.fits"


@pytest.mark.parametrize(
    "analysis", [eorlab.evolving_power, eorlab.spherical_power, eorlab.planar_power, eorlab.bispectrum, eorlab.observe]
)
def test_wide_band_rejects_spatial_statistics_and_allows_one_point_statistics(wide_band_path, analysis):
    lightcone = eorlab.load(wide_band_path)
    with pytest.raises(eorlab.EorlabError, match=r"one angle.*`z_range="):
        analysis(lightcone)
    assert eorlab.history(lightcone).mean_temperature.size == 100
    assert eorlab.histogram(lightcone).cells.sum() == lightcone.brightness_temp.size


def test_sub_band_has_correct_cell_size_for_every_selection_method(wide_band_path, tmp_path):
    lightcone = eorlab.load(wide_band_path)
    with pytest.raises(eorlab.EorlabError) as error:
        eorlab.planar_power(lightcone)
    suggested_range = parse_suggested_range(error.value)
    eorlab.save(lightcone, saved_path := tmp_path / "wide.h5")
    for z_range in (suggested_range, (6.2, 7.0), (12.0, 13.2)):
        for sub_band in (
            lightcone.between(*z_range),
            eorlab.load(wide_band_path, z_range=z_range),
            eorlab.load(saved_path, z_range=z_range),
        ):
            spectrum = eorlab.planar_power(sub_band, bins=1)
            # White noise of 1 mK has a power of one pixel's area.
            area = (np.radians(PIXEL_DEG) * sub_band.distances_mpc.mean()) ** 2
            assert spectrum.power.item() == pytest.approx(area, rel=0.03)
