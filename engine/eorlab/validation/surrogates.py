"""Gaussian twins: phase-randomised surrogates with the power spectrum of a lightcone."""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from eorlab.lightcone import Lightcone
from eorlab.version import __version__


def gaussian_twin(cone: Lightcone, seed: int | Sequence[int] = 0) -> Lightcone:
    """Randomise the Fourier phases of a lightcone, which preserves its power spectrum but not its bubbles.

    Parameters
    ----------
    cone
        Its Fourier amplitudes and the mean of each channel are preserved.
    seed
        The same seed gives the same phases.

    Returns
    -------
    Lightcone
        In mK on the same grid.

    Examples
    --------
    >>> cone = eorlab.simulate(cells=16)
    >>> twin = eorlab.gaussian_twin(cone, seed=1)
    >>> np.allclose(twin.brightness_temp.std(), cone.brightness_temp.std(), rtol=1e-4)
    True
    """
    cube = cone.trimmed.usable_values("A Gaussian twin")
    modes = fft.rfftn(cube, workers=-1)
    twin = fft.rfftn(np.random.default_rng(seed).standard_normal(cube.shape, np.float32), workers=-1)
    twin *= abs(modes) / np.maximum(abs(twin), np.finfo(np.float32).tiny)
    twin[0, 0] = modes[0, 0]
    return cone.replace(
        brightness_temp=cone.untrimmed(fft.irfftn(twin, cube.shape, workers=-1)),
        name=f"Gaussian twin of {cone.name}",
        metadata={"gaussian_twin": {"seed": seed, "target": cone.fingerprint, "eorlab_version": __version__}},
        notes=(),
    )
