"""Settings and scores that the tests of recovery share."""

import eorlab
from eorlab.recovery.scores import compute_correlation

OBSERVATION_SETTINGS = eorlab.ObserveSettings()


def compute_map_correlation(result, lightcone):
    return compute_correlation(result.signal.values, lightcone.brightness_temp - lightcone.brightness_temp.mean((0, 1)))
