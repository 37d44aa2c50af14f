"""Mass assignment: the density field that results from displacing the cells of a grid."""

import numpy as np

# The number of cells per chunk, sized to fit in the CPU cache.
CHUNK_CELLS = 2**14


def deposit_mass(displacements: list[np.ndarray]) -> np.ndarray:
    """Return the density, with mean 1, after moving a periodic box's cells by `displacements`, in cells per axis.

    Each cell is 3 × 3 × 3 particles with cloud-in-cell assignment. One particle per cell would imprint the lattice on
    the density as spurious small-scale power.
    """
    shape = displacements[0].shape
    # Particles that leave the box go into a margin, which is wrapped afterwards, so no index needs a modulo.
    margin = int(max(max(displacement.max(), -displacement.min()) for displacement in displacements) + 0.5) + 2
    padded = np.zeros([cell_count + 2 * margin for cell_count in shape], np.float32)
    flat, strides = padded.ravel(), [stride // padded.itemsize for stride in padded.strides]
    chunk_planes = max(1, CHUNK_CELLS // displacements[0][0].size)
    grid_indices = np.ix_(*(np.arange(cell_count) + margin - 1 for cell_count in (chunk_planes, *shape[1:])))
    corners = np.ravel_multi_index(grid_indices, (len(padded) + chunk_planes, *padded.shape[1:])).ravel()
    for start in range(0, shape[0], chunk_planes):
        chunk_offsets = [displacement[start : start + chunk_planes].ravel() for displacement in displacements]
        index, weights = corners[: len(chunk_offsets[0])] + start * strides[0], []
        for offset, stride in zip(chunk_offsets, strides, strict=True):
            integer_offset = np.rint(offset)
            index += integer_offset.astype(np.intp) * stride
            weights.append(
                list(zip((0, stride, 2 * stride), _compute_cic_weights(offset - integer_offset), strict=True))
            )
        for dx, wx in weights[0]:
            for dy, wy in weights[1]:
                sky_weight = wx * wy
                for dz, wz in weights[2]:
                    np.add.at(flat[dx + dy + dz :], index, sky_weight * wz)
    for axis, cell_count in enumerate(shape):
        padded = np.moveaxis(padded, axis, 0)
        for margin_index in (*range(margin), *range(margin + cell_count, cell_count + 2 * margin)):
            padded[(margin_index - margin) % cell_count + margin] += padded[margin_index]
        padded = np.moveaxis(padded[margin:-margin], 0, axis)
    return padded


def _compute_cic_weights(offset: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights of cells (−1, 0, +1) for three particles ⅓ cell apart, centred on `offset` in [−½, ½]."""
    outer_weight = (abs(offset - 1 / 3) + abs(offset) + abs(offset + 1 / 3)) / 3
    upper_weight = (outer_weight + offset) / 2
    return upper_weight - offset, 1 - outer_weight, upper_weight
