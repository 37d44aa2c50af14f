"""Files as written by 21cmFAST, imagers and LoReLi II, including their flags and metadata."""

import json

import h5py
import numpy as np
import pytest
from astropy.io import fits

import eorlab
from eorlab import EorlabError
from eorlab.io.export import export
from eorlab.io.settings import MissingSettings
from lightcones import create_white_noise, load_demo_cutout
from sample_files import (
    CUBE,
    GRID,
    REDSHIFTS,
    assert_matches_sample,
    compute_beam_sr,
    compute_sample_intensity,
    create_image_hdu,
    write_21cmfast,
)

NO_STEPS = dict.fromkeys(("CDELT1", "CDELT2"))
FLAT_SKY = {"CTYPE1": "X", "CTYPE2": "Y", "CDELT1": 2.0, "CDELT2": 2.0}


def write_hdus(directory, *hdus):
    fits.HDUList(list(hdus)).writeto(directory / "cube.fits", overwrite=True)
    return directory / "cube.fits"


def add_parameters(group, **grid):
    group.create_group("InputParameters/simulation_options").attrs.update(HII_DIM=6, **grid)
    group.create_group("InputParameters/cosmo_params").attrs.update(hlittle=0.7, OMm=0.28, OMb=0.046)


@pytest.mark.parametrize(
    ("grid", "cell_size"),
    [({}, 1.5), ({"LOWRES_CELL_SIZE_MPC": 4.0}, 4), ({"BOX_LEN": 18.0}, 3), ({"BOX_LEN": "none"}, 1.5)],
)
def test_21cmfast_4_cell_size_follows_stored_parameter(tmp_path, grid, cell_size):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file["lightcones/brightness_temp"], file["lightcone_distances"] = CUBE, 9000 + cell_size * np.arange(10)
        add_parameters(file, **grid)
    assert eorlab.load(tmp_path / "run.h5").cell_sizes_mpc == pytest.approx((cell_size,) * 3)


def test_21cmfast_coeval_box_loads_with_its_parameters(tmp_path):
    box, neutral = CUBE[:, :6, :6], np.broadcast_to(np.linspace(0.3, 0.8, 6), (6, 6, 6))
    fields = {
        "BrightnessTemp/OutputFields/brightness_temp": box,
        "IonizedBox/OutputFields/neutral_fraction": neutral,
        "InitialConditions/OutputFields/hires_density": np.tile(box, (2, 2, 2)),
    }
    with h5py.File(path := tmp_path / "coeval.h5", "w") as file:
        file.attrs["redshift"] = 8.0
        for name, values in fields.items():
            file[name] = values
            add_parameters(file[name.partition("/")[0]], BOX_LEN=24.0)
    lightcone = eorlab.load(path)
    assert (lightcone.cell_size_mpc, lightcone.central_redshift, lightcone.cosmology.omega_m) == pytest.approx(
        (4, 8, 0.28)
    )
    np.testing.assert_allclose(lightcone.neutral_fraction, neutral[0, 0], atol=1e-4)
    assert eorlab.load(path, field="hires_density").cell_size_mpc == 2
    with h5py.File(path, "a") as file:
        del file["BrightnessTemp"], file["InitialConditions"]
    with pytest.raises(MissingSettings, match="no brightness temperature") as error:
        eorlab.load(path)
    assert error.value.choices == ("neutral_fraction",)


def test_21cmfast_3_drops_incomplete_slices_and_keeps_ionised_slices(tmp_path):
    cube, path = CUBE * (np.arange(10) > 5), tmp_path / "run.h5"
    lightcone = eorlab.load(write_21cmfast(path, 3, cube, redshift=7.5, current_index=4, current_redshift=7.53))
    np.testing.assert_array_equal(lightcone.brightness_temp, CUBE[..., 6:])
    assert (
        eorlab.load(write_21cmfast(path, 3, cube, redshift=7.5, current_index=9, current_redshift=7.5)).shape[2] == 10
    )
    with pytest.raises(EorlabError, match="no slice yet"):
        eorlab.load(write_21cmfast(path, 3, 0 * CUBE, redshift=7.5, current_index=0))


