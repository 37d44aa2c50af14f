"""Load each format from generated files, and from the reference samples if they are available."""

import json
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.cosmology import Planck18
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st

import eorlab
from eorlab import Cosmology, EorlabError
from eorlab.io.export import export, export_results
from eorlab.io.results import STATISTICS
from eorlab.io.settings import MissingSettings
from lightcones import load_demo_cutout
from paths import TEST_DATA_DIRECTORY
from sample_files import (
    CUBE,
    FREQUENCIES,
    GRID,
    REDSHIFTS,
    assert_matches_sample,
    compute_beam_sr,
    compute_sample_intensity,
    create_image_hdu,
    write_21cmfast,
)


@pytest.fixture
def load_fits(tmp_path):
    def load(*hdus, name="cube.fits", **options):
        fits.HDUList(list(hdus)).writeto(tmp_path / name, overwrite=True)
        return eorlab.load(tmp_path / name, **options)

    return load


def build_sample_options(required):
    names = {
        "cell_size_mpc": "cell-size",
        "line_of_sight_axis": "los-axis",
        "mean_particles_per_cell": "particles-per-cell",
    }
    required = dict(required or {})
    required |= dict(zip(("little-h", "omega-m", "omega-b"), required.pop("cosmology", {}).values(), strict=False))
    if "spacing" in required:
        required["spacing"] = required["spacing"].split()[-1]
    return [
        argument
        for key, value in required.items()
        for argument in (f"--{names.get(key, key)}".replace("_", "-"), *np.ravel(value))
    ]


def test_reference_samples_match_expected_values(reference_data_directory, run_cli, tmp_path):
    directory = reference_data_directory / "data" / "formats"
    for name, entry in json.loads((directory / "expected.json").read_text())["files"].items():
        for field, reference in ((None, entry), ("--field", entry["other_valid_field"])):
            if reference is None:
                continue
            options = [*build_sample_options(entry["user_must_supply"]), *([field, reference["name"]] if field else [])]
            result = run_cli("convert", directory / name, tmp_path / "out.h5", "--overwrite", *options)
            assert result.code == 0, result.err
            lightcone = eorlab.load(tmp_path / "out.h5")
            # 21cmFAST 3.3 never fills its first slice, in its own file or in files derived from it.
            assert ("flagged" in result.err) == (
                reference["nan_voxels"] > 0 or not lightcone.brightness_temp[..., 0].any()
            )
            cube = lightcone.brightness_temp.astype(float) / (
                1 if entry["unit"] == "mK" else lightcone.cosmology.neutral_brightness_mk(8)
            )
            actual = [
                np.nanmean(cube),
                np.nanstd(cube),
                *(cube[*voxel["index"]] for voxel in reference["voxels"].values()),
            ]
            expected = [
                reference["mean"],
                reference["std"],
                *(voxel["value"] for voxel in reference["voxels"].values()),
            ]
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * reference["std"], err_msg=name)
            assert (list(cube.shape), np.isnan(cube).sum()) == (entry["shape"], reference["nan_voxels"])
            if entry["z_first"]:
                assert lightcone.redshifts[[0, -1]] == pytest.approx(
                    [entry["z_first"], entry["z_last"]], abs=entry["z_atol"]
                )
            if entry["cell_size_mpc"]:
                assert lightcone.cell_size_mpc == pytest.approx(entry["cell_size_mpc"], rel=entry["cell_size_rtol"])


def test_21cmfast_3_channels_are_even_in_distance_for_file_cosmology(tmp_path):
    lightcone = eorlab.load(write_21cmfast(tmp_path / "run.h5", 3, redshift=7.5))
    model = Planck18.clone(H0=70, Om0=0.21, Ob0=0.04)
    distances = model.comoving_distance(lightcone.redshifts) - model.comoving_distance(7.5)
    np.testing.assert_allclose(distances.value, 2 * np.arange(10), atol=1e-3)
    assert (lightcone.cell_size_mpc, lightcone.cosmology.omega_m, lightcone.cosmology.assumed) == (2, 0.21, False)
    assert "density" in lightcone.notes[0]
    density = eorlab.load(tmp_path / "run.h5", field="density")
    np.testing.assert_array_equal(density.brightness_temp, -CUBE)
    assert "not a brightness temperature" in density.notes[0]


