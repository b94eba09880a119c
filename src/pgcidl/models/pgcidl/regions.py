"""Dividing a slide into regions of tumour, microenvironment and background.

It needs no gradients, so the regions are found with NumPy.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgcidl.models.pgcidl.smoothing import Smoother

TUMOUR, MICROENVIRONMENT, BACKGROUND = range(3)
# A blurred step has its edge at half its height, and a lesion's mean is about 3/4 of its peak.
EDGE_HEIGHT = 0.375
Indices = NDArray[np.int64]


def tumour_edge(peak: Tensor, normal: Tensor, height: Tensor | float) -> Tensor:
    """The score that lies the share `height` of the way from `normal` tissue's up to the `peak`."""
    return torch.minimum(peak, normal + height * (peak - normal))


def grown(seeds: Tensor, allowed: Tensor, grid: Smoother | None) -> Tensor:
    """The `allowed` tiles that a path of such tiles joins to an allowed seed: (N,) -> (N,).

    Without a grid, all tiles touch.
    """
    seeds = seeds & allowed
    if grid is None or not seeds.any():
        return allowed & seeds.any()
    is_allowed = allowed.cpu().numpy()
    tiles = np.flatnonzero(is_allowed)
    touching = grid.touching().cpu().numpy()[tiles]
    starts, sides = np.nonzero(is_allowed[touching])
    ends = (is_allowed.cumsum() - 1)[touching[starts, sides]]
    region = _regions(len(tiles), starts, ends)
    is_joined = np.zeros_like(is_allowed)
    is_joined[tiles] = np.isin(region, region[seeds.cpu().numpy()[tiles]])
    return torch.from_numpy(is_joined).to(allowed.device)


def beside(tumour: Tensor, grid: Smoother | None) -> Tensor:
    """The other tiles within two of the tumour: (N,) -> (N,). Without a grid, all are."""
    is_near = grid(tumour[:, None].float())[:, 0] > 0 if grid else tumour.any()
    return is_near & ~tumour


def factors_of(tumour: Tensor, microenvironment: Tensor) -> Tensor:
    """Each tile's index into `FACTORS`. A tile that is in both masks is tumour."""
    return torch.where(tumour, TUMOUR, torch.where(microenvironment, MICROENVIRONMENT, BACKGROUND))


def _regions(count: int, starts: Indices, ends: Indices) -> Indices:
    """Number a graph's connected parts, each by its lowest node."""
    region = np.arange(count)
    while True:
        is_apart = region[starts] != region[ends]
        if not is_apart.any():
            return region
        starts = starts[is_apart]
        ends = ends[is_apart]
        low, high = np.sort([region[starts], region[ends]], 0)
        np.minimum.at(region, high, low)
        while (region != region[region]).any():
            region = region[region]
