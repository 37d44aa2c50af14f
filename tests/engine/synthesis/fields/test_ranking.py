"""Sorting within groups."""

import pytest
import torch

from eorlab.synthesis.fields.field import Field, Slabs
from eorlab.synthesis.fields.ranking import sort_indices_by_group
from synthesis_fields import CPU


@pytest.mark.parametrize("cells", [10, 100])  # PyTorch's sort algorithm depends on the input size
def test_sort_indices_by_group_matches_stable_argsort(cells):
    values = torch.randn(4, cells, cells, generator=torch.Generator().manual_seed(0)).round(decimals=2)
    values[0, 0, :6] = torch.tensor([torch.inf, 0.0, -0.0, -torch.inf, 1e-40, -1e-40])
    assert torch.equal(sort_indices_by_group(values), values.flatten().argsort(stable=True))
    expected = torch.cat([slab.flatten().sort().values for slab in values.split([1, 3])])
    assert torch.equal(Field(values).sort_slabs(Slabs([1, 3], CPU)), expected)