def test_21cmfast_4_drops_buffer_and_incomplete_slices(tmp_path):
    lightcone = eorlab.load(write_21cmfast(tmp_path / "run.h5", 4, lowz_buffer_pixels=1, highz_buffer_pixels=2))
    np.testing.assert_array_equal(lightcone.brightness_temp, CUBE[..., 1:8])
    assert lightcone.distances_mpc[0] == pytest.approx(9002)
    incomplete = eorlab.load(write_21cmfast(tmp_path / "run.h5", 4, CUBE * (np.arange(10) > 3), last_completed_lcidx=4))
    np.testing.assert_array_equal(incomplete.brightness_temp, CUBE[..., 4:])
    assert "unfinished" in incomplete.notes[0]


@pytest.mark.parametrize("name", ["cube.fits", "cube.fits.gz"])
@pytest.mark.parametrize("order", ["xyf", "fxy", "yfx", "xyfs", "xysf", "sfyx"])
def test_fits_loads_in_any_axis_order(load_fits, order, name):
    hdu = create_image_hdu(np.stack([CUBE, -CUBE], -1) if "s" in order else CUBE, order)
    lightcone = load_fits(hdu, name=name)
    assert_matches_sample(lightcone)
    distance = Planck18.comoving_distance(1420.405751768e6 / FREQUENCIES.mean() - 1).value
    assert lightcone.cell_size_mpc == pytest.approx(np.radians(0.02) * distance, rel=1e-5)
    assert lightcone.cosmology.assumed
    if "s" in order:
        assert_matches_sample(load_fits(hdu, name=name, field="Q"), -CUBE)


@pytest.mark.parametrize(
    ("cube", "cards"),
    [
        (CUBE[..., ::-1], {"CRVAL3": FREQUENCIES[-1], "CDELT3": 2e5}),
        (CUBE, {"CRVAL3": 160.0, "CDELT3": -0.2, "CUNIT3": "MHZ"}),
        (CUBE, {"CTYPE3": "Frequency", "CRVAL3": 160.0, "CDELT3": -0.2, "CUNIT3": "MHz"}),
        (CUBE, {"CTYPE3": "FREQ-OBS", "CUNIT3": None, "CUNIT1": None, "CUNIT2": None}),
        (CUBE, {"CTYPE3": "VRAD", "CUNIT3": "km/s", "RESTFRQ": 160e6, "CRVAL3": 0.0, "CDELT3": 299792.458 / 800}),
        (CUBE, {"CDELT1": None, "CDELT2": None, "CDELT3": None, "CD1_2": 0.02, "CD2_1": 0.02, "CD3_3": -2e5}),
        (CUBE, {"CTYPE1": "X", "CTYPE2": "Y", "CUNIT1": "kpc", "CUNIT2": "kpc", "CDELT1": 2000, "CDELT2": 2000}),
        (CUBE / 1e3, {"BUNIT": "K"}),
        (CUBE / 1e3, {"BUNIT": "Kelvin"}),
    ],
)
def test_equivalent_fits_headers_give_same_lightcone(load_fits, cube, cards):
    assert_matches_sample(load_fits(create_image_hdu(cube, **cards)))


@pytest.mark.parametrize(
    ("scale", "cards"),
    [
        (compute_beam_sr(0.1, 0.05), {"BUNIT": "JY/BEAM", "BMAJ": 0.1, "BMIN": 0.05}),
        (
            1e3 * compute_beam_sr(0.1, 0.05),
            {"BUNIT": "mJy beam-1", "HISTORY": "AIPS   CLEAN BMAJ=  1.0E-01 BMIN=  5.0E-02"},
        ),
        (np.radians(0.02) ** 2, {"BUNIT": "Jy/pixel"}),
        (1e-6, {"BUNIT": "MJy/sr"}),
    ],
)
def test_flux_density_is_converted_to_temperature(load_fits, scale, cards):
    assert_matches_sample(load_fits(create_image_hdu(compute_sample_intensity() * scale, **cards)))


@pytest.mark.parametrize("name", ["cube.fits", "cube.fits.gz"])
def test_beam_table_sets_per_channel_beams(load_fits, name):
    major = np.linspace(200, 300, 10)
    columns = [
        fits.Column("BMAJ", "D", "arcsec", array=major[::-1]),
        fits.Column("BMIN", "D", "arcmin", array=np.full(10, 3)),
        fits.Column("CHAN", "J", array=np.arange(10)[::-1]),
        fits.Column("POL", "J", array=np.zeros(10)),
    ]
    hdu = create_image_hdu(
        compute_sample_intensity() * compute_beam_sr(major / 3600, 0.05), BUNIT="Jy/beam", CASAMBM=True
    )
    assert_matches_sample(load_fits(hdu, fits.BinTableHDU.from_columns(columns, name="BEAMS"), name=name))


