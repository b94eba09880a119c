"""Minimising a smooth function by L-BFGS."""

from collections.abc import Callable

import torch
from torch import Tensor


@torch.enable_grad()
def minimised(cost: Callable[[Tensor], Tensor], start: Tensor, steps: int = 40) -> Tensor:
    """The values near `start` at which a smooth `cost` is lowest."""
    values = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS(
        [values], max_iter=steps, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        total = cost(values)
        total.backward()
        return total.detach()

    optimiser.step(evaluate)
    return values.detach()
