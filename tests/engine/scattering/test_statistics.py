"""Scattering statistics as summaries."""

import numpy as np
import torch

import eorlab


def test_scattering_module_matches_statistics_and_has_finite_gradient():
    lightcone = eorlab.demo()
    lightcone = eorlab.Lightcone.from_box(lightcone.brightness_temp[:24, :20, :16], 1.5, 8.0)
    scattering, expected = (
        eorlab.Scattering(lightcone.shape, lightcone.cell_sizes_mpc),
        eorlab.scattering_statistics(lightcone, "none"),
    )
    cubes = torch.tensor(
        np.array([lightcone.brightness_temp, np.zeros(lightcone.shape, np.float32)]), requires_grad=True
    )
    actual = scattering(cubes)
    names = np.array([label.partition("(")[0] for label in scattering.labels])
    assert actual.shape == (2, len(set(scattering.labels)))
    for name in ("c11", "c00", "c01_real", "c01_imag"):
        values = expected[name].values.ravel()
        np.testing.assert_allclose(actual[0, names == name].detach(), values[~np.isnan(values)], rtol=2e-3, atol=2e-3)
    actual.sum().backward()
    assert cubes.grad.isfinite().all()
    assert cubes.grad[0].any()


def test_fixed_k_range_makes_scattering_independent_of_box_size():
    cube = torch.tensor(eorlab.demo().brightness_temp[None, :16, :16, :16])
    small, large = (eorlab.Scattering((n, n, n), 2.0, scales=2, k_range=(0.4, 0.8)) for n in (16, 32))
    assert small.labels == large.labels
    torch.testing.assert_close(small(cube), large(cube.tile(2, 2, 2)), rtol=1e-3, atol=1e-3)
