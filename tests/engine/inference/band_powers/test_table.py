import numpy as np
import pytest
import xarray as xr

import eorlab
from eorlab import EorlabError, load_band_powers
from eorlab.recovery.result import split_spectra

H = 0.6766
CLEAN = "z,k [1/Mpc],power [mK^2 Mpc^3],power_error [mK^2 Mpc^3]\n7.5,0.1,200000,20000\n7.5,0.2,40000.5,5000\n"


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, **options):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return load_band_powers(tmp_path / "table.csv", **options)

    return load_text


def format_rows(header, k_factor=1.0, compute_factor=lambda k: 1.0, separator=","):
    rows = [
        (7.5, k * k_factor, p * compute_factor(k), e * compute_factor(k))
        for k, p, e in ((0.1, 2e5, 2e4), (0.2, 40000.5, 5e3))
    ]
    return "\n".join([header, *(separator.join(map(repr, row)) for row in rows)])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", ";;\r\n"),
        "Spectra of run 3\n\n" + CLEAN.replace(",", "\t"),
        format_rows("# z  k [1/Mpc]  P(k) [mK^2 Mpc^3]  error [mK^2 Mpc^3]", separator="   "),
        format_rows("Redshift,k (h/Mpc),P [K^2 (Mpc/h)^3],sigma", 1 / H, lambda k: H**3 / 1e6),
        format_rows("z,k [h Mpc^-1],Δ²(k) [mK²],delta2_err [mK^2]", 1 / H, lambda k: k**3 / (2 * np.pi**2)),
    ],
)
def test_formats_and_units_give_same_band_powers(load_text, text):
    xr.testing.assert_allclose(load_text(text), load_text(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("k [1/Mpc]", "k"), r"'k' of table.csv has no unit. Put \[1/Mpc\] or \[h/Mpc\]"),
        (CLEAN.replace(" [mK^2 Mpc^3]", ""), "'power' of table.csv has no unit"),
        (CLEAN.replace("power [mK^2 Mpc^3]", "power [mK]"), "is in 'mK'"),
        (CLEAN.replace(",5000", ",-5000"), "Line 3 of table.csv has a negative error"),
        (CLEAN.replace(",5000", ","), "Line 3 of table.csv has no error"),
        (CLEAN.replace("40000.5", "#REF!"), "Line 3 of table.csv has '#REF!'"),
        (CLEAN.replace("z,", "run,"), "gives no redshift or frequency"),
        (CLEAN.replace("k [", "k_low ["), "only one of k_low and k_high"),
    ],
)
def test_ambiguous_table_is_rejected_with_its_cause(load_text, text, message):
    with pytest.raises(EorlabError, match=message):
        load_text(text)


def test_cylindrical_table_subtracts_noise_and_converts_frequencies(load_text):
    actual = load_text(
        "frequency_low [MHz],frequency_high [MHz],k_perp_low [h/Mpc],k_perp_high [h/Mpc],k_par_low [h/Mpc],"
        "k_par_high [h/Mpc],power [K2 Mpc3/h3],noise_power [K2 Mpc3/h3],power_error [K2 Mpc3/h3]\n"
        "142.0405752,177.5507190,0.2,0.4,0.3,0.5,3e-2,1e-2,5e-3\n",
        little_h=0.5,
    ).isel(bin=0)
    names = "redshift_low", "redshift_high", "k", "k_par_low", "power", "power_error"
    assert [actual[name].item() for name in names] == pytest.approx([7, 9, 0.25, 0.15, 16e4, 4e4])


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("upper_limit [mK^2]", "457", (457, 0, True)),
        ("delta2 [mK^2]", "<457", (457, 0, True)),
        ("upper_limit [mK^2],error [mK^2]", "456,206", (44, 206, True)),
        ("delta2 [mK^2],upper_limit [mK^2]", "44,456", (44, 206, True)),
        ("delta2 [mK^2],error,is_upper_limit", "44,206,TRUE", (44, 206, True)),
        ("delta2 [mK^2],error,is_upper_limit", "44,206,no", (44, 206, False)),
    ],
)
def test_upper_limits_give_measurement_and_error(load_text, columns, cells, expected):
    actual = load_text(f"z,k [h/Mpc],{columns}\n7.9,0.34,{cells}\n")
    assert (actual.delta2.item(), actual.delta2_error.item(), actual.is_upper_limit.item()) == pytest.approx(expected)


