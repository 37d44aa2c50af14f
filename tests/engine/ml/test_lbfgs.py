"""L-BFGS."""

import numpy as np
import torch

from eorlab.ml.lbfgs import initialise_lbfgs, take_lbfgs_step


def test_lbfgs_minimises_rosenbrock_function():
    def compute_loss(position):
        return {"floor": (1 - position[0]) ** 2, "walls": 100 * (position[1] - position[0] ** 2) ** 2}

    lbfgs = initialise_lbfgs(torch.tensor([-1.2, 1.0], dtype=torch.float64), compute_loss)
    for _ in range(200):
        lbfgs = take_lbfgs_step(lbfgs, compute_loss)
    np.testing.assert_allclose(lbfgs.position, 1, atol=1e-5)
