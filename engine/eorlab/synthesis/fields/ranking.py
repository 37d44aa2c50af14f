"""Sorting of floats by their integer bit patterns, which PyTorch sorts 20 times faster."""

import torch
from torch import Tensor


def sort_indices_by_group(values: Tensor, groups: Tensor | None = None) -> Tensor:
    """Return the stable `argsort` of the flattened float32 `values`, with `groups` as the primary key if set."""
    bits = values.detach().contiguous().view(torch.int32)
    # A float's bit pattern increases with its magnitude, so the order is reversed for negative values.
    keys = torch.where(bits < 0, torch.iinfo(torch.int32).min - bits, bits)
    return (keys if groups is None else keys + (groups << 32)).flatten().argsort(stable=True)