def test_matrices_of_delta2_are_converted_to_power(load_text, tmp_path):
    np.savetxt(tmp_path / "covariance.txt", [[4, 3], [3, 9]])
    text = "z,k [1/Mpc],delta2 [mK^2]\n8,0.1,10\n8,0.2,20\n"
    actual = load_text(text, covariance=tmp_path / "covariance.txt", window=[[0.5, 0.5], [0, 1]])
    assert actual.delta2_error.values == pytest.approx([2, 3])
    assert (actual.window.values @ actual.power.values / actual.power * actual.delta2).values == pytest.approx([15, 20])
    with pytest.raises(EorlabError, match="not symmetric and positive definite"):
        load_text(text, covariance=[[1, 2], [2, 1]])
    with pytest.raises(EorlabError, match=r"2 × 2 matrix.*\(3, 3\)"):
        load_text(text, covariance=np.eye(3))


def test_every_output_format_of_stats_gives_same_bands(run_cli, tmp_path):
    lightcone = eorlab.observe(eorlab.simulate(cells=24, side_mpc=120))
    eorlab.save(lightcone, tmp_path / "observed.h5")
    expected = load_band_powers(eorlab.evolving_power(lightcone))
    assert len(set(expected.redshift.values)) == 2 and (expected.power_error > 0).all()
    for suffix in ("h5", "npz", "csv"):
        run_cli("stats", tmp_path / "observed.h5", "--out", tmp_path / f"s.{suffix}", "--only", "history,cps,eps")
        xr.testing.assert_allclose(load_band_powers(tmp_path / f"s.{suffix}"), expected)


def test_published_limits_match_abstracts():
    limits = eorlab.load_published_limits()
    for telescope, redshift, k, expected_mk in (
        ("HERA", 7.9, 0.34, 21.4),
        ("LOFAR", 9.1, 0.076, 54.3),
        ("MWA", 7, 0.21, 39.1),
    ):
        (index,) = np.flatnonzero(
            (limits.telescope == telescope) & (limits.redshift == redshift) & np.isclose(limits.k, k * H)
        )
        assert limits.delta2[index] ** 0.5 == pytest.approx(expected_mk, abs=0.05)
    assert limits.is_upper_limit.all()
    with pytest.raises(EorlabError, match="Choose from: HERA, LOFAR, MWA"):
        eorlab.load_published_limits("SKA")


@pytest.fixture(scope="module")
def recovery():
    observation = eorlab.observe(eorlab.simulate(cells=24, side_mpc=120))
    return eorlab.recover(observation, band_width_mhz=9, bins=5, spectra_only=True)


def test_recovery_has_the_cosmic_variance_of_its_volume(recovery):
    table = load_band_powers(recovery)
    depth_mpc = np.ptp(eorlab.Cosmology().distance([table.redshift_low[0], table.redshift_high[0]]))
    expected = 120**2 * depth_mpc * (table.k_high**3 - table.k_low**3) / (6 * np.pi**2)
    is_inside_grid = (table.k_low > 0.1) & (table.k_high < 0.6)
    assert is_inside_grid.any() and not table.is_noise_weighted
    np.testing.assert_allclose(table.modes[is_inside_grid], expected[is_inside_grid], rtol=0.3)


def test_recovery_gives_limits_for_undetected_bands_and_leakage(recovery):
    is_measured = recovery.k < recovery.k[2]
    edited = recovery.assign(band_detected=("band", [1, 0]), evolving_power=recovery.evolving_power.where(is_measured))
    table = load_band_powers(edited)
    is_first_band, is_low_k = table.redshift < table.redshift.mean(), table.k < recovery.k_low[2].item()
    np.testing.assert_array_equal(table.is_upper_limit, ~(is_first_band & is_low_k))
    assert (table.power[~is_low_k] > load_band_powers(recovery).power[~is_low_k]).all()


def test_spectrum_with_limits_and_no_mode_counts_loads(recovery):
    table = load_band_powers(split_spectra(recovery)["eps"].drop_vars("modes"))
    np.testing.assert_array_equal(table.power, load_band_powers(recovery).power)
    assert table.modes.isnull().all()
