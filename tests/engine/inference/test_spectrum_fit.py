"""Fitting an emulator to the spectra of a lightcone."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import eorlab
from eorlab.inference.api import iter_inference
from eorlab.inference.emulator.emulator import Emulator, shipped_emulator
from eorlab.inference.emulator.measured_vector import measure_signal
from eorlab.inference.emulator.mlp import Network
from eorlab.inference.posterior.chain_summary import load_posterior
from eorlab.inference.posterior.importance import compute_weighted_quantiles, draw_importance_samples
from eorlab.inference.posterior.likelihood import Likelihood
from eorlab.inference.predictive import assign_model_spectrum, measured_spectrum, sample_predictive_spectra
from eorlab.inference.settings import InferSettings
from eorlab.inference.tables import format_posterior_table
from eorlab.runtime.steps import finish
from paths import TEST_DATA_DIRECTORY
from small_campaign import GRID, SUMMARY, get_campaign_directory, get_emulator_path

pytestmark = pytest.mark.slow


FIDUCIAL = {"m_min": 12e8, "n_ion": 23.52, "r_mfp": 16.95}


def infer_spectrum(*arguments, statistic="eps", **options):
    return eorlab.infer(*arguments, statistic=statistic, **options)


@pytest.fixture(scope="module")
def observed():
    return eorlab.observe(eorlab.simulate())


def test_simulate_observe_infer_pipeline_recovers_parameters_with_eps(run_cli, tmp_path):
    import arviz

    assert run_cli("simulate", "--out", tmp_path / "cone.h5").code == 0
    assert run_cli("observe", tmp_path / "cone.h5", "--out", tmp_path / "seen.h5").code == 0
    result = json.loads(
        run_cli("infer", tmp_path / "seen.h5", "--statistic", "eps", "--json", "--out", tmp_path / "chain.h5").out
    )
    assert result["diagnostics"]["converged"]
    assert result["diagnostics"]["good_fit"]
    chain = arviz.from_netcdf(tmp_path / "chain.h5")
    assert dict(chain.posterior.sizes) == {"chain": 48, "draw": 6000 - result["diagnostics"]["burn_in"]}
    assert chain.sample_stats.lp.shape == chain.posterior.n_ion.shape
    for name, truth in FIDUCIAL.items():
        estimate = result[name]
        assert (
            estimate["interval_95"][0]
            < estimate["interval_68"][0]
            < estimate["median"]
            < estimate["interval_68"][1]
            < estimate["interval_95"][1]
        )
        assert abs(estimate["median"] - truth) < 1.5 * np.ptp(estimate["interval_68"])
        assert float(chain.posterior[name].median()) == pytest.approx(estimate["median"])
    assert np.ptp(result["n_ion"]["interval_68"]) < 4


def test_importance_sampling_matches_mcmc_on_emulator_posterior(observed):
    posterior, emulator = infer_spectrum(observed, steps=3000), shipped_emulator()
    spectrum = measured_spectrum(observed)
    likelihood = Likelihood(
        emulator["eps"], emulator.setup.prior, spectrum.measured.values, spectrum.covariance.values, 300
    )
    actual = likelihood.prior.from_unit_cube(
        compute_weighted_quantiles(*draw_importance_samples(likelihood, np.random.default_rng(0), 4000), [0.16, 0.84])
    )
    assert (abs(actual.T - posterior.interval_68.values) < 0.07 * np.diff(posterior.interval_68)).all()
    assert assign_model_spectrum(spectrum, posterior.best_fit.values).chi2 == pytest.approx(posterior.chi2, rel=1e-3)
    inside, outside = ({"n_ion": limits} for limits in (tuple(posterior.interval_68.values[1]), (0, 1)))
    assert [len(sample_predictive_spectra(posterior, box, "eps")) for box in (inside, outside)] == [40, 0]


def test_unconverged_chain_is_saved_flagged_and_extendable(observed, tmp_path):
    output_path = tmp_path / "chain.h5"
    short = infer_spectrum(observed, walkers=16, steps=100, out=output_path)
    assert not short.converged
    assert short.steps_needed >= 500
    assert f"at least {short.steps_needed}" in short.warnings[0]
    xr.testing.assert_identical(load_posterior(output_path)[list(short)], short[list(short)])
    extended = infer_spectrum(observed, walkers=16, steps=300, out=output_path)
    xr.testing.assert_allclose(extended.samples, infer_spectrum(observed, walkers=16, steps=300).samples)
    assert not extended.samples.equals(infer_spectrum(observed, walkers=16, steps=300, seed=1).samples)
    for changes in ({"steps": 100}, {"steps": 400, "statistic": "cps"}):
        with pytest.raises(eorlab.EorlabError, match="already exists"):
            infer_spectrum(observed, walkers=16, out=output_path, **changes)
    assert load_posterior(output_path).sizes["draw"] == 300


def test_chain_checkpoint_from_earlier_version_resumes(observed, tmp_path, monkeypatch):
    settings, output_path = InferSettings(statistic="eps", walkers=16, steps=300), tmp_path / "chain.h5"
    with monkeypatch.context() as patch:
        patch.setattr("eorlab.provenance.__version__", "0.1.0")
        next(iter_inference(observed, settings, output_path=output_path))
    assert [step.done for step in iter_inference(observed, settings, output_path=output_path)] == [100, 200, 300]
    xr.testing.assert_allclose(
        load_posterior(output_path).samples, infer_spectrum(observed, walkers=16, steps=300).samples
    )


@pytest.mark.parametrize("fixed", [["r_mfp"], ["r_mfp", "m_min"]])
def test_fixed_parameters_are_reported_and_samples_stay_in_restricted_prior(run_cli, tmp_path, fixed):
    eorlab.save(eorlab.simulate(**GRID), tmp_path / "cone.h5")
    options = [part for name in fixed for part in ("--fix", f"{name}={FIDUCIAL[name]}")]
    options += [
        "--prior",
        "n_ion=22:24",
        "--steps",
        200,
        "--emulator",
        get_emulator_path(),
        "--out",
        tmp_path / "chain.h5",
    ]
    assert run_cli("infer", tmp_path / "cone.h5", *options).out.count("fixed") == len(fixed)
    posterior = load_posterior(tmp_path / "chain.h5")
    assert {*posterior.parameter.values} == FIDUCIAL.keys() - fixed
    assert json.loads(posterior.fixed) == {name: FIDUCIAL[name] for name in fixed}
    assert (abs(posterior.samples.sel(parameter="n_ion") - 23) <= 1).all()


def test_hours_observes_noise_free_lightcone_and_rejects_conflicting_value(observed):
    options = {"hours": 1000, "steps": 100}
    xr.testing.assert_allclose(infer_spectrum(eorlab.simulate(), **options), infer_spectrum(observed, **options))
    with pytest.raises(eorlab.EorlabError, match="observed for 1000 hours, not for 104"):
        infer_spectrum(observed, hours=104)


def test_measured_spectrum_supports_both_layouts_and_wedge_removal(observed):
    lightcone = eorlab.simulate()
    assert (
        measured_spectrum(eorlab.observe(lightcone, layout="AA4")).error[-2:] < measured_spectrum(observed).error[-2:]
    ).all()
    wedge_filtered = eorlab.observe(lightcone, wedge_deg=90)
    with pytest.raises(eorlab.EorlabError, match="`statistic='eps-wedge'`"):
        infer_spectrum(wedge_filtered)
    xr.testing.assert_allclose(
        *(measured_spectrum(observation, "eps-wedge").measured for observation in (wedge_filtered, observed)),
        rtol=0.01,
        atol=1,
    )


@pytest.mark.parametrize(
    ("changes", "error_pattern"),
    [
        ({"hours_per_day": 5}, None),
        ({"sensitivity": "SKAO", "hours": 30}, None),
        ({"layout": "AA4", "declination_deg": -45}, None),
        ({"wedge_deg": 30, "wedge_buffer_h_mpc": 0}, None),
        ({"declination_deg": 20}, "not like that of the emulator's arrays"),
        ({"hours_per_day": 1}, "not like that of the emulator's arrays"),
        ({"sensitivity": [[100, 0.1], [200, 10]]}, "not like that of the emulator's arrays"),
        ({"wedge_deg": 30, "wedge_buffer_h_mpc": 0.2}, "more than the emulator's wedge"),
    ],
)
def test_nondefault_observation_has_unit_reduced_chi2_or_is_rejected(changes, error_pattern):
    statistic, lightcone = "eps-wedge" if "wedge_deg" in changes else "eps", eorlab.simulate()
    if error_pattern:
        with pytest.raises(eorlab.EorlabError, match=error_pattern):
            infer_spectrum(eorlab.observe(lightcone, **changes), statistic=statistic)
        return
    spectra = [measured_spectrum(eorlab.observe(lightcone, seed=seed, **changes), statistic) for seed in range(4)]
    chi2 = np.mean([assign_model_spectrum(spectrum, list(FIDUCIAL.values())).chi2 for spectrum in spectra])
    assert chi2 / spectra[0].sizes["bin"] == pytest.approx(1, abs=0.35)


def test_campaign_supports_custom_track(tmp_path):
    track = {"declination_deg": 10, "hours_per_day": 2, "sensitivity": "SKAO"}
    source = eorlab.Simulations(eorlab.DesignSettings(**GRID, points=10, repeats=1, mock_seeds=10))
    config = finish(eorlab.run_campaign(tmp_path, source, eorlab.SummarySettings(**SUMMARY, **track), workers=0)).setup
    observation = eorlab.observe(eorlab.simulate(**GRID), hours=500, **track)
    assert measure_signal(observation, config).noise.level == pytest.approx(2)
    assert "SKAO" in config.sensitivity
    with pytest.raises(eorlab.EorlabError, match="not like that"):
        infer_spectrum(observation, Emulator.load(get_emulator_path()))


def test_posterior_records_sensitivity_model(observed):
    assert "The noise follows the analytic" in format_posterior_table(infer_spectrum(observed, steps=20))
    assert "SKAO" in infer_spectrum(eorlab.observe(eorlab.simulate(), sensitivity="SKAO"), steps=20).sensitivity
    assert "sensitivity" not in infer_spectrum(eorlab.simulate(), steps=20).attrs


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda lightcone: lightcone.replace(brightness_temp=2 * lightcone.brightness_temp),
        lambda lightcone: lightcone.replace(brightness_temp=np.zeros(lightcone.shape)),
        lambda lightcone: lightcone.replace(brightness_temp=np.random.default_rng(0).normal(0, 10, lightcone.shape)),
        lambda lightcone: eorlab.observe(lightcone).replace(metadata={}),
        lambda lightcone: eorlab.simulate(m_min=1e8, n_ion=8),
        lambda lightcone: lightcone.replace(brightness_temp=lightcone.brightness_temp / 1000),
    ],
    ids=["too bright", "constant", "white noise", "unrecorded noise", "outside the prior", "in K"],
)
def test_spectrum_fit_outside_model_raises_and_writes_no_output(run_cli, tmp_path, corrupt):
    lightcone = corrupt(eorlab.simulate())
    with pytest.raises(eorlab.EorlabError, match="No model fits"):
        infer_spectrum(lightcone)
    eorlab.save(lightcone, tmp_path / "cone.h5")
    result = run_cli("infer", tmp_path / "cone.h5", "--statistic", "eps", "--json", "--out", tmp_path / "chain.h5")
    assert (result.code, result.out) == (1, "")
    assert "No model fits" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["cone.h5"]


def test_fit_is_rejected_only_if_prior_excludes_truth():
    lightcone = eorlab.simulate()
    with pytest.raises(eorlab.EorlabError, match="Loosen `fix` and `prior`"):
        infer_spectrum(lightcone, fix={"m_min": 12e8}, prior={"n_ion": (17, 18)})
    assert infer_spectrum(lightcone, fix={"m_min": 12e8}, prior={"n_ion": (23, 24)}, steps=100).p_value > 0.01


def test_warnings_are_list_in_new_saved_and_version_1_posteriors(observed, tmp_path):
    posterior = infer_spectrum(observed, walkers=16, steps=20)
    eorlab.save_posterior(posterior, tmp_path / "chain.h5")
    for candidate in (
        posterior,
        *map(eorlab.load_posterior, (tmp_path / "chain.h5", TEST_DATA_DIRECTORY / "chain-1.h5")),
    ):
        assert any(
            warning.startswith("The chain has not converged in 20 steps") for warning in candidate.attrs["warnings"]
        )
    xr.testing.assert_identical(
        eorlab.load_posterior(tmp_path / "chain.h5")[list(posterior)], posterior[list(posterior)]
    )


def test_output_path_equal_to_input_is_rejected(run_cli, tmp_path):
    lightcone, emulator = tmp_path / "cone.h5", shutil.copy(get_emulator_path(), tmp_path / "emulator.h5")
    campaign = shutil.copytree(get_campaign_directory(), tmp_path / "campaign")
    eorlab.save(eorlab.simulate(**GRID), lightcone)
    for *arguments, output_path in (
        ("infer", lightcone, "--emulator", emulator, lightcone),
        ("infer", lightcone, "--emulator", emulator, emulator),
        ("forecast", "--emulator", emulator, emulator),
        ("train", campaign, campaign / "campaign.h5"),
    ):
        before = output_path.read_bytes()
        assert "is an input" in run_cli(*arguments, "--out", output_path, "--overwrite").err
        assert output_path.read_bytes() == before


@pytest.mark.parametrize(
    ("create_lightcone", "options", "message"),
    [
        (
            lambda: eorlab.simulate(**GRID | {"side_mpc": 140}),
            {},
            "cells of 8.75 Mpc .* not 16 × 16 × 16 cells of 8.959",
        ),
        (lambda: eorlab.simulate(**GRID | {"z_min": 7.86, "z_max": 8.36}), {}, "from z = 7.87"),
        (lambda: eorlab.demo(), {"hours": 10}, "Train one for this grid"),
        (lambda: eorlab.observe(eorlab.simulate(**GRID), resolution_arcmin=3), {}, "was smoothed"),
        (lambda: eorlab.observe(eorlab.simulate(**GRID), layout="AA4"), {}, "not like that of the emulator's arrays"),
        (None, {"fix": FIDUCIAL}, "Every parameter is fixed"),
        (None, {"fix": {"zeta": 1}}, "no parameter 'zeta'"),
        (None, {"fix": {"n_ion": float("nan")}}, "only from 16.21 to 30.21"),
        (None, {"prior": {"n_ion": (10, 20)}}, "only from 16.21 to 30.21, not 10 to 20"),
        (None, {"walkers": 6}, "at least 8"),
        (None, {"hours": 0}, "`hours` must be a number above 0"),
        (None, {"statistic": "eps-wedge"}, "has no eps-wedge"),
    ],
)
def test_spectrum_fit_rejects_unsupported_lightcone_or_options(create_lightcone, options, message):
    with pytest.raises(eorlab.EorlabError, match=message):
        infer_spectrum(
            create_lightcone() if create_lightcone else eorlab.simulate(**GRID),
            Emulator.load(get_emulator_path()),
            **options,
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fit_tolerates_emulator_overflow_far_from_data(monkeypatch):
    lightcone, original_call = eorlab.simulate(), Network.__call__

    def call_with_overflow(network, unit_coordinates):
        return np.where(
            np.asarray(unit_coordinates).min(-1, keepdims=True) > 0.75, np.inf, original_call(network, unit_coordinates)
        )

    expected = infer_spectrum(lightcone, walkers=16, steps=10).best_fit
    monkeypatch.setattr(Network, "__call__", call_with_overflow)
    pretrained = eorlab.shipped_emulator()
    uncached = replace(pretrained, statistics={"eps": replace(pretrained["eps"])})
    posterior = infer_spectrum(lightcone, uncached, walkers=16, steps=10)
    assert np.isfinite(posterior.samples).all()
    np.testing.assert_allclose(posterior.best_fit, expected, 0.3)
