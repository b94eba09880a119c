"""Partial whitening, which damps the directions of most variance: stain and tissue type."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from pgcidl.models.bag import Bag

KNEE = 2.0  # directions with less variance than this keep their length; a feature has 1
_SAMPLED_TILES = 200


def sampled_tiles(bag: Bag) -> Tensor:
    """Enough of a slide's tiles for the metric, evenly spaced."""
    return replace(bag, stored=bag.stored[:: 1 + bag.tiles // _SAMPLED_TILES]).features


def second_moment(bags: Iterable[Tensor]) -> Tensor:
    """Σ (D, D) of standardised tiles (N, D), in float64."""
    products, count = torch.zeros((), dtype=torch.float64), 0
    for tiles in bags:
        products, count = products + (tiles.T @ tiles).double(), count + len(tiles)
    return products / count


def partial_whitening(moment: Tensor) -> Tensor:
    """The matrix (I + Σ / knee)^-½, (D, D), from the tiles' second `moment` Σ.

    Lesions vary less than stain and tissue type, so they stand out more. Full whitening would
    enlarge the faint directions, which a few slides cannot pin down.
    """
    variances, axes = torch.linalg.eigh(moment)
    return (axes * (1 + variances / KNEE).rsqrt()) @ axes.T
