"""Step 1 of `pgcidl-v2`: dividing slides into regions of tumour, microenvironment and the rest.

It needs no gradients, so it uses NumPy.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgcidl.models.pgcidl.smoothing import Smoother

TUMOUR, MICROENVIRONMENT, BACKGROUND = range(3)
# A blurred step has its edge at half its height, and a lesion's mean is about 3/4 of its peak.
GROWTH = 0.375
_NOISE = 2.33  # a hundredth of normal tissue scores above this
Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]


def factors_of(
    scores: Tensor, levels: Tensor, margins: Tensor, grids: Sequence[Smoother | None]
) -> Tensor:
    """Each tile's factor (B, N), from `scores` (B, N, K) in which an absent tile has −∞.

    Tumour starts at the seeds, which reach the slide's `levels` (B, K), and grows over touching
    tiles down to `GROWTH` of the slide's peak, but not into noise. The microenvironment grows on
    over tiles with positive `margins` (B, N). Without a grid, all tiles touch, and there is none.
    """
    top = scores.amax(-1)
    edges = (GROWTH * top.amax(-1)).maximum(levels.amin(-1).clamp(max=_NOISE))
    high = (top >= edges[:, None]).cpu().numpy()
    seeds = high & (scores >= levels[:, None]).any(-1).cpu().numpy()
    goes_with = ((margins > 0) & (top > -torch.inf)).cpu().numpy()
    factors = np.where(high & seeds.any(1, keepdims=True), TUMOUR, BACKGROUND)
    for row in np.flatnonzero(seeds.any(1)).tolist():
        if grid := grids[row]:
            touching = grid.neighbours(touching=True).cpu().numpy()
            tumour = _grown(seeds[row], high[row], touching)
            around = _grown(tumour, tumour | goes_with[row], touching)
            factors[row] = np.select([tumour, around], [TUMOUR, MICROENVIRONMENT], BACKGROUND)
    return torch.from_numpy(factors).to(scores.device)


def near_and_far(tumour: Tensor, grid: Smoother) -> tuple[Tensor, Tensor]:
    """The tiles two away from the tumour, and those over six away: (N,) -> (N,), (N,).

    Tiles that touch it are in neither, because its edge is not known to a tile.
    """
    close = grid.neighbours(touching=False)
    within_two = tumour[close].any(1)
    touches = tumour | tumour[grid.neighbours(touching=True)].any(1)
    return within_two & ~touches, ~within_two[close].any(1)[close].any(1)


def _grown(seeds: Mask, allowed: Mask, touching: Indices) -> Mask:
    """The `allowed` tiles that a path of such tiles joins to a seed. Seeds must be allowed."""
    tiles = np.flatnonzero(allowed)
    starts, sides = np.nonzero(allowed[touching[tiles]])
    ends = (allowed.cumsum() - 1)[touching[tiles[starts], sides]]
    region, grown = _regions(len(tiles), starts, ends), np.zeros_like(seeds)
    grown[tiles] = np.isin(region, region[seeds[tiles]])
    return grown


def _regions(count: int, starts: Indices, ends: Indices) -> Indices:
    """Number a graph's connected parts, each by its lowest node."""
    region = np.arange(count)
    while (apart := region[starts] != region[ends]).any():
        starts, ends = starts[apart], ends[apart]
        low, high = np.sort([region[starts], region[ends]], 0)
        np.minimum.at(region, high, low)
        while (region != (further := region[region])).any():
            region = further
    return region