def test_21cmfast_neutral_fraction_uses_completed_nodes(tmp_path):
    with h5py.File(write_21cmfast(tmp_path / "run.h5", 4, last_completed_node=1), "a") as file:
        file["InputParameters/node_redshifts"] = [8.0, 4.0, 3.0]
        file["global_quantities/neutral_fraction"] = [0.9, 0.1, 0.0]
    lightcone = eorlab.load(tmp_path / "run.h5", downsample=2)
    np.testing.assert_allclose(lightcone.neutral_fraction, 0.1 + 0.2 * (lightcone.redshifts - 4))
    assert lightcone.metadata["neutral_fraction_redshifts"] == [4, 8]
    assert eorlab.load(tmp_path / "run.h5", downsample=2, redshift=6.0).neutral_fraction is None


def test_per_channel_neutral_fraction_follows_selection(tmp_path):
    truth = np.linspace(0.2, 0.65, 10)
    descending = {"brightness_temp": CUBE[..., ::-1], "redshifts": REDSHIFTS[::-1], "cell_size_mpc": 2.0}
    np.savez(tmp_path / "a.npz", **descending, xhi_per_channel=truth[::-1])
    eorlab.save(eorlab.Lightcone(CUBE, 2, REDSHIFTS, metadata={"neutral_fraction": list(truth)}), tmp_path / "a.h5")
    for name in ("a.npz", "a.h5"):
        lightcone = eorlab.load(tmp_path / name, z_range=(REDSHIFTS[4] - 1e-4, 20), downsample_los=2)
        np.testing.assert_allclose(lightcone.neutral_fraction, truth[4:].reshape(3, 2).mean(1), atol=1e-3)


@pytest.mark.parametrize(
    "cards",
    [
        NO_STEPS | {"CD1_1": -0.02, "CD2_2": 0.02},
        NO_STEPS | {"CD1_2": 0.02, "CD2_1": 0.02, "PC3_3": 1.0},
        NO_STEPS | {"PC1_1": -0.02, "PC2_2": 0.02},
        {"CDELT3": None, "CD3_3": -2e5},
        {"CDELT1": 1.0, "CDELT2": 1.0, "CD1_1": -0.02, "CD2_2": 0.02},
        {"CUNIT1": "ARCMIN", "CUNIT2": "Degrees", "CDELT1": -1.2, "CRVAL1": 600.0},
    ],
)
def test_fits_accepts_mixed_cd_pc_and_cdelt(tmp_path, cards):
    reference = eorlab.load(write_hdus(tmp_path, create_image_hdu()))
    for hdu in (create_image_hdu(**cards), create_image_hdu(np.stack([CUBE, -CUBE], -1), "xyfs", **cards)):
        assert_matches_sample(lightcone := eorlab.load(write_hdus(tmp_path, hdu)))
        assert lightcone.cell_size_mpc == pytest.approx(reference.cell_size_mpc)


@pytest.mark.parametrize(
    ("cards", "missing", "message"),
    [
        (NO_STEPS | {"PC1_1": 1.0, "PC2_2": 1.0}, "cell_size", "CDELT1"),
        (NO_STEPS | {"PC1_1": 0.8, "PC1_2": 0.6, "PC2_1": -0.6, "PC2_2": 0.8}, "cell_size", "CDELT1"),
        (FLAT_SKY | {"CUNIT1": "pMpc", "CUNIT2": "pMpc"}, "cell_size", "cell size"),
        ({"CDELT3": None, "PC3_3": 1.0}, "z_first", "CDELT3"),
        ({"CDELT3": 1.0}, "z_first", "1 Hz"),
        ({"CRVAL3": 160.0, "CDELT3": -0.2, "CUNIT3": None}, "z_first", "CUNIT3"),
        ({"BUNIT": "MJY/SR"}, "unit", "MJY/SR"),
        ({"BUNIT": "mK2"}, "unit", "mK2"),
        ({"BUNIT": "Jy/beam", "BMAJ": 0.1, "CASAMBM": True}, "beam_arcmin", "each channel"),
        ({"BUNIT": "Jy/beam", "BMAJ": 0.1, "BMAJ1": 0.1, "BMAJ2": 0.1}, "beam_arcmin", "lists 2"),
    ],
)
def test_ambiguous_fits_header_raises_missing_settings(tmp_path, cards, missing, message):
    with pytest.raises(MissingSettings, match=message) as error:
        eorlab.load(write_hdus(tmp_path, create_image_hdu(**cards)))
    assert error.value.missing[0] == missing
    assert_matches_sample(eorlab.load(tmp_path / "cube.fits", **GRID))