def test_fits_loads_scaled_tiled_and_extension_cubes(load_fits):
    integers = np.rint(CUBE * 100).astype(np.int16)
    integers[0, 0, 0] = -32768
    scaled = create_image_hdu(integers, BSCALE=0.01, BZERO=5.0, BLANK=-32768)
    assert_matches_sample(load_fits(scaled), np.where(integers == -32768, np.nan, integers / 100 + 5))
    assert_matches_sample(
        load_fits(fits.PrimaryHDU(), create_image_hdu(integers, hdu_type=fits.CompImageHDU)), integers
    )
    hdus = (
        fits.PrimaryHDU(),
        create_image_hdu(-CUBE, hdu_type=fits.ImageHDU, EXTNAME="NOISE"),
        create_image_hdu(hdu_type=fits.ImageHDU, EXTNAME="SKY"),
    )
    assert_matches_sample(load_fits(*hdus, field="sky"))


@pytest.mark.parametrize(
    ("cards", "missing"),
    [
        ({"BUNIT": None}, ("unit",)),
        ({"BUNIT": "counts"}, ("unit",)),
        ({"BUNIT": "Jy/beam"}, ("beam_arcmin",)),
        ({"CDELT1": None, "CDELT2": None}, ("cell_size",)),
        ({"CDELT3": None}, ("z_first", "z_last", "spacing")),
    ],
)
def test_incomplete_fits_header_raises_missing_settings(load_fits, cards, missing):
    with pytest.raises(MissingSettings) as error:
        load_fits(create_image_hdu(**cards))
    assert error.value.missing == missing
    assert_matches_sample(load_fits(create_image_hdu(**cards), **GRID))


def test_fits_without_wcs_loads_as_unlabelled_array(load_fits):
    assert_matches_sample(load_fits(fits.PrimaryHDU(CUBE), **GRID))
    with pytest.raises(EorlabError, match="square pixels"):
        load_fits(create_image_hdu(CDELT1=0.05))


@pytest.mark.parametrize(("bits", "order"), [(32, "C"), (64, "F")])
def test_tools21cm_cbin_and_raw_files_load(tmp_path, bits, order):
    import tools21cm

    tools21cm.save_cbin(tmp_path / "cone.cbin", CUBE, bits, order)
    assert_matches_sample(eorlab.load(tmp_path / "cone.cbin", order=order, **GRID))
    tools21cm.save_raw_binary(tmp_path / "cone.dat", CUBE, bits, order)
    assert_matches_sample(
        eorlab.load(tmp_path / "cone.dat", shape=CUBE.shape, dtype=f"float{bits}", order=order, **GRID)
    )
    with pytest.raises(MissingSettings) as error:
        eorlab.load(tmp_path / "cone.dat", unit="mK")
    assert error.value.missing == ("shape", "dtype", "cell_size", "z_first", "z_last", "spacing")
    with pytest.raises(EorlabError, match="Check `shape` and `dtype`"):
        eorlab.load(tmp_path / "cone.dat", shape=(6, 8, 9), dtype="float32", **GRID)


def test_fortran_records_load_with_or_without_size_header(tmp_path):
    from scipy.io import FortranFile

    for name, header in (("sized", [np.int32(CUBE.shape)]), ("bare", [])):
        with FortranFile(tmp_path / name, "w") as file:
            for record in (*header, CUBE.T):
                file.write_record(record)
        assert_matches_sample(eorlab.load(tmp_path / name, order="F", shape=CUBE.shape, dtype="f4", **GRID))


def test_reionyuga_map_converts_particles_to_temperature(tmp_path):
    (path := tmp_path / "HI_maprs_9.000").write_bytes(np.int32(CUBE.shape).tobytes() + CUBE.tobytes())
    with pytest.raises(MissingSettings) as error:
        eorlab.load(path)
    assert error.value.missing == ("cell_size", "particles_per_cell")
    lightcone = eorlab.load(path, cell_size=0.56, particles_per_cell=8, little_h=1, omega_m=0.15, omega_b=0.023)
    np.testing.assert_allclose(lightcone.brightness_temp, 27 * CUBE / 8, rtol=1e-6)
    assert (lightcone.central_redshift, lightcone.cell_sizes_mpc[2]) == pytest.approx((9, 0.56))


