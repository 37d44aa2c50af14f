import json

import numpy as np
import pytest
from astropy import units
from astropy.cosmology import Planck18
from hypothesis import given
from hypothesis import strategies as st

import eorlab
from eorlab import Cosmology, EorlabError, Lightcone
from eorlab.cosmology import compute_frequency
from eorlab.statistics.bubbles import bubble_sizes
from eorlab.statistics.minkowski import minkowski_functionals
from eorlab_assets import DEMO_LIGHTCONE
from lightcones import create_white_noise

LIGHTCONE = create_white_noise((8, 8, 12))
CUBE, REDSHIFTS = LIGHTCONE.brightness_temp, LIGHTCONE.redshifts


@pytest.fixture
def write_npz(tmp_path):
    def save(cube=CUBE, name="cone.npz", **entries):
        np.savez(tmp_path / name, **{"brightness_temp": cube, "redshifts": REDSHIFTS, "cell_size_mpc": 2.0, **entries})
        return tmp_path / name

    return save


@given(st.floats(0.01, 900))
def test_distances_agree_with_astropy(redshift):
    cosmology = Cosmology()
    assert cosmology.distance(redshift) == pytest.approx(Planck18.comoving_distance(redshift).value, rel=1e-6)
    assert cosmology.redshift_at(cosmology.distance(redshift)) == pytest.approx(redshift, rel=1e-6)


def test_redshift_8_is_157_8_mhz():
    assert compute_frequency(8) == pytest.approx(157.8, abs=0.05)


def test_box_size_in_mpc_over_h_gives_same_spectrum(tmp_path):
    np.save(tmp_path / "box.npy", create_white_noise((16,) * 3).brightness_temp)
    box = {"redshift": 8, "unit": "mK", "little_h": 0.7}
    with_h = eorlab.load(tmp_path / "box.npy", box_size=100, length_unit="Mpc/h", **box)
    spectra = [
        eorlab.spherical_power(lightcone)
        for lightcone in (with_h, eorlab.load(tmp_path / "box.npy", box_size=142.857, **box))
    ]
    np.testing.assert_allclose(spectra[0].k, spectra[1].k, rtol=1e-5)
    np.testing.assert_allclose(spectra[0].power, spectra[1].power, rtol=1e-5)
    assert float(spectra[0].k[0]) == pytest.approx(0.04398, abs=1e-5)
    assert "from Planck 2018" in with_h.notes[0]


def test_redshifts_must_be_strictly_monotonic(write_npz):
    assert eorlab.load(write_npz(CUBE[..., ::-1], redshifts=REDSHIFTS[::-1])).fingerprint == LIGHTCONE.fingerprint
    assert Lightcone(CUBE[..., ::-1], 2.0, REDSHIFTS[::-1]).fingerprint == LIGHTCONE.fingerprint
    for channels, message in (
        ([0, 1, 2, 4, 3], "Channel 4 .* out of order"),
        ([0, 1, 1, 3, 4], "Channel 2 .* repeats"),
    ):
        with pytest.raises(EorlabError, match=message):
            eorlab.load(write_npz(redshifts=REDSHIFTS[[*channels, *range(5, 12)]]))


def test_file_cosmology_is_used_and_assumed_cosmology_is_reported(write_npz, run_cli, tmp_path):
    path = write_npz(name="own.npz", made_with=json.dumps({"hlittle": 0.7, "OMm": 0.21, "OMb": 0.04}))
    expected = Planck18.clone(H0=70, Om0=0.21, Ob0=0.04).comoving_distance(REDSHIFTS).value
    np.testing.assert_allclose(eorlab.load(path).distances_mpc, expected, rtol=1e-6)
    assert "assumed" not in run_cli("info", path).out
    assert "Planck 2018 is assumed" in run_cli("convert", write_npz(), tmp_path / "out.h5").err
    assert "Planck 2018, assumed" in run_cli("info", tmp_path / "out.h5").out


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (np.s_[0, :5, 2], np.nan, "5 voxels that are NaN, in channel 2"),
        (np.s_[0, :2, 1:3], np.nan, "4 voxels that are NaN, in channels 1–2"),
        (np.s_[0, :3, 3], 1e12, "3 voxels that are beyond .* in channel 3"),
    ],
)
def test_invalid_voxel_error_lists_channels_and_options(write_npz, index, value, message):
    cube = CUBE.copy()
    cube[index] = value
    with pytest.raises(EorlabError, match=f"{message}.*`z_range`.*`fill`"):
        eorlab.spherical_power(eorlab.load(write_npz(cube)))
    assert eorlab.load(write_npz(cube), downsample=2).fault
    assert eorlab.load(write_npz(cube), z_range=(REDSHIFTS[4], 20)).fault is None
    assert (eorlab.load(write_npz(cube), fill=7).usable_values()[index] == 7).all()


