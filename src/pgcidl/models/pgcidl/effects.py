"""Step 2: how much the prediction changes when a group is left out.

Each divergence takes log-probabilities, of the whole slide (C,) and without each group (K, C),
and returns (K,).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# Below this, float64 rounding would decide the weights.
_VANISHED = 1e-12


def leave_one_out_means(sums: Tensor, counts: Tensor) -> Tensor:
    """Mean of the bag without each group in turn: (K, D), (K,) -> (K, D)."""
    remaining = (counts.sum() - counts).clamp(min=1)
    return (sums.sum(0) - sums) / remaining[:, None]


def kullback_leibler(whole: Tensor, without: Tensor) -> Tensor:
    """The Kullback–Leibler divergence, Σ_c P (log P − log Q)."""
    return (whole.exp() * (whole - without)).sum(-1)


def jensen_shannon(whole: Tensor, without: Tensor) -> Tensor:
    """The Jensen–Shannon divergence: the mean of KL(P ‖ M) and KL(Q ‖ M), M = (P + Q) / 2."""
    middle = torch.logaddexp(whole, without) - math.log(2)
    return (kullback_leibler(whole, middle) + kullback_leibler(without, middle)) / 2


def hellinger(whole: Tensor, without: Tensor) -> Tensor:
    """The Hellinger distance, ‖√P − √Q‖ / √2."""
    return ((whole / 2).exp() - (without / 2).exp()).norm(dim=-1) / math.sqrt(2)


def cosine(whole: Tensor, without: Tensor) -> Tensor:
    """The cosine distance, as half the squared distance of unit vectors to avoid cancellation."""
    first, second = (functional.normalize(logs.exp(), dim=-1) for logs in (whole, without))
    return (first - second).square().sum(-1) / 2


DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "kl": kullback_leibler,
    "cosine": cosine,
    "hellinger": hellinger,
    "jensen-shannon": jensen_shannon,
}


def normalised(effects: Tensor, occupied: Tensor) -> Tensor:
    """The weights w_k = D_k / Σ D, (K,). If all effects vanish, occupied groups share equally."""
    effects = torch.where(effects.sum() > _VANISHED, effects, occupied.to(effects.dtype))
    return effects / effects.sum()


def by_falling_effect(effects: Tensor, occupied: Tensor) -> Tensor:
    """The groups in the order tumour, microenvironment, background, empty ones last: (K,)."""
    return effects.detach().masked_fill(~occupied, -1).argsort(descending=True, stable=True)
