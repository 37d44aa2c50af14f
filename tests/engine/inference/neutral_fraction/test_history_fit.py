import json
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import eorlab
from eorlab.inference.api import iter_inference
from eorlab.inference.forecast import compare_summaries
from eorlab.inference.neutral_fraction import cache
from eorlab.inference.neutral_fraction.cache import (
    PRETRAINED_DIRECTORY,
    format_file_name,
    get_cache_directory,
    load_cached_estimator,
)
from eorlab.inference.neutral_fraction.mocks import MockConfig
from eorlab.inference.neutral_fraction.pretrained import list_pretrained_estimators, load_pretrained_estimators
from eorlab.inference.neutral_fraction.source_prior import LOG_CMB_OVER_SPIN, MEAN_NEUTRAL_FRACTION, get_parent_indices
from eorlab.inference.npe.estimator_fit import subtract_resolution_bias
from eorlab.inference.npe.mixture import from_probit
from eorlab.inference.settings import InferSettings
from eorlab.inference.summaries.protocol import DEFAULT_STATISTIC
from eorlab.simulation.model import get_simulation_settings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def observed():
    return eorlab.observe(eorlab.demo())


def test_pretrained_estimators_are_complete_and_calibrated():
    expected = {format_file_name(*estimator) for estimator in list_pretrained_estimators()}
    assert {path.name for path in PRETRAINED_DIRECTORY.iterdir()} == expected
    comparison = compare_summaries(load_pretrained_estimators()).sel(quantity="mean x_HI")
    assert (abs(comparison.summary_coverage_68 - 68) <= 7).all()
    error = comparison.summary_error.sel(observation="1000 h")
    assert error.sel(summary=DEFAULT_STATISTIC) < 0.7 * error.sel(summary="power")


def test_simulate_observe_infer_pipeline_recovers_history_with_defaults(run_cli, tmp_path):
    assert run_cli("simulate", "--out", tmp_path / "cone.h5").code == 0
    assert run_cli("observe", tmp_path / "cone.h5", "--out", tmp_path / "seen.h5").code == 0
    result = json.loads(run_cli("infer", tmp_path / "seen.h5", "--json", "--out", tmp_path / "chain.h5").out)
    lightcone, history = eorlab.load(tmp_path / "cone.h5"), result["neutral_fraction"]
    assert result["diagnostics"]["converged"]
    assert result[MEAN_NEUTRAL_FRACTION]["median"] == pytest.approx(lightcone.neutral_fraction.mean(), abs=0.04)
    for name, truth in {"m_min": 12e8, "n_ion": 23.52, "r_mfp": 16.95}.items():
        assert result[name]["interval_95"][0] < truth < result[name]["interval_95"][1]
    loaded = eorlab.load_posterior(tmp_path / "chain.h5")
    assert history["redshift"] == loaded.redshift.values.tolist()
    np.testing.assert_allclose(history["median"], loaded.true_neutral_fraction, atol=0.07)
    assert np.mean(history["median"]) == pytest.approx(result[MEAN_NEUTRAL_FRACTION]["median"], abs=0.015)
    assert (np.diff(history["interval_95"]) > np.diff(history["interval_68"])).all()


def test_infer_on_demo_is_independent_of_recorded_truth(observed):
    posterior = eorlab.infer(observed, steps=300)
    assert posterior["median"].sel(parameter=MEAN_NEUTRAL_FRACTION) == pytest.approx(
        observed.neutral_fraction.mean(), abs=0.04
    )
    blind = eorlab.infer(observed.replace(metadata={"observation": observed.metadata["observation"]}), steps=300)
    xr.testing.assert_equal(blind.samples, posterior.samples)
    assert "true_neutral_fraction" not in blind