def test_corrupt_plane_is_reported_and_flagged_by_fill(write_npz):
    cube = CUBE.copy()
    cube[..., 3] = 1e12
    with pytest.raises(EorlabError, match=r"64 voxels that are beyond .* in channel 3.*`z_range`.*`fill`"):
        eorlab.evolving_power(eorlab.load(write_npz(cube)))
    assert np.flatnonzero(eorlab.load(write_npz(cube), fill=7).flagged).tolist() == [3]


@pytest.mark.parametrize("dtype", [">f4", ">f8", "<f8", ">i2", "<i2", "<f2"])
def test_statistics_are_independent_of_input_dtype(write_npz, dtype):
    integers = np.rint(100 * CUBE).clip(0)
    native = LIGHTCONE.replace(brightness_temp=integers)
    for lightcone in (
        eorlab.load(write_npz(integers.astype(dtype))),
        LIGHTCONE.replace(brightness_temp=integers.astype(dtype)),
    ):
        for statistic in (eorlab.spherical_power, minkowski_functionals, bubble_sizes):
            assert statistic(lightcone).equals(statistic(native))


def test_lightcone_converts_quantities_and_masked_arrays():
    lightcone = Lightcone(CUBE / 1e3 * units.K, 2000 * units.kpc, REDSHIFTS)
    np.testing.assert_allclose(lightcone.brightness_temp, CUBE, rtol=1e-6)
    assert lightcone.cell_size_mpc == pytest.approx(2)
    assert "NaN" in Lightcone(np.ma.masked_less(CUBE, 0), 2, REDSHIFTS).fault


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CUBE[0], 2, REDSHIFTS), "2D"),
        ((CUBE[:1], 2, REDSHIFTS), "at least 2 cells"),
        ((CUBE * 1j, 2, REDSHIFTS), "real numbers"),
        ((CUBE * units.Jy, 2, REDSHIFTS), "in Jy"),
        ((CUBE, 0, REDSHIFTS), "positive"),
        ((CUBE, 2, REDSHIFTS[1:]), "11 redshifts for 12 channels"),
        ((CUBE, 2, -REDSHIFTS), "from 0 to 1000"),
    ],
)
def test_lightcone_rejects_invalid_arguments(arguments, message):
    with pytest.raises(EorlabError, match=message):
        Lightcone(*arguments)


def test_lightcone_holds_read_only_copy_of_input():
    cube = CUBE.copy()
    lightcone = Lightcone(cube, 2.0, REDSHIFTS)
    cube += 1
    assert lightcone.fingerprint == LIGHTCONE.fingerprint
    assert not lightcone.brightness_temp.flags.writeable


def test_html_repr_embeds_thumbnail_and_escapes_text():
    html = LIGHTCONE.replace(name="<img src=x onerror=alert(1)>.npz", notes=("<b>note",))._repr_html_()
    assert html.count("<img") == html.count("data:image/png") == 1
    assert "&lt;img src=x" in html
    assert "&lt;b&gt;note" in html


def test_info_reports_demo_grid_and_mean(run_cli):
    summary = json.loads(run_cli("info", DEMO_LIGHTCONE, "--json", "--downsample", 2).out)
    assert (summary["shape"], summary["cell_size_mpc"], summary["cosmology"]["h"]) == ([64, 64, 85], 3.125, 0.678)
    assert summary["mean"] == pytest.approx(eorlab.demo().brightness_temp.mean(dtype=float))
