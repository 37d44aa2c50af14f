"""The order in which cells are sampled."""

import numpy as np
import torch
from hypothesis import given

from eorlab.synthesis.autoregressive.lattice import PARITY_CLASSES, Lattice, iter_sampling_passes
from eorlab.synthesis.autoregressive.training_data import sample_conditioning_jitter
from eorlab.synthesis.target import Target
from lightcones import create_white_noise
from synthesis_fields import CPU, DEFAULT_SETTINGS, shapes


@given(shapes)
def test_sampling_passes_cover_every_cell_exactly_once(shape):
    lattice = Lattice(Target(create_white_noise(shape), DEFAULT_SETTINGS, CPU))
    visits = lattice.add_margin(torch.zeros(lattice.shape))
    for sampling_pass in iter_sampling_passes():
        visits[lattice.get_pass_indices(sampling_pass)] += 1
    assert (lattice.strip_margin(visits) == 1).all()
    assert visits.sum() == np.prod(shape)


def test_training_context_equals_sampling_context():
    lattice = Lattice(Target(create_white_noise((48, 48, 48)), DEFAULT_SETTINGS, CPU))
    sampled, complete = (lattice.add_margin(torch.full(lattice.shape, fill_value)) for fill_value in (0.0, 16.0))
    conditioning = torch.zeros(2, len(sampled))
    for sampling_pass in iter_sampling_passes():
        cells = torch.tensor(lattice.get_pass_indices(sampling_pass))[None, :50]
        parity_classes, phase = (
            slice(sampling_pass.parity_class, sampling_pass.parity_class + 1),
            torch.tensor([sampling_pass.phase]),
        )
        jitter = sample_conditioning_jitter(np.random.default_rng(0), cells, sampling_pass.spacing)
        sampling_features, training_features = (
            lattice.build_context(
                encoded, conditioning, cells, sampling_pass.spacing, parity_classes, phase, jitter
            ).features
            for encoded in (sampled, complete)
        )
        assert torch.equal(sampling_features, training_features), sampling_pass
        sampled[lattice.get_pass_indices(sampling_pass)] = 16.0
        lattice.wrap_margins(sampled, sampling_pass.spacing)
    assert sampling_pass.parity_class == len(PARITY_CLASSES) - 1
