import numpy as np
import pytest
from scipy import signal

import eorlab
from eorlab import EorlabError, Lightcone
from lightcones import create_white_noise, load_demo_cutout, parse_suggested_range

pytestmark = pytest.mark.slow


def fill_channels(lightcone, channels, value=0.0):
    cube = lightcone.brightness_temp.copy()
    cube[..., channels] = value
    return lightcone.replace(brightness_temp=cube)


def sample_flagged_channels(lightcone, seed):
    return np.random.default_rng(seed).choice(lightcone.shape[2], round(lightcone.shape[2] / 20), replace=False)


@pytest.mark.parametrize("value", [np.nan, 0.0, 7.0])
@pytest.mark.parametrize("create_lightcone", [load_demo_cutout, create_white_noise])
def test_nan_and_constant_channels_are_flagged(create_lightcone, value):
    lightcone = fill_channels(create_lightcone(), [0, 9, 10, 31], value)
    assert np.flatnonzero(lightcone.flagged).tolist() == [0, 9, 10, 31]
    assert lightcone.fault is None
    assert "4 flagged channels, all NaN or empty: channels 0, 9–10, 31" in lightcone.flag_summary


def test_fully_ionised_channels_are_not_flagged():
    lightcone = eorlab.simulate(cells=32, z_min=5, z_max=9)
    cube = lightcone.brightness_temp
    assert (~cube.any((0, 1))).sum() > 10
    for values in (cube, cube + 5, cube - cube.mean((0, 1))):
        assert not lightcone.replace(brightness_temp=values, metadata={}).flagged.any()
    assert not lightcone.flagged.any()
    assert not eorlab.observe(lightcone, noise=False).flagged.any()
    assert np.flatnonzero(fill_channels(lightcone, [-20]).flagged).tolist() == [lightcone.shape[2] - 20]
    assert np.flatnonzero(fill_channels(eorlab.observe(lightcone), [2]).flagged).tolist() == [2]


def test_fully_ionised_channels_of_small_grid_are_not_flagged():
    """On an 8 × 8 sky, the last few neutral cells are over 3% of a channel."""
    cube = np.zeros((64, 21), np.float32)
    for channel, cells in enumerate([0, 0, 0, 0, 4, 6, 6, 5, 0, 0, 0, 2, 10, 10, 5, 11, 17, 19, 21, 0, 23]):
        cube[:cells, channel] = 20 + np.arange(cells)
    assert np.flatnonzero(Lightcone.from_box(cube.reshape(8, 8, -1), 3.0, 6.0).flagged).tolist() == [19]


@pytest.mark.parametrize("wedge", [None, eorlab.Wedge()])
def test_reported_bins_change_under_10_percent_with_5_percent_flagged(wedge):
    lightcone = eorlab.demo()
    unflagged = eorlab.Spectra(lightcone, wedge=wedge)
    for flags, min_reported_fraction in (
        (sample_flagged_channels(lightcone, 10), 0.8),
        (sample_flagged_channels(lightcone, 11), 0.8),
        (range(70, 78), 0.4),
    ):
        flagged = eorlab.Spectra(fill_channels(lightcone, flags), wedge=wedge)
        for name in ("evolving", "sliced", "whole"):
            actual, expected = getattr(flagged, name)(), getattr(unflagged, name)().power
            assert not (abs(actual.power.values / expected.values - 1) > 0.1).any()
            assert actual.power.count() >= min_reported_fraction * expected.count()
            masked_count = int(expected.count() - actual.power.count())
            assert actual.attrs.get("left_out", "0 ").startswith(f"{masked_count} ")


@pytest.mark.parametrize("wedge", [None, eorlab.Wedge(angle_deg=15)])
@pytest.mark.parametrize("estimator", ["direct", "least-squares"])
def test_white_noise_power_is_unbiased_with_many_flagged_channels(estimator, wedge):
    """With a wedge, each flag removes more modes, and flagging 20% of the channels would mask every bin."""
    flags = [0, 12, 21, 35, 50, 63] if wedge else [0, 1, 7, 12, 20, 21, 22, 23, 35, 44, 50, 51, 63]
    lightcone = create_white_noise((64, 64, 64)).with_flags(flags)
    spectra = eorlab.Spectra(lightcone, [0.6, 1.0, 1.6], estimator=estimator, wedge=wedge, redshift_bins=2)
    for spectrum in (spectra.evolving(), spectra.sliced(), spectra.whole()):
        # Without a wedge, over 25% of the nearer redshift bin is flagged, so it may be masked.
        np.testing.assert_allclose(spectrum.power.where(spectrum.power.notnull(), 8), 8, rtol=0.05)
        assert spectrum.power.count() >= (spectrum.power.size if wedge else 2)


def test_flag_error_matches_scatter_about_unflagged_spectrum():
    normalised_residuals = []
    for seed in range(12):
        lightcone = create_white_noise((16, 16, 48), seed)
        lightcone = lightcone.replace(brightness_temp=signal.lfilter([1], [1, -0.8], lightcone.brightness_temp))
        unflagged, flagged = (
            eorlab.evolving_power(candidate, 4) for candidate in (lightcone, lightcone.with_flags([9, 20, 37]))
        )
        normalised_residuals.append((flagged.power - unflagged.power) / flagged.flag_error)
    assert 0.6 < np.sqrt(np.nanmean(np.square(normalised_residuals))) < 1.3


