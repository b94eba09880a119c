"""Minimising many smooth functions at once, each by an L-BFGS of its own.

PyTorch's and SciPy's would take their sum as one function, which needs twice the evaluations.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_REMEMBERED_STEPS = 8
_ENOUGH_DECREASE = 1e-4  # of what the slope promises (Armijo's rule)
_SHRINKING = 0.3
_GROWTH = 2.0


class _Step(NamedTuple):
    """A `move` (P, n), and the gradient's `change` over it. `weight` (P, 1) is 0 to ignore it."""

    move: Tensor
    change: Tensor
    weight: Tensor


def minimised(
    cost: Callable[[Tensor], Tensor], start: Tensor, steps: int = 60, tolerance: float = 1e-8
) -> Tensor:
    """The values near `start` at which a smooth `cost` is lowest.

    `cost` may give a number for each index of the values' first axes, if those problems are
    independent. They are solved once the next steps promise less than `tolerance` on average.
    """

    @torch.enable_grad()
    def evaluate(values: Tensor) -> tuple[Tensor, Tensor]:
        point = values.detach().reshape(start.shape).requires_grad_()
        costs = cost(point)
        (gradients,) = torch.autograd.grad(costs.sum(), point)
        return costs.detach().reshape(-1, 1), gradients.reshape(costs.numel(), -1)

    costs, gradients = evaluate(start)
    values = start.detach().reshape(gradients.shape)
    history = deque[_Step](maxlen=_REMEMBERED_STEPS)
    scale = 1 / gradients.norm(dim=1, keepdim=True).clamp(min=1)
    length = torch.ones_like(scale)
    for _ in range(steps):
        move = length * _direction(gradients, history, scale)
        promise = -_dot(gradients, move)
        if not promise.mean() > tolerance:
            break
        new_costs, new_gradients = evaluate(values + move)
        is_taken = new_costs < costs - _ENOUGH_DECREASE * promise
        change = (new_gradients - gradients).where(is_taken, 0)
        curvature = _dot(move, change)
        is_convex = curvature > 1e-6 * promise.abs()
        history.append(_Step(move, change, curvature.reciprocal().where(is_convex, 0)))
        scale = torch.where(is_convex, curvature / _dot(change, change), scale)
        length = length * torch.where(is_taken, _GROWTH, _SHRINKING)
        length = length.where(~is_convex, 1)
        values = torch.where(is_taken, values + move, values)
        costs = new_costs.where(is_taken, costs)
        gradients = new_gradients.where(is_taken, gradients)
    return values.reshape(start.shape)


def _direction(gradients: Tensor, history: Sequence[_Step], scale: Tensor) -> Tensor:
    """Minus the gradient times the estimated inverse Hessian (Nocedal 1980)."""
    direction = -gradients
    amounts = []
    for step in reversed(history):
        amounts.append(step.weight * _dot(step.move, direction))
        direction.addcmul_(amounts[-1], step.change, value=-1)
    direction *= scale
    for step, amount in zip(history, reversed(amounts), strict=True):
        direction.addcmul_(amount - step.weight * _dot(step.change, direction), step.move)
    return direction


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