def test_chain_with_restricted_prior_can_be_extended(observed, tmp_path):
    options = {"fix": {"r_mfp": 16.95}, "prior": {"m_min": (5e8, 3e9)}, "walkers": 16}
    eorlab.infer(observed, steps=100, out=tmp_path / "chain.h5", **options)
    extended = eorlab.infer(observed, steps=200, out=tmp_path / "chain.h5", **options)
    xr.testing.assert_allclose(extended.samples, eorlab.infer(observed, steps=200, **options).samples)
    assert extended.parameter.values.tolist() == ["m_min", "n_ion", MEAN_NEUTRAL_FRACTION, LOG_CMB_OVER_SPIN]
    assert 5e8 <= extended.samples[..., 0].min() < extended.samples[..., 0].max() <= 3e9
    with pytest.raises(eorlab.EorlabError, match="Loosen `fix` and `prior`"):
        eorlab.infer(observed, steps=100, prior={MEAN_NEUTRAL_FRACTION: (0.97, 1)})


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda lightcone, observation: lightcone.replace(brightness_temp=lightcone.brightness_temp / 1000),
        lambda lightcone, observation: observation.replace(brightness_temp=observation.brightness_temp / 1000),
        lambda lightcone, observation: observation.replace(
            brightness_temp=eorlab.noise_cube(lightcone, eorlab.ObserveSettings(), 5)
        ),
        lambda lightcone, observation: lightcone.replace(
            brightness_temp=lightcone.brightness_temp
            + 1e3 * lightcone.brightness_temp[..., :1] * lightcone.redshifts**2.5
        ),
        lambda lightcone, observation: lightcone.replace(
            brightness_temp=np.random.default_rng(0).normal(0, 10, lightcone.shape)
        ),
        lambda lightcone, observation: observation.replace(metadata={}),
        lambda lightcone, observation: eorlab.Lightcone.from_box(lightcone.brightness_temp, 1.5, 20.0),
    ],
    ids=["in K", "observed, in K", "noise", "foregrounds", "white", "unrecorded noise", "cosmic dawn"],
)
def test_infer_rejects_lightcone_outside_model(observed, corrupt):
    with pytest.raises(eorlab.EorlabError, match="outside the model"):
        eorlab.infer(corrupt(eorlab.demo(), observed), steps=100)


def test_redshift_dependent_efficiency_matches_constant_efficiency_per_channel():
    settings = eorlab.SimulationSettings(cells=16, side_mpc=64, z_min=7, z_max=9)
    universe = eorlab.Universe(settings, seed=2)
    lightcone = universe.lightcone(settings, drift=3)
    for channel in (0, 40, -1):
        factor = ((1 + lightcone.redshifts[channel]) / (1 + np.median(lightcone.redshifts))) ** 3
        constant_history = universe.neutral_history(settings.replace(n_ion=settings.n_ion * factor))
        assert lightcone.neutral_fraction[channel] == pytest.approx(constant_history[channel], abs=1e-3)
    assert get_simulation_settings(lightcone) is None


def test_fine_mocks_use_native_cells_and_remove_known_bias(observed):
    config = MockConfig(observed)
    assert config.grid.fine_seeds > 0
    assert config.grid.fine_volume.cell_mpc == observed.cell_size_mpc < config.grid.volume.cell_mpc
    estimator, parents = load_cached_estimator(config, "power"), get_parent_indices(config.targets)
    centre, components = estimator.stored.centre.values, np.arange(6) % 2 + 1
    features = centre + 0.1 * estimator.stored.spread.values * np.random.default_rng(0).normal(size=(6, *centre.shape))

    def predict_means(estimator):
        return estimator.unpack_outputs(estimator.compute_outputs(features).mean(0))[1][np.arange(6), components]

    truths = predict_means(estimator) + np.outer(components - 1.5, [0.3, -0.2, 0, 0.1, -0.1])[:, parents]
    values = estimator.targets.from_unit_cube(from_probit(truths))
    corrected = subtract_resolution_bias(estimator, features, values, components, parents)
    np.testing.assert_allclose(predict_means(corrected), truths, atol=1e-4)


def test_mocks_resume_and_are_shared_by_the_observations_of_a_grid(tmp_path, monkeypatch):
    monkeypatch.setenv("EORLAB_CACHE", str(tmp_path))
    grid = {"cells": 18, "side_mpc": 108, "z_min": 6.8, "z_max": 7.1, "channels": 40, "even_in": "frequency"}
    lightcone = eorlab.simulate(**grid, n_ion=16, omega_m=0.28, seed=4)
    observation = eorlab.observe(lightcone, hours=1e5, resolution_arcmin=3, resolution_mhz=0.2).with_flags([0, 11, 12])
    settings = InferSettings(mocks=288, steps=200, assume_heated=True)
    assert [step.done for step in islice(iter_inference(observation, settings), 3)] == [0, 72, 144]
    steps = list(iter_inference(observation, settings))
    assert (steps[0].stage, steps[0].done) == ("Simulating mocks", 144)
    assert {step.stage for step in iter_inference(observation, settings)} == {"Sampling"}
    posterior = eorlab.infer(observation, **settings.as_dict()).sel(parameter=MEAN_NEUTRAL_FRACTION)
    assert posterior.interval_95[0] < posterior.truth < posterior.interval_95[1]
    assert np.ptp(posterior.interval_68.values) < 0.3
    assert posterior.attrs["heating"] == "assumed saturated"
    assert LOG_CMB_OVER_SPIN not in posterior
    next(get_cache_directory().glob("*power*.h5")).write_text("damaged")
    assert next(iter_inference(observation, settings)).stage == "Training"
    other_observation = eorlab.observe(lightcone, hours=3e4).with_flags([0, 1, 39])
    first_step = next(iter_inference(other_observation, settings))
    assert first_step.done == first_step.total == 288


