import eorlab
from lab_helpers import assert_results_close


def test_simulation_sliders_replace_shared_lightcone(lab, lightcone):
    lab.lightcone.source = "simulate"
    fiducial = lab.cone
    lab.channel, lab.lightcone.n_ion = 10, 30.0
    assert lab.cone.brightness_temp.mean() < 0.8 * fiducial.brightness_temp.mean()
    assert lab.channel == 10
    assert_results_close(lab.cone, eorlab.simulate(n_ion=30.0))
    lab.lightcone.source = "file"
    assert lab.cone is lightcone


def test_more_x_rays_turn_absorption_into_emission(lab):
    lab.lightcone.param.update(spin_temperature=True, log_lx=38.0, source="simulate")
    cold_signal, cold_mean = lab.lightcone.run()["global_signal"], lab.cone.brightness_temp.mean()
    lab.lightcone.log_lx = 42.0
    assert cold_mean < 0 < lab.cone.brightness_temp.mean()
    exec(lab.lightcone.code(), variables := {})
    assert_results_close(lab.lightcone.run()["global_signal"], variables["global_signal"])
    assert cold_signal.brightness_temp.min() < variables["global_signal"].brightness_temp.min() < 0
