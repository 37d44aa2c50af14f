"""Short runs that the tests of synthesis share."""

import eorlab

FAST_SETTINGS = {"threads": 1, "device": "cpu", "iterations": 10}


SMALL_SHAPE = (20, 16, 24)


def create_run(lightcone, **settings):
    return eorlab.Synthesis(lightcone, eorlab.SynthesisSettings(**FAST_SETTINGS | settings))


def synthesise_cube(lightcone, **settings):
    return eorlab.synthesise(lightcone, **FAST_SETTINGS | settings).brightness_temp
