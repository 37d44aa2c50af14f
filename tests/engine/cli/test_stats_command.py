import json

import numpy as np
import pandas as pd
import pytest

import eorlab
from eorlab.analysis.all_statistics import STATISTIC_NAMES, measure_statistics
from lightcones import create_white_noise, load_demo_cutout

pytestmark = pytest.mark.slow


def test_stats_saves_every_statistic_with_units_and_settings(run_cli, tmp_path):
    lightcone = load_demo_cutout()
    eorlab.save(lightcone, tmp_path / "cone.h5")
    options = "--estimator", "least-squares", "--redshift-bins", 3, "--csv", tmp_path / "tables"
    assert run_cli("stats", tmp_path / "cone.h5", "--out", tmp_path / "out.h5", *options).code == 0
    saved = eorlab.load_results(tmp_path / "out.h5")
    assert {"maps", "cps", "sps", "eps", "eps_cylindrical", "power_3d", "histogram", "minkowski", "scattering"} < {
        *saved
    }
    expected = eorlab.evolving_power(lightcone, estimator="least-squares", redshift_bins=3)
    np.testing.assert_allclose(saved["eps"].power, expected.power)
    assert json.loads(saved["eps"].attrs["settings"])["estimator"] == "least-squares"
    for name in ("maps", "cps", "sps", "eps", "eps_cylindrical", "power_3d", "power_cylindrical", "power_xy"):
        assert all("units" in variable.attrs for variable in saved[name].variables.values())
    table = pd.read_csv(tmp_path / "tables" / "eps.csv")
    np.testing.assert_allclose(table["power [mK^2 Mpc^3]"], expected.power.values.ravel())
    assert "already exists" in run_cli("stats", tmp_path / "cone.h5", "--out", tmp_path / "out.h5").err


def test_stats_subtracts_noise_power_of_observation(run_cli, tmp_path):
    zero_lightcone = eorlab.Lightcone.from_box(np.zeros((32, 32, 64)), 8.0, 8.0)
    observed = eorlab.observe(zero_lightcone)
    eorlab.save(observed, tmp_path / "cone.h5")
    result = run_cli("stats", tmp_path / "cone.h5", "--out", tmp_path / "out.h5", "--only", "power_3d")
    assert "noise is subtracted" in result.err
    residual, noise = (
        eorlab.load_results(tmp_path / "out.h5")["power_3d"].power,
        eorlab.spherical_power(observed, subtract_noise=False).power,
    )
    assert (abs(residual[-4:].values) < 0.1 * noise[-4:].values).all()


def test_stats_skips_scattering_for_small_constant_cube(run_cli, tmp_path):
    eorlab.save(eorlab.Lightcone.from_box(np.full((12, 12, 12), 3.0), 2.0, 8.0), tmp_path / "cone.h5")
    result = run_cli("stats", tmp_path / "cone.h5", "--out", tmp_path / "out.h5")
    assert result.code == 0
    assert "Left out scattering" in result.err
    assert float(abs(eorlab.load_results(tmp_path / "out.h5")["eps"].power).max()) < 1e-9


@pytest.mark.parametrize(
    ("options", "message"), [((), "4 channels, too few"), (("--only", "eps3"), "no statistic 'eps3'")]
)
def test_stats_reports_invalid_input_and_writes_no_file(run_cli, tmp_path, options, message):
    eorlab.save(create_white_noise((16, 16, 4)), tmp_path / "cone.h5")
    result = run_cli("stats", tmp_path / "cone.h5", "--out", tmp_path / "out.h5", *options)
    assert result.code == 1
    assert message in result.err
    assert not (tmp_path / "out.h5").exists()


def test_stats_rejects_output_paths_that_collide_with_input_or_each_other(run_cli, tmp_path):
    eorlab.save(create_white_noise((16, 16, 16)), input_path := tmp_path / "cone.h5")
    original_bytes = input_path.read_bytes()
    assert "is an input" in run_cli("stats", input_path, "--out", input_path, "--overwrite").err
    assert (
        "written twice"
        in run_cli("stats", input_path, "--out", tmp_path / "t" / "eps.csv", "--csv", tmp_path / "t").err
    )
    assert input_path.read_bytes() == original_bytes
    assert list(tmp_path.iterdir()) == [input_path]


def test_statistic_names_match_result_keys():
    results, _ = eorlab.finish(measure_statistics(load_demo_cutout()))
    assert tuple(results) == STATISTIC_NAMES


def test_stats_saves_maps_of_long_lightcone_only_when_requested(run_cli, tmp_path):
    eorlab.save(create_white_noise((16, 16, 1000)), input_path := tmp_path / "cone.h5")
    assert "--only maps" in run_cli("stats", input_path, "--out", tmp_path / "out.h5").err
    assert (tmp_path / "out.h5").stat().st_size < 2e6
    assert run_cli("stats", input_path, "--out", tmp_path / "maps.h5", "--only", "maps").code == 0
    assert eorlab.load_results(tmp_path / "maps.h5")["maps"].power.shape[1:] == (1000, 1000)