def test_mocks_of_a_large_grid_are_equal_but_not_kept_and_old_grids_are_evicted(tmp_path, monkeypatch):
    lightcone = eorlab.simulate(cells=16, side_mpc=96, z_min=7, z_max=7.1)
    config = MockConfig(eorlab.observe(lightcone), mocks=24)
    monkeypatch.setenv("EORLAB_CACHE", str(tmp_path / "kept"))
    monkeypatch.setattr(cache, "MAX_TOTAL_BYTES", 0)
    (old_directory := get_cache_directory() / "old.skies").mkdir(parents=True)
    kept = eorlab.finish(cache.load_or_simulate_mocks(config, ["power"]))
    assert [path.name for path in get_cache_directory().glob("*.skies")] == [f"{config.grid.key}.skies"]
    assert not old_directory.exists()
    monkeypatch.setenv("EORLAB_CACHE", str(tmp_path / "discarded"))
    monkeypatch.setattr(cache, "MAX_GRID_BYTES", 0)
    xr.testing.assert_equal(eorlab.finish(cache.load_or_simulate_mocks(config, ["power"])), kept)
    assert [path.name for path in get_cache_directory().iterdir()] == [format_file_name(config, "mocks")]


@pytest.mark.parametrize("log_lx", [39, 40.5])
def test_infer_recovers_temperature_and_neutral_fraction_of_unsaturated_gas(log_lx, run_cli, tmp_path):
    eorlab.save(eorlab.observe(eorlab.simulate(log_lx=log_lx)), tmp_path / "seen.h5")
    result = json.loads(
        run_cli("infer", tmp_path / "seen.h5", "--json", "--steps", 100, "--out", tmp_path / "chain.h5").out
    )
    posterior = eorlab.load_posterior(tmp_path / "chain.h5")
    assert result["heating"] == posterior.attrs["heating"] == "marginalised"
    for name in (MEAN_NEUTRAL_FRACTION, LOG_CMB_OVER_SPIN):
        marginal = posterior.sel(parameter=name)
        assert result[name]["interval_95"][0] < marginal.truth < result[name]["interval_95"][1]
        assert np.ptp(result[name]["interval_68"]) < (marginal.prior_high - marginal.prior_low) / 2
    assert result["log_cmb_over_spin_history"]["redshift"] == posterior.true_log_cmb_over_spin.redshift.values.tolist()


def test_saturated_lightcone_gives_an_upper_limit_on_the_temperature_ratio(observed):
    low, high = eorlab.infer(observed, steps=100).interval_68.sel(parameter=LOG_CMB_OVER_SPIN)
    assert low < -1.5
    assert high < -0.5


def test_assume_heated_rejects_strong_absorption():
    with pytest.raises(eorlab.EorlabError, match="more than heated gas"):
        eorlab.infer(eorlab.demo().replace(brightness_temp=-9 * eorlab.demo().brightness_temp), assume_heated=True)


def test_stats_writes_one_labelled_row_per_lightcone_in_directory(run_cli, tmp_path):
    cube = 2 * np.random.default_rng(0).standard_normal((16, 16, 16))
    for name, values in {"a.h5": cube, "b.h5": np.tile(cube, (2, 2, 2))}.items():
        eorlab.save(eorlab.Lightcone.from_box(values, 2.0, 8.0), tmp_path / "cones" / name)
    for name in ("rows.csv", "rows.h5"):
        assert run_cli("stats", tmp_path / "cones", "--out", tmp_path / name, "--bins", 2).code == 0
    rows = pd.read_csv(tmp_path / "rows.csv", index_col="cone")
    assert list(rows.index) == ["a.h5", "b.h5"]
    np.testing.assert_allclose(rows.filter(like="power"), 4 * 8, rtol=0.25)
    np.testing.assert_allclose(*rows.filter(like="s1(").values, rtol=1e-3)
    np.testing.assert_allclose(eorlab.load_results(tmp_path / "rows.h5")["rows"].value, rows, rtol=1e-4, atol=1e-6)