@pytest.mark.parametrize(
    ("unit", "cell_size"), [("cMpc", 2), ("MPC", 2), ("cMpc/h", 4), ("h-1 Mpc", 4), ("ckpc", 0.002)]
)
def test_fits_comoving_units_set_cell_size(tmp_path, unit, cell_size):
    lightcone = eorlab.load(write_hdus(tmp_path, create_image_hdu(**FLAT_SKY, CUNIT1=unit, CUNIT2=unit)), little_h=0.5)
    assert lightcone.cell_size_mpc == pytest.approx(cell_size)


@pytest.mark.parametrize(
    ("unit", "scale"), [("W m-2 Hz-1 sr-1", 1e-26), ("Jy/arcsec2", np.radians(1 / 3600) ** 2), ("1e3 Jy / sr", 1e-3)]
)
def test_intensity_units_are_converted_to_temperature(tmp_path, unit, scale):
    assert_matches_sample(
        eorlab.load(write_hdus(tmp_path, create_image_hdu(compute_sample_intensity() * scale, BUNIT=unit)))
    )


@pytest.mark.parametrize(("first", "digits"), [(1, 1), (0, 1), (1, 4)])
def test_numbered_cards_set_per_channel_beams(tmp_path, first, digits):
    major = np.linspace(0.05, 0.06, 10)
    hdu = create_image_hdu(
        compute_sample_intensity() * compute_beam_sr(major, 0.8 * major), BUNIT="Jy/beam", BMAJ=0.05, BMIN=0.04
    )
    major[3] = 0
    for number, size in enumerate(major, first):
        hdu.header.update({f"BMAJ{number:0{digits}}": size, f"BMIN{number:0{digits}}": 0.8 * size})
    lightcone = eorlab.load(write_hdus(tmp_path, hdu))
    assert_matches_sample(lightcone, np.where(major > 0, CUBE, np.nan))
    assert np.flatnonzero(lightcone.flagged).tolist() == [3]


@pytest.mark.parametrize(("code", "names"), [(4, ("V",)), (2, ("Q", "U")), (-6, ("YY", "XX"))])
def test_fits_without_stokes_i_requires_field_option(tmp_path, code, names):
    path = write_hdus(tmp_path, create_image_hdu(np.stack([CUBE, -CUBE][: len(names)], -1), "xyfs", CRVAL4=code))
    with pytest.raises(MissingSettings, match="no Stokes I") as error:
        eorlab.load(path)
    assert error.value.choices == names
    assert_matches_sample(lightcone := eorlab.load(path, field=names[0].lower()))
    assert (lightcone.metadata["stokes"], "not Stokes I" in lightcone.notes[0]) == (names[0], True)
    with pytest.raises(EorlabError, match="no Stokes axis"):
        eorlab.load(write_hdus(tmp_path, create_image_hdu()), field=names[0])


