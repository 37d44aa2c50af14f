"""Train an ensemble of posterior networks in PyTorch."""

from collections.abc import Callable, Generator

import numpy as np
import torch
from torch.nn import functional

from eorlab.inference.npe.gaussian_network import (
    build_slope_mask,
    compute_innovations,
    evaluate_network,
    get_layer_shapes,
    split_components,
    unpack_gaussian,
)
from eorlab.ml.muon import MUON_STEP_RMS, Muon, initialise_moments
from eorlab.ml.training import EarlyStopping, compute_rate_factor, iter_training_steps
from eorlab.runtime.steps import Progress

BATCH_SIZE = 96
VALIDATION_INTERVAL = 50  # optimiser steps
LEARNING_RATE = 1.5e-2
WARM_UP_FRACTION = 0.05
MAX_GRADIENT_NORM = 5.0
# The weight decay is inversely proportional to the number of mocks, within these limits.
WEIGHT_DECAY_MOCKS = 150
WEIGHT_DECAY_RANGE = 0.03, 0.3
JOINT_LOSS_WEIGHT = 0.2  # relative to the marginal loss

Layers = dict[str, torch.Tensor]


def train_posterior_networks(
    inputs: np.ndarray,
    targets: np.ndarray,
    components: np.ndarray,
    parameter_count: int,
    validation_mask: np.ndarray,
    steps: int,
    seed: int,
    projections: np.ndarray | None,
) -> Generator[Progress, None, dict[str, np.ndarray]]:
    """Minimise the negative log-likelihood of `targets`, and return each member's layers at its best validation loss.

    Each mock trains the weights of all Gaussians, and the mean and covariance of that in `components`.
    `validation_mask` is over (member, mock). `projections`, over (member, input, component), compress `inputs` for
    each member and are folded into its first layer.
    """
    x, y, slope_mask = (
        torch.tensor(array).float() for array in (inputs, targets, build_slope_mask(targets.shape[1], parameter_count))
    )
    labels, component_count = torch.tensor(components), int(components.max()) + 1
    # The derived targets together have the weight of one parameter.
    target_weights = torch.where(
        torch.arange(y.shape[1]) < parameter_count, 1, 1 / max(1, y.shape[1] - parameter_count)
    )

    def compute_losses(layers: Layers, rows: torch.Tensor) -> torch.Tensor:
        projected = (
            x[rows] if projections is None else torch.einsum("mrsi,mic->mrsc", x[rows], torch.from_numpy(projections))
        )
        gaussians, logits = split_components(evaluate_network(layers, projected, functional.silu), component_count)
        outputs = gaussians.take_along_dim(labels[rows][..., None, None], 2)[:, :, 0]
        label_loss = functional.cross_entropy(logits.mT, labels[rows], reduction="none")
        means, log_scales, slopes = unpack_gaussian(outputs, slope_mask)
        marginal_loss = _compute_student_t_loss(y[rows] - means, outputs[..., 2 * y.shape[1] : 3 * y.shape[1]])
        # Detach the means, or the optimiser would degrade them to tighten the correlation between two targets.
        joint_loss = _compute_student_t_loss(compute_innovations(y[rows] - means.detach(), slopes), log_scales)
        return ((marginal_loss + JOINT_LOSS_WEIGHT * joint_loss) @ target_weights + label_loss).mean(1)

    shapes = get_layer_shapes(
        inputs.shape[1],
        (inputs if projections is None else projections).shape[2],
        targets.shape[1],
        parameter_count,
        component_count,
    )
    layers = yield from _minimise_loss(compute_losses, shapes, validation_mask, steps, seed)
    return layers if projections is None else layers | {"weights_1": projections @ layers["weights_1"]}


def _minimise_loss(
    compute_losses: Callable[[Layers, torch.Tensor], torch.Tensor],
    shapes: dict[str, tuple[int, int]],
    validation_mask: np.ndarray,
    steps: int,
    seed: int,
) -> Generator[Progress, None, dict[str, np.ndarray]]:
    rng, member_count, layers = torch.Generator().manual_seed(seed), len(validation_mask), {}
    for name, shape in shapes.items():
        scale = 0.0 if name.startswith("biases") else shape[0] ** -0.5 if name[-1].isdigit() else 0.01
        layers[name] = (scale * torch.randn(member_count, *shape, generator=rng)).requires_grad_()
    held_out = torch.tensor(validation_mask)
    validation_rows = torch.tensor(
        np.array([np.resize(np.flatnonzero(tensor), int(held_out.sum(1).max())) for tensor in held_out])
    )
    batches = torch.multinomial((~held_out).float(), steps * BATCH_SIZE, True, generator=rng).split(BATCH_SIZE, 1)
    weight_decay = float(np.clip(WEIGHT_DECAY_MOCKS / validation_mask.shape[1], *WEIGHT_DECAY_RANGE))
    rates = {
        name: LEARNING_RATE * MUON_STEP_RMS * max(shape) ** 0.5
        for name, shape in shapes.items()
        if name.startswith("weights")
    }
    muon, moments = Muon(rates, LEARNING_RATE, LEARNING_RATE * weight_decay), initialise_moments(layers)

    def take_step(index: int) -> torch.Tensor:
        losses = compute_losses(layers, batches[index])
        gradients = torch.autograd.grad(losses.sum(), list(layers.values()))
        scale = (MAX_GRADIENT_NORM / torch.nn.utils.get_total_norm(gradients)).clip(max=1)
        rate_factor = compute_rate_factor(index, steps, WARM_UP_FRACTION * steps)
        muon.update_weights(layers, moments, (scale * gradient for gradient in gradients), index, rate_factor)
        return losses

    early_stopping = EarlyStopping(layers, lambda: compute_losses(layers, validation_rows))
    yield from iter_training_steps(take_step, steps, VALIDATION_INTERVAL, early_stopping)
    return {name: tensor.numpy() for name, tensor in early_stopping.best_weights.items()}


def _compute_student_t_loss(residuals: torch.Tensor, log_scales: torch.Tensor) -> torch.Tensor:
    """Return the Student-t negative log-likelihood of `residuals`, which limits the influence of outliers."""
    return 5.5 * ((residuals * (-log_scales).exp()).square() / 10).log1p() + log_scales
