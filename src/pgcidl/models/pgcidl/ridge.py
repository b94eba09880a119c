"""Ridge regression of one number under any loss, with the penalty left to cross-validation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pgcidl.models.minimising import minimised

# From almost none to one that leaves almost nothing, as multiples of the inputs' mean variance.
_PENALTIES = 3.0 ** torch.arange(-5, 6, dtype=torch.float64)


class Ridge(NamedTuple):
    weight: Tensor
    bias: Tensor
    penalty: Tensor


def fit_ridge(
    inputs: Tensor, labels: Tensor, folds: Tensor, losses: Callable[[Tensor, Tensor], Tensor]
) -> Ridge:
    """Minimise the mean loss of `inputs` (n, D), plus a penalty times half the squared weights.

    Each penalty is also tried without each of the `folds` (n,), all in one optimisation. The fits
    are averaged by their likelihood on the folds left out, which is steadier than taking the best.
    """
    centre = (inputs := inputs.double()).mean(0)
    left, sizes, axes = torch.linalg.svd(inputs - centre, full_matrices=False)
    variances, rotated = sizes.square() / len(inputs), left * sizes
    penalties = _PENALTIES.to(inputs.device) * variances.sum().clamp(min=1e-12) / inputs.shape[1]
    # In these units every direction has about the same curvature, so a few steps are enough.
    units = (variances + penalties[:, None, None]).rsqrt()
    copies = torch.arange(int(folds.max()) + 2, device=folds.device)  # the last learns from all
    learns, labels = (folds != copies[:, None]).double(), labels.double()
    shares = learns / learns.sum(1, keepdim=True).clamp(min=1)

    def all_losses(values: Tensor) -> Tensor:
        return losses(values[..., :1] + (values[..., 1:] * units) @ rotated.T, labels)

    def cost(values: Tensor) -> Tensor:
        lengths = (values[..., 1:] * units).square().sum(2)
        return (all_losses(values) * shares).sum(2) + penalties[:, None] * lengths / 2

    found = minimised(cost, inputs.new_zeros(len(penalties), len(copies), 1 + len(sizes)))
    credit = (-(all_losses(found) * (1 - learns)).sum((1, 2))).softmax(0)
    weight = credit @ (found[:, -1, 1:] * units[:, 0]) @ axes
    bias = credit @ found[:, -1, 0] - weight @ centre
    return Ridge(weight, bias, (credit @ penalties.log()).exp())