def test_every_listed_field_loads_and_lists_other_fields(tmp_path):
    extensions = [create_image_hdu(CUBE + shift, hdu_type=fits.ImageHDU, EXTNAME="NOISE") for shift in (2, 3)]
    extensions.append(
        create_image_hdu(np.stack([CUBE + 4, CUBE + 5], -1), "xyfs", hdu_type=fits.ImageHDU, EXTNAME="SKY")
    )
    write_hdus(tmp_path, create_image_hdu(np.stack([CUBE, CUBE + 1], -1), "xyfs"), *extensions)
    np.savez(tmp_path / "a.npz", brightness_temp=CUBE, second=CUBE + 1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["run/brightness_temp"], file["a/noise"], file["b/noise"] = CUBE, CUBE + 1, CUBE + 2
    for name, count in (("cube.fits", 6), ("a.npz", 2), ("a.h5", 3)):
        shifts, fields = set(), [None]
        for field in fields:
            lightcone = eorlab.load(tmp_path / name, field=field, **GRID)
            shifts.add(round(float((lightcone.brightness_temp - CUBE).mean())))
            fields += {lightcone.metadata["field"], *lightcone.metadata["other_fields"]} - set(fields)
        assert shifts == set(range(count))


@pytest.mark.parametrize("options", [{}, {"fill": 0}, {"z_range": (5, 14)}])
def test_invalid_loreli_planes_are_dropped_or_flagged(tmp_path, options):
    values = np.random.default_rng(0).uniform(0.1, 0.9, (3, 3, 1536, 5)).astype("<f4")
    values[:, :, :100, -1], values[0, 0, [101, 700], -1] = np.nan, 5e5
    values.tofile(path := tmp_path / "lightcone_xa_tpHI_xion_dens_dtb_no_rsd_simu10001.dat")
    lightcone = eorlab.load(path, box_size=300, **options)
    assert lightcone.redshifts[0] == pytest.approx(5 + 102 * 10 / 1535)
    assert np.flatnonzero(lightcone.flagged).tolist() == [700 - 102]
    assert np.nanmax(lightcone.brightness_temp) < 1
    assert "first 102 planes" in lightcone.notes[0]
    np.testing.assert_allclose(lightcone.neutral_fraction[:50], 1 - values[:, :, 102:152, 2].mean((0, 1)), atol=1e-4)


@pytest.mark.parametrize("flag_value", [np.nan, 0.0])
@pytest.mark.parametrize("name", ["a.h5", "a.npz", "a.fits"])
def test_flags_are_preserved_by_every_format_and_selection(tmp_path, run_cli, monkeypatch, name, flag_value):
    monkeypatch.setattr("eorlab.io.selection.SLAB_CELLS", 5000)
    lightcone = load_demo_cutout((40, 36, 24))
    cube = lightcone.brightness_temp.copy()
    cube[..., [5, 14]] = flag_value
    export(lightcone.replace(brightness_temp=cube), path := tmp_path / name)
    for options, flagged in (
        ({}, [5, 14]),
        ({"fill": 3}, [5, 14]),
        ({"crop": (20, 20), "z_range": (lightcone.redshifts[2] - 1e-5, 20)}, [3, 12]),
        ({"downsample": 2}, [2, 7]),
        ({"downsample_los": 3, "fill": 0}, [1, 4]),
    ):
        actual = eorlab.load(path, **options)
        assert (np.flatnonzero(actual.flagged).tolist(), actual.fault) == (flagged, None)
    summary = json.loads(run_cli("info", path, "--json").out)
    assert summary["flagged_channels"] == [5, 14]
    assert summary["mean"] == pytest.approx(np.delete(cube, [5, 14], 2).mean(dtype=float))


def test_fill_replaces_isolated_nan_and_flags_incomplete_channel(tmp_path):
    cube = create_white_noise((16, 16, 12)).brightness_temp.copy()
    cube[3, 4, 2], cube[:12, :, 7] = np.nan, np.nan
    np.save(tmp_path / "a.npy", cube)
    lightcone = eorlab.load(tmp_path / "a.npy", fill=0, unit="mK", cell_size=2, redshift=8)
    assert (np.flatnonzero(lightcone.flagged).tolist(), lightcone.brightness_temp[3, 4, 2]) == ([7], 0)


def test_z_array_with_x_and_y_is_not_read_as_redshift(tmp_path):
    np.savez(tmp_path / "a.npz", brightness_temp=CUBE, x=np.arange(6.0), y=np.arange(8.0), z=np.arange(10.0))
    with pytest.raises(MissingSettings, match="redshifts"):
        eorlab.load(tmp_path / "a.npz", cell_size=2)
