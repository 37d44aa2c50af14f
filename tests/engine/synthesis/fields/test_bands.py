"""Bins in Fourier space."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eorlab.scattering.fourier import compute_half_spectrum, compute_power_terms
from eorlab.synthesis.fields.bands import Bands
from lightcones import create_white_noise
from synthesis_fields import CPU, shapes


@given(shapes, st.floats(0.3, 3))
def test_cylindrical_and_spherical_bins_sum_to_total_variance(shape, depth):
    cube = torch.tensor(create_white_noise(shape).brightness_temp)
    summed = Bands(shape, depth, CPU).sum_bins(compute_power_terms(compute_half_spectrum(cube)))
    assert summed.sum().item() == pytest.approx(2 * cube.square().mean().item(), rel=1e-4)