def test_noise_is_not_subtracted_for_flagged_channels():
    lightcone = eorlab.simulate(seed=1, cells=64)
    observed = eorlab.observe(lightcone, seed=1)
    expected = eorlab.signal_spectra(eorlab.observe(lightcone, noise=False)).whole()
    for flagged in (fill_channels(observed, [5, 30, 31]), eorlab.observe(lightcone.with_flags([5, 30, 31]), seed=1)):
        assert np.flatnonzero(flagged.flagged).tolist() == [5, 30, 31]
        actual = eorlab.signal_spectra(flagged).whole()
        assert (
            abs(actual.power.values - expected.power.values) < 3.5 * actual.power_error + 0.02 * expected.power.values
        ).all()


def test_results_are_nan_in_flagged_channels():
    lightcone = create_white_noise((16, 16, 64)).with_flags(range(16, 26))
    spectra = eorlab.Spectra(lightcone, redshift_bins=4)
    assert spectra.sliced().power.isnull().all("k").values.tolist() == [False, True, False, False]
    np.testing.assert_array_equal(spectra.maps().power.isnull().all(("ell", "frequency_2")), lightcone.flagged)
    np.testing.assert_array_equal(eorlab.history(lightcone).mean_temperature.isnull(), lightcone.flagged)
    with pytest.raises(EorlabError, match="half of the channels flagged"):
        eorlab.Spectra(lightcone.with_flags(range(40)))


def test_per_channel_statistics_use_only_unflagged_channels():
    lightcone, unflagged = load_demo_cutout(), np.arange(40) % 5 > 0
    subset = Lightcone(
        lightcone.brightness_temp[..., unflagged], lightcone.cell_size_mpc, lightcone.redshifts[unflagged]
    )
    np.testing.assert_allclose(
        eorlab.histogram(fill_channels(lightcone, ~unflagged)).density, eorlab.histogram(subset).density
    )
    np.testing.assert_allclose(
        eorlab.planar_power(fill_channels(lightcone, ~unflagged)).power, eorlab.planar_power(subset).power, 1e-5
    )


@pytest.mark.parametrize(
    "analysis",
    [
        eorlab.spherical_power,
        eorlab.cylindrical_power,
        eorlab.bispectrum,
        eorlab.bubble_sizes,
        eorlab.minkowski_functionals,
        eorlab.scattering_statistics,
        eorlab.synthesise,
        eorlab.gaussian_twin,
        lambda lightcone: eorlab.planar_power(lightcone, "xz"),
        lambda lightcone: eorlab.observe(lightcone, wedge_deg=90),
        lambda lightcone: eorlab.observe(lightcone, resolution_mhz=1),
    ],
)
def test_interior_flags_raise_error_with_longest_unflagged_range(analysis):
    lightcone = fill_channels(load_demo_cutout(), [4, 30])
    with pytest.raises(EorlabError, match=r"channels 4, 30 .* needs every channel") as error_info:
        analysis(lightcone)
    assert "`fill`" not in str(error_info.value)
    cropped = lightcone.between(*parse_suggested_range(error_info.value))
    np.testing.assert_array_equal(cropped.redshifts, lightcone.redshifts[5:30])


def test_flagged_channels_at_band_edges_are_trimmed():
    inner = load_demo_cutout().between(*load_demo_cutout().redshifts[[1, -3]])
    lightcone = fill_channels(load_demo_cutout(), [0, -2, -1])
    for analysis in (
        eorlab.spherical_power,
        eorlab.bispectrum,
        eorlab.bubble_sizes,
        eorlab.minkowski_functionals,
        eorlab.scattering_statistics,
    ):
        assert analysis(lightcone).equals(analysis(inner))
    actual, expected = (eorlab.synthesise(candidate, preset="paper", iterations=5) for candidate in (lightcone, inner))
    np.testing.assert_array_equal(actual.flagged, lightcone.flagged)
    np.testing.assert_array_equal(actual.trimmed.brightness_temp, expected.brightness_temp)


def test_measured_spectrum_rejects_flagged_channels():
    with pytest.raises(EorlabError, match=r"1 flagged channel.*without gaps"):
        eorlab.measured_spectrum(fill_channels(eorlab.simulate(seed=1), [40]))


def test_masked_sky_error_suggests_crop_not_fill():
    cube = create_white_noise().brightness_temp.copy()
    cube[:8] = np.nan
    validation_error = Lightcone.from_box(cube, 2.0, 8.0).fault
    assert "`crop`" in validation_error
    assert "--fill" not in validation_error


def test_stats_command_handles_flags_with_or_without_fill(run_cli, tmp_path):
    lightcone = load_demo_cutout((32, 32, 64)).with_flags([9, 30, 31])
    eorlab.save(lightcone, tmp_path / "cone.h5")
    for options in ((), ("--fill", 0)):
        result = run_cli("stats", tmp_path / "cone.h5", "--out", tmp_path / "out.h5", "--overwrite", *options)
        assert "3 flagged channels" in result.err
        assert "Left out minkowski" in result.err
        saved = eorlab.load_results(tmp_path / "out.h5")
        np.testing.assert_allclose(saved["eps"].power, eorlab.evolving_power(lightcone).power)
        np.testing.assert_allclose(saved["power_3d"].power, eorlab.Spectra(lightcone).whole().power)
