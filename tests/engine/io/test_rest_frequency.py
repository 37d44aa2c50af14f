"""The rest frequency through loading, unit conversion and export."""

import numpy as np
import pytest
from astropy import units
from astropy.io import fits

import eorlab
from eorlab.io.settings import MissingSettings
from eorlab.io.summary import summarise_file
from sample_files import CUBE, REDSHIFTS, assert_matches_sample, create_image_hdu

HYDROXYL_HZ, CARBON_HZ = 1667.359e6, 1900.5369e9
CHANNELS = np.arange(CUBE.shape[2])


def write_image(directory, cube=CUBE, **cards):
    create_image_hdu(cube, **cards).writeto(directory / "cube.fits")
    return directory / "cube.fits"


@pytest.mark.parametrize(
    "cards", [{"RESTFRQ": HYDROXYL_HZ}, {"RESTFREQ": HYDROXYL_HZ}, {"RESTWAV": 299792458 / HYDROXYL_HZ}], ids=str
)
def test_header_rest_frequency_sets_redshifts(cards, tmp_path):
    path = write_image(tmp_path, CRVAL3=1e9, **cards)
    lightcone = eorlab.load(path)
    np.testing.assert_allclose(lightcone.frequencies_mhz, 1000 - 0.2 * CHANNELS)
    assert lightcone.redshifts[0] == pytest.approx(0.667359)
    info = summarise_file(path)
    assert [info["rest_frequency_mhz"], *info["frequency_range_mhz"]] == pytest.approx([1667.359, 998.2, 1000])


@pytest.mark.parametrize("axis", [{"CRVAL3": 250e9, "CDELT3": -1e8}, {"CTYPE3": "ZOPT", "CUNIT3": None}], ids=str)
def test_intensity_is_converted_at_observed_frequency(axis, tmp_path):
    if "CTYPE3" in axis:
        axis, frequencies = axis | {"CRVAL3": 6.6, "CDELT3": 0.01}, CARBON_HZ / (7.6 + 0.01 * CHANNELS)
    else:
        frequencies = 250e9 - 1e8 * CHANNELS
    lightcone = eorlab.load(write_image(tmp_path, BUNIT="Jy/sr", RESTFRQ=CARBON_HZ, **axis))
    expected = (CUBE * units.Jy / units.sr).to_value("mK", units.brightness_temperature(frequencies * units.Hz))
    np.testing.assert_allclose(lightcone.brightness_temp, expected, rtol=1e-5)
    np.testing.assert_allclose(lightcone.redshifts, CARBON_HZ / frequencies - 1)


@pytest.mark.parametrize(
    "cards",
    [{"RESTFRQ": value} for value in (0.0, 159.1e6, 200e6, 1.4e9, 1.42e9, 1420.4058e6, 1420.4058)]
    + [{"RESTWAV": 0.21}],
    ids=str,
)
def test_reference_or_rounded_rest_frequency_gives_21cm_redshifts(cards, tmp_path):
    lightcone = eorlab.load(write_image(tmp_path, **cards))
    assert_matches_sample(lightcone)
    lightcone.check_21cm_line("Inference")


@pytest.mark.parametrize(
    ("band_hz", "header_hz", "line_mhz"),
    [
        (1.3e9, 1.5e9, 1420.405751768),
        (250e9, 249.999e9, 1900536.9),
        (250e9, None, 1900536.9),
        (1e9, 1667.359, 1667.359),
    ],
)
def test_ambiguous_rest_frequency_requires_option(band_hz, header_hz, line_mhz, tmp_path):
    path = write_image(tmp_path, CRVAL3=band_hz, RESTFRQ=header_hz)
    with pytest.raises(MissingSettings, match="`rest_frequency_mhz`") as error:
        eorlab.load(path)
    assert error.value.missing == ("rest_frequency_mhz",)
    assert eorlab.load(path, rest_frequency_mhz=line_mhz).redshifts[0] == pytest.approx(1e6 * line_mhz / band_hz - 1)


@pytest.mark.parametrize("suffix", ["h5", "npz", "fits"])
@pytest.mark.parametrize("line_mhz", [500.0, 1500.0, 1900536.9])
def test_export_preserves_rest_frequency(suffix, line_mhz, tmp_path):
    eorlab.export(eorlab.Lightcone(CUBE, 2.0, REDSHIFTS, rest_frequency_mhz=line_mhz), path := tmp_path / f"a.{suffix}")
    lightcone = eorlab.load(path)
    assert_matches_sample(lightcone)
    assert lightcone.rest_frequency_mhz == pytest.approx(line_mhz, rel=1e-12)
    if suffix == "fits":
        assert fits.getheader(path)["RESTFRQ"] == pytest.approx(1e6 * line_mhz)


def test_listed_frequencies_use_rest_frequency_option(tmp_path):
    frequencies = 1000 - 0.2 * CHANNELS
    np.savez(tmp_path / "cube.npz", brightness_temp=CUBE, frequencies_mhz=frequencies, cell_size_mpc=2.0)
    np.savetxt(tmp_path / "channels.txt", frequencies, header="frequency [MHz]")
    for options in ({}, {"redshifts": tmp_path / "channels.txt"}):
        lightcone = eorlab.load(tmp_path / "cube.npz", rest_frequency_mhz=1667.359, **options)
        np.testing.assert_allclose(lightcone.redshifts, 1667.359 / frequencies - 1)


def test_other_line_has_same_power_and_is_rejected_by_simulator():
    hydrogen = eorlab.Lightcone.from_box(CUBE, 2.0, 8.0)
    carbon = hydrogen.replace(rest_frequency_mhz=CARBON_HZ * units.Hz)
    np.testing.assert_array_equal(eorlab.spherical_power(carbon).power, eorlab.spherical_power(hydrogen).power)
    assert carbon.fingerprint != hydrogen.fingerprint
    with pytest.raises(eorlab.EorlabError, match=r"The simulator models only the 21-cm line.*1900537 MHz"):
        eorlab.Universe(carbon)
