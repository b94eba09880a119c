"""Step 1 of `pgcidl-v1`: dividing tiles into tumour, microenvironment and background by score.

A score is a tile's evidence, in standard deviations of the tiles of slides without that lesion.
Grouping takes a batch of slides (..., N), in which a tile that is absent scores −∞. It needs no
gradients, so it uses NumPy, which sorts faster and costs less for each call.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

TUMOUR_FLOOR = 3.0  # about 1 normal tile in 700 scores higher
RAISED = 1.28  # 1 in 10
FALSE_SHARE = 0.35
Scores = NDArray[np.float64]


def factors_of(scores: Tensor, *, smoothed: ArrayLike) -> Tensor:
    """Each tile's index into tumour, microenvironment, background. `smoothed` is for each slide."""
    values = scores.detach().cpu().numpy()
    falling, floor = np.sort(values)[..., ::-1].astype(np.float64), np.array(TUMOUR_FLOOR)
    if not np.all(smoothed):
        floor = np.where(smoothed, floor, np.minimum(floor, crowd_floor(falling)))
    threshold = np.maximum(floor, anchored_two_means(falling))
    factors = np.where(values >= threshold[..., None], 0, np.where(values > RAISED, 1, 2))
    return torch.from_numpy(factors).to(scores.device)


@np.errstate(all="ignore")  # a score that is not finite shows in the logits
def anchored_two_means(falling: Scores) -> Scores:
    """The tumour threshold by exact 2-means of sorted scores: halfway between the two centres.

    The lower centre is capped at `TUMOUR_FLOOR`, so a slide that is all tumour stays in one group.
    A single tile has the threshold −∞.
    """
    sums, above = np.where(falling == -np.inf, 0, falling).cumsum(-1), _ranks(falling)
    below = _tiles(falling) - above
    upper, lower = sums / above, (sums[..., -1:] - sums) / below
    best = np.where(below > 0, above * below * (upper - lower) ** 2, -1).argmax(-1)[..., None]
    upper, lower = (np.take_along_axis(centres, best, -1)[..., 0] for centres in (upper, lower))
    return np.where(below[..., 0] > 0, (upper + np.minimum(lower, TUMOUR_FLOOR)) / 2, -np.inf)


def crowd_floor(falling: Scores) -> Scores:
    """Lower the tumour threshold on a slide with many raised tiles, though none is extreme.

    It is the lowest score s above `RAISED` at which normal tissue would explain at most
    `FALSE_SHARE` of the n tiles that reach it: N Φ(−s) + 1 ≤ `FALSE_SHARE` · n. If there is none it
    is infinite. It does not hold after smoothing, because one lesion then raises all its
    neighbours.
    """
    tiles, raised = _tiles(falling), falling[..., : (falling > RAISED).sum(-1).max()]
    expected = torch.special.ndtr(torch.from_numpy(-raised)).numpy() * tiles + 1
    crowded = (expected <= FALSE_SHARE * _ranks(raised)) & (raised > RAISED)
    return raised.min(-1, where=crowded, initial=np.inf)


def _ranks(scores: Scores) -> Scores:
    return np.arange(1.0, scores.shape[-1] + 1)


def _tiles(scores: Scores) -> NDArray[np.int64]:
    return (scores != -np.inf).sum(-1, keepdims=True)