@pytest.mark.parametrize("fields", [1, 5])
def test_loreli_file_loads_with_one_or_five_fields(tmp_path, fields):
    values = np.random.default_rng(1).normal(size=(4, 4, 1536, fields)).astype("<f4")
    values[:, :, :90] = np.nan
    values.tofile(tmp_path / "simu1.dat")
    lightcone = eorlab.load(tmp_path / "simu1.dat", format="loreli", box_size=10, z_range=(8.5, 9.5))
    np.testing.assert_array_equal(lightcone.brightness_temp, values[:, :, 538:691, -1])
    assert (lightcone.cell_size_mpc, lightcone.cosmology.h) == (2.5, 0.678)


def test_npy_loads_in_any_layout(tmp_path):
    path = tmp_path / "cone.npy"
    for array, options in ((np.asfortranarray(CUBE), {}), (CUBE[None], {}), (np.moveaxis(CUBE, 2, 0), {"los_axis": 0})):
        np.save(path, array)
        assert_matches_sample(eorlab.load(path, **GRID, **options))
    with pytest.raises(MissingSettings, match="`los_axis`"):
        eorlab.load(path, cell_size=2, unit="mK", redshifts=REDSHIFTS)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(str, REDSHIFTS)),
        ", ".join(map(str, REDSHIFTS)),
        "Redshift\r\n" + "\r\n".join(map(str, REDSHIFTS)).replace(".", ","),
        "channel,freq (Hz)\n" + "\n".join(f"{index},{value}" for index, value in enumerate(FREQUENCIES)),
    ],
)
def test_load_reads_redshifts_from_table(tmp_path, text):
    np.save(tmp_path / "cone.npy", CUBE)
    (tmp_path / "z.txt").write_text(text)
    assert_matches_sample(eorlab.load(tmp_path / "cone.npy", cell_size=2, unit="mK", redshifts=tmp_path / "z.txt"))


def test_field_option_selects_named_array(tmp_path):
    np.savez_compressed(tmp_path / "runs.npz", first=-CUBE, second=CUBE / 1e3, z=REDSHIFTS, units="K")
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        file["a/first"], file["b/z"], file["alias"] = -CUBE, REDSHIFTS, h5py.SoftLink("/b/second")
        file.create_dataset("b/second", data=CUBE / 1e3, compression="gzip").attrs["units"] = np.bytes_("K")
    for name in ("runs.npz", "runs.h5"):
        with pytest.raises(MissingSettings, match="several fields") as error:
            eorlab.load(tmp_path / name)
        assert any(choice.endswith("second") for choice in error.value.choices)
        assert_matches_sample(eorlab.load(tmp_path / name, field="second", cell_size=2))
    assert_matches_sample(eorlab.load(tmp_path / "runs.h5", field="/alias", cell_size=2, redshifts=REDSHIFTS))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    lightcone = load_demo_cutout((20, 18, 30))
    for name in ("a.h5", "a.npz", "a.fits", "a.fits.gz"):
        export(lightcone, directory / name)
    descending = {
        "brightness_temp": np.asfortranarray(lightcone.brightness_temp[..., ::-1]),
        "redshifts": lightcone.redshifts[::-1],
    }
    np.savez(
        directory / "falling.npz",
        **descending,
        cell_size_mpc=lightcone.cell_size_mpc,
        made_with=json.dumps(lightcone.metadata["made_with"]),
    )
    return lightcone, sorted(directory.iterdir())


def test_export_round_trips(exports):
    lightcone, files = exports
    for file in files:
        loaded = eorlab.load(file)
        np.testing.assert_array_equal(loaded.brightness_temp, lightcone.brightness_temp)
        np.testing.assert_allclose(loaded.redshifts, lightcone.redshifts, rtol=1e-12)
        assert (loaded.cell_size_mpc, loaded.cosmology) == (lightcone.cell_size_mpc, lightcone.cosmology)
        assert loaded.metadata["made_with"] == lightcone.metadata["made_with"]


