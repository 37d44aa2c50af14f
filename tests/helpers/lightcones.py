"""Small lightcones for tests."""

import ast
import re
import sys
from functools import cache
from pathlib import Path

import numpy as np

import eorlab
from eorlab.cosmology import Cosmology, compute_frequency, compute_redshift

EORLAB_EXECUTABLE = str(Path(sys.executable).with_name("eorlab"))
# Options for the fastest synthesis.
FAST_SYNTHESIS_OPTIONS = {"preset": "paper", "iterations": 5, "threads": 1}
_load_demo = cache(eorlab.demo)


def create_white_noise(shape=(32, 32, 32), seed=0, cell=2.0, depth=None):
    """Create white noise of variance 1 mK², so P = 8 mK² Mpc³ in cells of 2 Mpc."""
    return eorlab.Lightcone.from_box(np.random.default_rng(seed).normal(size=shape), cell, 8.0, depth_mpc=depth)


def load_demo_cutout(shape=(32, 32, 40)):
    """Crop the demo lightcone, which contains bubbles, to `shape`."""
    lightcone = _load_demo()
    nx, ny, channel_count = shape
    return lightcone.replace(
        brightness_temp=lightcone.brightness_temp[:nx, :ny, :channel_count],
        redshifts=lightcone.redshifts[:channel_count],
    )


def create_uniform_redshifts(quantity, channel_count):
    """Return `channel_count` redshifts from 6 to 12, uniform in `quantity`."""
    cosmology = Cosmology()
    return {
        "distance": cosmology.redshift_at(np.linspace(*cosmology.distance([6, 12]), channel_count)),
        "frequency": compute_redshift(np.linspace(*compute_frequency([6, 12]), channel_count)),
        "redshift": np.linspace(6, 12, channel_count),
    }[quantity]


def parse_suggested_range(error):
    """Return the redshift range that the message of `error` suggests."""
    return ast.literal_eval(re.search(r"`z_range=(.*?)`", str(error))[1])
