"""The suppression of excess power."""

import numpy as np
import torch
from scipy import ndimage

from eorlab.synthesis.fields.bands import Bands, compute_fluctuation_spectrum
from eorlab.synthesis.postprocessing import suppress_excess_power
from synthesis_fields import CPU


def test_suppress_excess_power_preserves_zero_cells():
    smooth = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(32, 32, 32)), 2, mode="wrap")
    smooth = torch.tensor(smooth / smooth.std(), dtype=torch.float32)
    noisy = smooth + 0.01 * torch.randn(smooth.shape, generator=torch.Generator().manual_seed(0))
    noisy[zero_mask := smooth.abs() < 0.001] = 0
    bands = Bands(smooth.shape, 1, CPU)
    cleaned = suppress_excess_power(noisy, bands, bands.compute_log_amplitudes(compute_fluctuation_spectrum(smooth)))
    assert cleaned[zero_mask].abs().max() == 0
    assert (cleaned - smooth).std() < 0.6 * (noisy - smooth).std()