@given(st.integers(6, 17), st.integers(0, 3), st.integers(0, 12), st.integers(1, 3), st.integers(1, 4))
def test_partial_load_equals_slice_of_full_cube(exports, side, origin, near, factor, los_factor):
    lightcone, files = exports
    nx, ny, channel_count = side // factor, 7 // factor, 13 // los_factor
    subcube = lightcone.brightness_temp[origin:, 2:, near:][: nx * factor, : ny * factor, : channel_count * los_factor]
    expected = subcube.reshape(nx, factor, ny, factor, channel_count, los_factor).mean((1, 3, 5))
    z_range = lightcone.redshifts[near] - 1e-6, lightcone.redshifts[near + 12] + 1e-6
    options = {"crop": (side, 7), "crop_origin": (origin, 2), "downsample": factor, "downsample_los": los_factor}
    for file in files:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("eorlab.io.selection.SLAB_CELLS", 300)
            actual = eorlab.load(file, z_range=z_range, **options)
        np.testing.assert_allclose(actual.brightness_temp, expected, rtol=1e-5)
        np.testing.assert_allclose(
            actual.cell_sizes_mpc, np.multiply(lightcone.cell_sizes_mpc, (factor, factor, los_factor)), 1e-3
        )
        assert actual.distances_mpc[0] == pytest.approx(lightcone.distances_mpc[near : near + los_factor].mean())


def test_partial_load_of_sdc3_cube_has_bounded_memory(tmp_path, run_cli):
    header = create_image_hdu(CRVAL3=106e6, CDELT3=1e5).header
    header.update(NAXIS1=2048, NAXIS2=2048, NAXIS3=901)
    with (tmp_path / "sdc3.fits").open("wb") as file:
        start = file.write(header.tostring().encode())
        file.seek(start + 4 * (500 * 2048**2 + 1024 * 2048 + 1024))
        file.write(np.array(64, ">f4").tobytes())
        file.truncate(start + 4 * 901 * 2048**2)
    assert json.loads(run_cli("info", tmp_path / "sdc3.fits", "--json").out)["shape"] == [2048, 2048, 901]
    tracemalloc.start()
    lightcone = eorlab.load(tmp_path / "sdc3.fits", z_range=(8, 8.2), crop=(512, 512), downsample=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lightcone.brightness_temp[64, 64].sum() == lightcone.brightness_temp.sum() == 1
    assert peak < 30e6


def test_exported_fits_has_correct_wcs(exports, load_fits, tmp_path):
    lightcone, _ = exports
    export(lightcone, tmp_path / "simulated.fits")
    with fits.open(tmp_path / "simulated.fits") as file:
        file.verify("exception")
        _, declination, frequency = WCS(file[0].header, file).wcs_pix2world([10] * 30, np.arange(30), np.arange(30), 0)
    np.testing.assert_allclose(frequency, 1e6 * lightcone.frequencies_mhz[::-1])
    assert np.radians(declination[10] - declination[9]) == pytest.approx(
        lightcone.cell_size_mpc / lightcone.distances_mpc[15], 1e-3
    )

    original = create_image_hdu(PC1_1=0.8, PC1_2=0.6, PC2_1=-0.6, PC2_2=0.8)
    export(load_fits(original, crop=(4, 4), downsample=2, downsample_los=1), tmp_path / "part.fits")
    cropped_wcs = WCS(fits.getheader(tmp_path / "part.fits"))
    np.testing.assert_allclose(
        cropped_wcs.wcs_pix2world([[1, 0, 0]], 0), WCS(original.header).wcs_pix2world([[3.5, 2.5, 9]], 0), 1e-9
    )


def test_export_results_includes_units_and_settings(tmp_path):
    results = {
        "spherical": eorlab.spherical_power(lightcone := load_demo_cutout()),
        "cylindrical": eorlab.cylindrical_power(lightcone),
    }
    for name in ("out.csv", "out.npz"):
        export_results(tmp_path / name, results, STATISTICS)
    table = pd.read_csv(tmp_path / "out.csv").query("result == 'cylindrical'")
    np.testing.assert_allclose(table["power [mK^2 Mpc^3]"], results["cylindrical"].power.values.ravel())
    assert json.loads(table.settings.iloc[0])["perp_bins"] == 10
    with np.load(tmp_path / "out.npz") as file:
        np.testing.assert_array_equal(file["spherical/power"], results["spherical"].power)
        assert json.loads(str(file["spherical/about"]))["variables"]["k"]["units"] == "1/Mpc"
    with pytest.raises(EorlabError, match=r"End the name in \.h5"):
        export_results(tmp_path / "out.xlsx", results, STATISTICS)


def test_format_version_1_file_loads():
    lightcone = eorlab.load(TEST_DATA_DIRECTORY / "lightcone-1.h5")
    np.testing.assert_array_equal(lightcone.brightness_temp.ravel(), np.arange(24))
    assert (lightcone.cell_size_mpc, lightcone.cosmology, lightcone.metadata) == (
        2,
        Cosmology(0.7, 0.3, 0.05),
        {"seed": 1},
    )
    assert list(lightcone.redshifts) == [8, 8.01, 8.02, 8.03]
