"""Step 1 of `pgcidl-v1`: dividing tiles into tumour, microenvironment and background by score.

A score is a tile's evidence, in standard deviations of the tiles of slides without that lesion.
"""

import math

import torch
from torch import Tensor

TUMOUR_FLOOR = 3.0  # about 1 normal tile in 700 scores higher
RAISED = 1.28  # 1 in 10
FALSE_SHARE = 0.35
_TAIL_QUANTILE, _TAIL_DEVIATIONS = 0.99, 2.326


def normal_range(evidence: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and spread of normal tiles (N,), fitted to the upper tail, where the cuts fall."""
    centre = evidence.median()
    tail = evidence.kthvalue(max(1, round(_TAIL_QUANTILE * len(evidence)))).values
    return centre, (tail - centre) / _TAIL_DEVIATIONS


@torch.no_grad()
def factors_of(scores: Tensor, *, smoothed: bool) -> Tensor:
    """Each tile's index into tumour, microenvironment, background: (N,) -> (N,)."""
    falling = scores.double().sort(descending=True).values
    floor = TUMOUR_FLOOR if smoothed else min(TUMOUR_FLOOR, crowd_floor(falling))
    tumour = scores.double() >= max(floor, anchored_two_means(falling))
    return torch.where(tumour, 0, torch.where(scores > RAISED, 1, 2))


def anchored_two_means(falling: Tensor) -> float:
    """The tumour threshold by exact 2-means of sorted scores: halfway between the two centres.

    The lower centre is capped at `TUMOUR_FLOOR`, so a slide that is all tumour stays in one group.
    """
    if len(falling) < 2:
        return -math.inf
    sums, above = falling.cumsum(0)[:-1], _ranks(falling)[:-1]
    below = len(falling) - above
    upper, lower = sums / above, (falling.sum() - sums) / below
    best = (above * below * (upper - lower).square()).argmax()
    return float(upper[best] + lower[best].clamp(max=TUMOUR_FLOOR)) / 2


def crowd_floor(falling: Tensor) -> float:
    """Lower the tumour threshold on a slide with many raised tiles, though none is extreme.

    It is the lowest score s above `RAISED` at which normal tissue would explain at most
    `FALSE_SHARE` of the n tiles that reach it: N Φ(−s) + 1 ≤ `FALSE_SHARE` · n. If there is none it
    is infinite. It does not hold after smoothing, because one lesion then raises all its
    neighbours.
    """
    expected = torch.special.ndtr(-falling) * len(falling) + 1
    crowded = (expected <= FALSE_SHARE * _ranks(falling)) & (falling > RAISED)
    return float(falling.masked_fill(~crowded, torch.inf).min())


def _ranks(values: Tensor) -> Tensor:
    return torch.arange(1, len(values) + 1, dtype=values.dtype, device=values.device)
