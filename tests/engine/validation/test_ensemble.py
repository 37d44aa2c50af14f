"""Adding realisations and overlays to a validation."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr

import eorlab
from eorlab.io.results import load_results
from eorlab.validation.ensemble import VALIDATION_FORMAT, Validation, validate
from eorlab.validation.surrogates import gaussian_twin
from lightcones import create_white_noise, load_demo_cutout
from paths import TEST_DATA_DIRECTORY

pytestmark = pytest.mark.slow


def test_incremental_add_matches_validating_directory(target, data_directory):
    validation = Validation(target)
    assert validation.results()["scorecard"].error.isnull().all()
    for file in sorted((data_directory / "out").glob("realisation*")):
        validation.add(eorlab.load(file))
    for name, result in validate(target, data_directory / "out", twins=0).items():
        xr.testing.assert_allclose(result, validation.results()[name])
        assert all("units" in result[key].attrs for key in result.data_vars if result[key].dtype.kind == "f")


def test_z_range_ignores_other_channels(target):
    corrupted = target.brightness_temp.copy()
    corrupted[..., 20:] = np.nan
    z_range = tuple(target.redshifts[[0, 19]])
    results = validate(target, [target.replace(brightness_temp=corrupted)], z_range=z_range, twins=0)
    assert results["mean_history"].sizes["redshift"] == 20
    assert results["scorecard"].error.sel(score="m2_xz") == 0


def test_overlay_accepts_any_grid_and_reports_exclusions(target):
    validation = Validation(target)
    other = eorlab.Lightcone.from_box(create_white_noise((24, 24, 30)).brightness_temp, 3.0, target.central_redshift)
    validation.add_overlay([other, eorlab.Lightcone.from_box(np.ones((8, 8, 8)), 2.0, 20.0, name="dawn")])
    spectrum = validation.results()["power_3d"].sel(taper="none").sel(k=0.8, method="nearest")
    assert spectrum.overlay.item() == pytest.approx(27 * float(spectrum.k) ** 3 / (2 * np.pi**2), rel=0.1)
    assert "Left out of the overlay: dawn spans" in validation.notes[0]


def test_realisation_on_different_grid_is_rejected(target):
    with pytest.raises(eorlab.EorlabError, match="16 × 16 × 40 cells"):
        Validation(target).add(load_demo_cutout((16, 16, 40)))


def create_realisation(original, seed=0):
    return gaussian_twin(original, seed).replace(metadata={"synthesis": {"target": original.fingerprint}}, name="made")


@pytest.mark.parametrize("channels", [None, (5, 25)], ids=["whole", "redshift range"])
def test_realisations_of_different_target_are_excluded(run_cli, target, tmp_path, channels):
    z_range = channels and tuple(target.redshifts[list(channels)] + 1e-4)
    matching, mismatched = (
        create_realisation(target),
        create_realisation(target.replace(brightness_temp=2 * target.brightness_temp)),
    )
    with pytest.warns(UserWarning, match="made is left out, because it was made from another lightcone"):
        results = validate(target, [mismatched, matching], z_range=z_range, twins=0)
    xr.testing.assert_equal(results["scorecard"], validate(target, [matching], z_range=z_range, twins=0)["scorecard"])
    for name, lightcone in {"target": target, "own": matching, "foreign": mismatched}.items():
        eorlab.save(lightcone, tmp_path / f"{name}.h5")
    options = "--twins", 0, *(("--z-range", *z_range) if z_range else ())
    assert run_cli("validate", tmp_path / "target.h5", tmp_path / "own.h5", *options).code == 0
    rejected = run_cli("validate", tmp_path / "target.h5", tmp_path / "foreign.h5", *options)
    assert (rejected.code, rejected.out) == (1, "")
    assert "made from another lightcone" in rejected.err


def test_realisations_validate_over_narrower_z_range(target):
    z = target.redshifts
    results = validate(target, [create_realisation(target.between(z[4], z[35]))], z_range=(z[10], z[30]), twins=0)
    assert results["histogram"].sizes["realisation"] == 1


def test_duplicate_realisation_is_counted_once(target):
    first, second = gaussian_twin(target, 1), gaussian_twin(target, 2)
    with pytest.warns(UserWarning, match="again holds the same cube"):
        repeated = validate(target, [first, second, first.replace(name="again")], twins=0)
    for name, result in validate(target, [first, second], twins=0).items():
        xr.testing.assert_identical(repeated[name], result)


def test_interior_flags_raise_error_suggesting_z_range(target):
    flagged = target.with_flags([30])
    for arguments in ((flagged, [target]), (target, [flagged])):
        with pytest.raises(eorlab.EorlabError, match="`z_range="):
            validate(*arguments)
    assert validate(flagged, [target], z_range=tuple(target.redshifts[[0, 29]]), twins=0)["scorecard"].passed.any()


@pytest.mark.parametrize("channels", [None, (0, 25)], ids=["whole", "redshift range"])
def test_empty_channel_at_band_edge_is_trimmed(target, channels):
    cube, z_range = target.brightness_temp.copy(), channels and tuple(target.redshifts[list(channels)])
    cube[..., 0] = 0
    with_empty_channel, trimmed = target.replace(brightness_temp=cube), target.between(*target.redshifts[[1, -1]])
    actual, expected = (
        validate(lightcone, [create_realisation(lightcone)], z_range=z_range, twins=1)
        for lightcone in (with_empty_channel, trimmed)
    )
    xr.testing.assert_equal(actual["scorecard"], expected["scorecard"])


def test_memory_does_not_grow_with_realisation_count(target):
    validation = Validation(target)
    validation.add(target)
    tracemalloc.start()
    for seed in range(4):
        validation.add(gaussian_twin(target, seed))
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 2 * target.brightness_temp.nbytes


def test_stored_validation_file_loads():
    stored = load_results(TEST_DATA_DIRECTORY / "validation-1.h5", VALIDATION_FORMAT)
    assert float(stored["scorecard"].error.sel(score="power_3d")) == pytest.approx(21, rel=1e-3)


def test_add_methods_measure_without_being_iterated(target):
    validation = eorlab.Validation(target, eorlab.ValidationSettings(twins=1))
    validation.add_all([eorlab.gaussian_twin(target)])
    validation.add_twins()
    assert [step.done for step in validation.add_overlay([target])] == [1]
    histogram = validation.results()["histogram"]
    assert (histogram.sizes["realisation"], histogram.sizes["other"]) == (1, 1)
    assert histogram.twin_mean.notnull().all()
