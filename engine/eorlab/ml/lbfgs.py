"""L-BFGS with one loss and gradient evaluation per call, and an explicit state that can be checkpointed.

`torch.optim.LBFGS` completes its line search before it returns, and synchronises with the device for every scalar.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eorlab.errors import EorlabError

HISTORY_SIZE = 8
BACKTRACKING_FACTOR = 0.3
type LossFunction = Callable[[Tensor], dict[str, Tensor]]


@dataclass(frozen=True)
class CurvaturePair:
    """An accepted `step`, the `change` in the gradient over it, and `weight`, the reciprocal of their dot product."""

    step: Tensor
    change: Tensor
    weight: Tensor


@dataclass(frozen=True)
class LBFGSState:
    """The best `position` so far, the loss `terms` and `gradient` there, and the next trial `step`.

    `scale` and `pairs` (oldest first) define the approximation to the inverse Hessian.
    """

    position: Tensor
    terms: dict[str, float]
    gradient: Tensor
    step: Tensor
    scale: Tensor
    pairs: tuple[CurvaturePair, ...]


def initialise_lbfgs(position: Tensor, loss: LossFunction) -> LBFGSState:
    """Evaluate `loss` at the initial `position`, and return the initial state."""
    terms, total, gradient = _evaluate_loss(position, loss)
    if not math.isfinite(sum(terms.values())):
        raise EorlabError("The loss is not finite on this lightcone. Check it for extreme values.")
    scale = _divide_or_zero(
        total, _compute_dot_product(gradient, gradient)
    )  # Polyak step size for a minimum loss of zero
    return LBFGSState(position, terms, gradient, _compute_quasi_newton_step(gradient, scale, ()), scale, ())


def take_lbfgs_step(state: LBFGSState, loss: LossFunction, history_size: int = HISTORY_SIZE) -> LBFGSState:
    """Try `state.step`: accept it if `loss` decreases, or else shorten it. At most `history_size` pairs are stored."""
    trial_position = state.position + state.step
    terms, _, gradient = _evaluate_loss(trial_position, loss)
    if not sum(terms.values()) < sum(state.terms.values()):
        return replace(state, step=state.step * BACKTRACKING_FACTOR)
    gradient_change = gradient - state.gradient
    curvature = _compute_dot_product(state.step, gradient_change)
    # A pair with non-positive curvature gets zero weight, which excludes it without a branch on the host.
    pairs = (
        *state.pairs,
        CurvaturePair(state.step, gradient_change, _divide_or_zero(torch.ones_like(curvature), curvature)),
    )[-history_size:]
    scale = _divide_or_zero(curvature, _compute_dot_product(gradient_change, gradient_change))
    scale = torch.where(scale > 0, scale, 2 * state.scale)
    return LBFGSState(trial_position, terms, gradient, _compute_quasi_newton_step(gradient, scale, pairs), scale, pairs)


def reset_lbfgs_history(state: LBFGSState) -> LBFGSState:
    """Clear the history of `state` after the loss has changed. The next step is zero and re-evaluates the loss."""
    terms = dict.fromkeys(state.terms, math.inf)
    return replace(state, terms=terms, step=torch.zeros_like(state.step), pairs=())


def _evaluate_loss(position: Tensor, loss: LossFunction) -> tuple[dict[str, float], Tensor, Tensor]:
    """Return the terms of `loss` at `position`, their sum and its gradient, contiguous so that dots need no copy."""
    position = position.detach().requires_grad_()
    terms = loss(position)
    values = torch.stack(list(terms.values()))
    (gradient,) = torch.autograd.grad(values.sum(), position)
    host_values = values.tolist()  # the only device-to-host transfer
    return dict(zip(terms, host_values, strict=True)), values.detach().sum(), gradient.contiguous()


def _compute_quasi_newton_step(gradient: Tensor, scale: Tensor, pairs: tuple[CurvaturePair, ...]) -> Tensor:
    step, alphas = -gradient, []
    for pair in reversed(pairs):
        alphas.append(pair.weight * _compute_dot_product(pair.step, step))
        step.addcmul_(pair.change, -alphas[-1])
    step *= scale
    for pair, alpha in zip(pairs, reversed(alphas), strict=True):
        step.addcmul_(pair.step, alpha - pair.weight * _compute_dot_product(pair.change, step))
    return step


def _compute_dot_product(first: Tensor, second: Tensor) -> Tensor:
    return first.flatten() @ second.flatten()


def _divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 1e-35, numerator / denominator, 0)
