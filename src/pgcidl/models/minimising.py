"""Fitting a handful of numbers."""

from collections.abc import Callable

import torch
from torch import Tensor


@torch.enable_grad()
def minimised(cost: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """The values near `start` at which a smooth `cost` is lowest."""
    values = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS(
        [values], max_iter=40, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        (total := cost(values)).backward()
        return total.detach()

    optimiser.step(evaluate)
    return values.detach()
