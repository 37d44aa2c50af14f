import numpy as np
import pytest
import xarray as xr

import eorlab
from eorlab_dashboard import Lab
from lightcones import load_demo_cutout

pytestmark = pytest.mark.slow


@pytest.fixture
def lab():
    return Lab(load_demo_cutout((16, 16, 48)).replace(cell_size_mpc=5.0))


def test_recovery_renders_all_figures_and_generated_code_reproduces_power(lab):
    lab.telescope.foregrounds, lab.hours = True, 10000.0
    result = lab.recovery.run()["found"]
    assert result.foregrounds and not [
        figure for figure in lab.recovery.figures.values() if isinstance(figure.content, str | None)
    ]
    exec(lab.recovery.code(), variables := {"cone": lab.cone})
    np.testing.assert_allclose(variables["found"].power, result.power)


def test_lightcone_with_noise_cube_is_treated_as_data(lab, tmp_path):
    noise = eorlab.noise_cube(lab.cone, eorlab.ObserveSettings(), 1)
    eorlab.save(lab.cone.replace(brightness_temp=noise, metadata={}), tmp_path / "noise.h5")
    lab.cone = eorlab.observe(lab.cone).replace(metadata={})
    lab.recovery.use("noise", tmp_path / "noise.h5")
    assert lab.recovery.run()["found"].noise_from == "a noise cube"
    null_tests = lab.recovery.figures["null_tests"].content
    np.testing.assert_allclose(null_tests["Deviation (σ)"], lab.recovery.found.null_test_sigmas, atol=0.051)
    assert "not known" in lab.recovery.figures["true_sky"].content


def test_inference_uses_second_split_without_adding_noise(tmp_path):
    sky = eorlab.simulate(cells=18, side_mpc=108, z_min=6.8, z_max=7.1, channels=40, n_ion=16, seed=4)
    even, odd = (eorlab.observe(sky, seed=seed, hours=1e4).replace(metadata={}) for seed in range(2))
    eorlab.save(odd, tmp_path / "odd.h5")
    lab = Lab(even)
    lab.recovery.use("other_half", tmp_path / "odd.h5")
    tab = lab.inference
    tab.param.update(mocks=192, steps=100, statistic="power")
    tab.start()
    posterior = tab.run()["posteriors"]["power"].sel(parameter="mean_neutral_fraction")
    assert tab.observed is even and "other_half='odd.h5'" in tab.code()
    assert posterior.interval_95[0] < sky.neutral_fraction.mean() < posterior.interval_95[1]

    tab.steps = 2000  # a view stores only values in the selector's `objects`
    lab.save_workspace(tmp_path / "work.zip")
    lab.close()
    reopened = Lab()
    reopened.open_workspace(tmp_path / "work.zip")
    reopened.inference.noise = False
    assert list(reopened.inference.run()["posteriors"]) == ["power"]
    reopened.workspace.delete(*reopened.state.get_results("ancillary cube"))
    assert not reopened.inference.run()["posteriors"]
    reopened.close()


def test_ancillary_cubes_use_load_settings_of_data_and_are_stored_per_lightcone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sky = eorlab.simulate(cells=18, side_mpc=108, z_min=6.8, z_max=7.1, channels=40, seed=4)
    for seed, name in enumerate(("even.npy", "odd.npy")):
        np.save(name, eorlab.observe(sky, seed=seed).brightness_temp)
    lab = Lab(workspace="stored")
    lab.lightcone.open("even.npy", cell_size=6.0, redshift=7.0, unit="mK", crop=(16, 16))
    lab.wait()
    data = lab.cone
    lab.recovery.use("other_half", tmp_path / "odd.npy")
    lab.cone = sky
    assert not lab.state.ancillary_cubes
    lab.cone = data
    assert Lab(data, workspace="stored").observation.ancillary_cubes["other_half"].name == "odd.npy"
    result = lab.recovery.run()["found"]
    exec(lab.recovery.code().replace(lab.state.code, "cone = data"), variables := {"data": data})
    assert result.noise_from == "two halves"
    np.testing.assert_allclose(variables["found"].power, result.power)
    lab.close()


def test_dirty_image_is_recovered_with_uploaded_psf_and_station_diameter(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    eorlab.save(eorlab.simulate(cells=36, side_mpc=144, z_max=7.8, n_ion=17), "sky.h5")
    options = "--weighting", "natural", "--station-diameter-m", 200, "--image-pixels", 24
    assert run_cli("observe", "sky.h5", "--out", "image.fits", *options).code == 0
    lab = Lab(eorlab.load("image.fits"))
    lab.recovery.station_diameter_m = 200
    for name in ("psf", "noise"):
        lab.recovery.use(name, f"image-{name}.fits")
    lab.recovery.use_airy_beam()
    expected = eorlab.recover("image.fits", noise="image-noise.fits", psf="image-psf.fits", primary_beam=200)
    np.testing.assert_allclose(lab.recovery.run()["found"].power, expected.power, rtol=1e-3)
    assert "primary_beam=200" in lab.recovery.code()
    lab.close()


@pytest.fixture
def small_previews(monkeypatch):
    monkeypatch.setattr("eorlab_dashboard.tabs.base.preview.PREVIEW_CELL_COUNT", 0)
    monkeypatch.setattr("eorlab_dashboard.tabs.base.preview.MIN_PREVIEW_CHANNELS", 16)


def test_large_observation_is_previewed_around_the_channel_and_then_recovered_whole(lab, small_previews):
    tab, previews = lab.recovery, []
    lab.hours, lab.channel = 9000.0, 30
    observation = eorlab.observe(lab.cone, hours=9000)

    def record_preview(event):
        if not previews and event.new is not None:
            previews.extend(
                [tab.get_caption("recovered_sky"), tab.plot_recovered_sky().dimension_values(2, flat=False)]
            )
            lab.channel = 2
            previews.append(tab.plot_recovered_sky())

    tab.param.watch(record_preview, "found")
    xr.testing.assert_allclose(tab.run()["found"], eorlab.recover(observation))
    caption, sky, placeholder = previews
    assert f"z = {lab.cone.redshifts[22]:.2f} to {lab.cone.redshifts[37]:.2f} only" in caption
    np.testing.assert_allclose(sky.T, eorlab.recover(observation.select_channels(slice(22, 38))).signal[..., 8])
    assert placeholder == "This appears when the whole lightcone is recovered."
    assert "only" not in tab.header and tab.comparison.ionised.shape == lab.cone.shape


def test_preview_that_has_too_few_channels_for_the_cleaning_is_skipped(lab, small_previews):
    lab.recovery.param.update(cleaning="pca", components=17)
    assert lab.recovery.run()["found"].signal.shape == lab.cone.shape
