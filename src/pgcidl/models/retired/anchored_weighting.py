"""The retired models: each group's effect and weight, and the logits from them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.models.factors import FACTORS


@dataclass(frozen=True)
class WeightedGroups:
    """The three groups of each slide of a batch (...), and its K lesion classes' `logits`.

    `sizes`, `log_odds`, `weights` and `costs` are (..., 3). An empty group has the size 1 and the
    weight 0. A cost is what a group pays for weight beyond its share of the tiles.
    """

    sizes: Tensor
    log_odds: Tensor
    weights: Tensor
    costs: Tensor
    logits: Tensor


def weigh_groups(values: Tensor, factors: Tensor, present: Tensor, bias: Tensor) -> WeightedGroups:
    """Weigh by the evidence (..., N, K) of the tiles that are `present` (..., N), in float64."""
    values, bias = values.double(), bias.double()
    members = (functional.one_hot(factors, len(FACTORS)) * present[..., None]).double()
    counts = members.sum(-2)
    sizes, is_empty = counts.clamp(min=1), counts == 0
    means = members.mT @ values / sizes[..., None]  # scattering is not deterministic on a GPU
    log_shares = (sizes / counts.sum(-1, keepdim=True)).log()
    log_odds = (log_shares + (means + bias).logsumexp(-1)).masked_fill(is_empty, -torch.inf)
    log_weights = log_odds.log_softmax(-1)
    # Without this cost, noise would always win.
    weights, costs = log_weights.exp(), (log_weights - log_shares).masked_fill(is_empty, 0)
    logits = bias + (weights[..., None] * (means - costs[..., None])).sum(-2)
    return WeightedGroups(sizes, log_odds, weights, costs, logits)
