"""Station layouts and their files."""

import numpy as np
import pytest
from astropy.coordinates import EarthLocation

from eorlab import EorlabError
from eorlab.telescope.layout import load_stations
from eorlab.telescope.observation import observe
from eorlab.telescope.settings import ObserveSettings
from small_arrays import SMALL_ARRAY, make_zero_lightcone


def test_builtin_layouts_have_expected_station_counts():
    assert [len(load_stations(ObserveSettings(layout=name))[0]) for name in ("AA*", "aastar", "AA4")] == [307, 307, 512]


def build_geocentric_rows():
    site = EarthLocation.from_geodetic(116.76, -26.8247)
    longitude, latitude = site.lon.rad, site.lat.rad
    east = np.array([-np.sin(longitude), np.cos(longitude), 0])
    north = np.array([-np.sin(latitude) * np.cos(longitude), -np.sin(latitude) * np.sin(longitude), np.cos(latitude)])
    return np.array([axis.value for axis in site.geocentric]) + SMALL_ARRAY[:, :2] @ [east, north]


def build_geodetic_rows():
    sites = EarthLocation.from_geocentric(*build_geocentric_rows().T, unit="m")
    return np.column_stack([sites.lat.deg, sites.lon.deg])


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("", SMALL_ARRAY[:, :2]),
        ("Northing (km),Easting (km)", SMALL_ARRAY[:, 1::-1] / 1e3),
        ("id,x_m,y_m,z_m", np.column_stack([np.arange(24), SMALL_ARRAY])),
        ("X,Y,Z", build_geocentric_rows()),
        ("Lat [deg],Lon [deg]", build_geodetic_rows()),
    ],
)
def test_layout_is_independent_of_coordinate_system(header, rows, tmp_path):
    np.savetxt(tmp_path / "layout.csv", rows, delimiter=",", header=header, comments="")
    positions, latitude = load_stations(ObserveSettings(layout=tmp_path / "layout.csv"))
    np.testing.assert_allclose(positions - positions[0], SMALL_ARRAY - SMALL_ARRAY[0], atol=0.05)
    assert latitude == pytest.approx(-26.8247, abs=0.001)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("east,north\n0,0\n", "number of stations"),
        ("east,north\n0,0\n50,9\n0,0\n", "lines 2 and 4"),
        ("east,north\n0,0\n50,far\n9,9\n", "Line 3 .* 'far'"),
        ("a,b\n0,0\n50,9\n", "which columns"),
        ("1 20.5 31\n2 -40.5 60\n3 70.5 9\n", "which columns"),
        ("east [deg],north [deg]\n0,0\n50,9\n", "'deg'"),
        ("116.7644 -26.8247\n116.7655 -26.8259\n", "not metres"),
    ],
)
def test_malformed_layout_error_names_cause(text, pattern, tmp_path):
    (tmp_path / "layout.csv").write_text(text)
    with pytest.raises(EorlabError, match=pattern):
        observe(make_zero_lightcone(), layout=tmp_path / "layout.csv")
