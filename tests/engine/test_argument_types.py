"""Accepted argument types: lists, paths, NumPy integers, quantities with units, and paths with ~."""

from pathlib import Path

import numpy as np
import pytest
from astropy import units

import eorlab
from eorlab.simulation.model import Universe
from eorlab.simulation.settings import ModelSettings
from lightcones import create_white_noise, load_demo_cutout

pytestmark = pytest.mark.slow


def test_load_accepts_list_for_crop(tmp_path):
    eorlab.save(create_white_noise((8, 8, 8)), tmp_path / "cone.h5")
    assert eorlab.load(tmp_path / "cone.h5", crop=[4, 6]).shape == (4, 6, 8)


def test_load_rejects_redshift_with_z_last(tmp_path):
    eorlab.save(create_white_noise((8, 8, 8)), tmp_path / "cone.h5")
    with pytest.raises(eorlab.EorlabError, match="two ways"):
        eorlab.load(tmp_path / "cone.h5", redshift=8, z_last=9)


def test_bins_accept_numpy_integers_and_ranges():
    lightcone = load_demo_cutout((16, 16, 16))
    for measure in (eorlab.bubble_sizes, eorlab.minkowski_functionals):
        assert measure(lightcone, np.int64(5)).equals(measure(lightcone, 5))
    assert eorlab.histogram(lightcone, range(0, 40, 5)).equals(eorlab.histogram(lightcone, np.arange(0, 40, 5)))


def test_depth_accepts_astropy_quantity():
    lightcone = eorlab.Lightcone.from_box(np.ones((4, 4, 4)), 2.0, 8.0, depth_mpc=3000 * units.kpc)
    assert lightcone.cell_sizes_mpc[2] == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize("suffix", ["h5", "fits"])
def test_custom_metadata_round_trips(suffix, tmp_path):
    lightcone = create_white_noise((8, 8, 8)).replace(metadata={"sky": "EoR0", "run": Path("runs/1")})
    eorlab.export(lightcone, tmp_path / f"cone.{suffix}")
    assert eorlab.load(tmp_path / f"cone.{suffix}").metadata["run"] == "runs/1"
    with pytest.raises(eorlab.EorlabError, match="A set cannot be recorded"):
        eorlab.save(lightcone.replace(metadata={"seeds": {1}}), tmp_path / "other.h5")


def test_overlay_accepts_single_lightcone():
    lightcone = load_demo_cutout((16, 16, 16))
    results = eorlab.validate(
        lightcone, [eorlab.gaussian_twin(lightcone)], overlay=eorlab.gaussian_twin(lightcone, 1), twins=0
    )
    assert results["histogram"].overlay.shape[0] == 1


def test_settings_str_includes_values():
    assert "hours=104" in str(eorlab.ObserveSettings(hours=104))


def test_infer_extends_chain_at_tilde_path_for_universe_lightcone(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lightcone = Universe(eorlab.simulate(), seed=1).lightcone(ModelSettings())
    first, second = (eorlab.infer(lightcone, statistic="eps", out="~/chain.h5", steps=steps) for steps in (20, 40))
    assert second.sizes["draw"] == 40
    np.testing.assert_allclose(second.samples.isel(draw=slice(20)), first.samples)
