"""Muon (Jordan et al. 2024) for weight matrices and Adam for other weights, with a state that can be checkpointed.

`torch.optim.Muon` does not accept batched matrices, and computes in bfloat16, which is slow on most processors.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

# Coefficients of the odd quintic whose iteration brings every singular value close to 1.
LINEAR_COEFFICIENT = 3.4445
CUBIC_COEFFICIENT = -4.775
QUINTIC_COEFFICIENT = 2.0315
ORTHOGONALISATION_ITERATIONS = 4
# One minus the decay rate of each moving average.
MUON_MOMENTUM_WEIGHT = 0.05
ADAM_MOMENTUM_WEIGHT = 0.1
ADAM_VARIANCE_WEIGHT = 0.02
# The RMS of a typical Adam update. Muon's rate is Adam's times this, times the root of a matrix's longer side.
MUON_STEP_RMS = 0.2


def initialise_moments(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the optimiser's state: zero first and second moments for each of `weights`, stacked on a first axis."""
    return {name: values.new_zeros(2, *values.shape) for name, values in weights.items()}


@dataclass(frozen=True)
class Muon:
    """The base rates of the optimiser.

    `matrix_rates` has the learning rate of each weight that Muon updates, by name; all others use Adam at `adam_rate`.
    `weight_decay` is the fraction by which a step shrinks each matrix.
    """

    matrix_rates: Mapping[str, float]
    adam_rate: float
    weight_decay: float

    @torch.no_grad()
    def update_weights(
        self,
        weights: Mapping[str, Tensor],
        moments: Mapping[str, Tensor],
        gradients: Iterable[Tensor],
        step_index: int,
        rate_factor: float,
    ) -> None:
        """Update in place `moments` and their `weights`, at `rate_factor` times the base rates.

        `gradients` are in the order of `moments`. Matrices are orthogonalised in the dtype of their gradient.
        """
        for (name, (first_moment, second_moment)), gradient in zip(moments.items(), gradients, strict=True):
            weight, float_gradient = weights[name], gradient.float()
            if name in self.matrix_rates:
                first_moment.lerp_(float_gradient, MUON_MOMENTUM_WEIGHT)
                nesterov = first_moment.lerp(float_gradient, MUON_MOMENTUM_WEIGHT).to(gradient.dtype)
                direction = orthogonalise_matrices(nesterov.reshape(-1, *weight.shape[-2:])).reshape(weight.shape)
                weight.mul_(1 - rate_factor * self.weight_decay)
                weight.sub_(direction, alpha=rate_factor * self.matrix_rates[name])
            else:
                first_moment.lerp_(float_gradient, ADAM_MOMENTUM_WEIGHT)
                second_moment.lerp_(float_gradient.square(), ADAM_VARIANCE_WEIGHT)
                variance = second_moment / (1 - (1 - ADAM_VARIANCE_WEIGHT) ** (step_index + 1))
                weight.addcdiv_(first_moment, variance.sqrt_().add_(1e-8), value=-rate_factor * self.adam_rate)


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` (batch, row, column) towards 1, by Newton-Schulz iteration."""
    if matrices.shape[1] < matrices.shape[2]:
        return orthogonalise_matrices(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ORTHOGONALISATION_ITERATIONS):
        gram = matrices.mT @ matrices
        polynomial = torch.baddbmm(gram, gram, gram, beta=CUBIC_COEFFICIENT, alpha=QUINTIC_COEFFICIENT)
        matrices = torch.baddbmm(matrices, matrices, polynomial, beta=LINEAR_COEFFICIENT)
    return matrices
