"""The training slides in memory: a weighted sample of each one's tiles, and of its outlines."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pgcidl.models.bag import Bag, project
from pgcidl.models.pgcidl.smoothing import GAIN, Smoother, grid_of, smoothed

_MOST_TILES, _FEWEST_TILES = 192, 16  # of a slide
_MOST_VALUES = 2**27


@dataclass(frozen=True)
class Sample:
    """Standardised `vectors` (S, D), the number of each one's slide (S,), and `weights` (S,).

    It is on the CPU. From outlines, it has each factor's share of each vector, `factors` (S, 3).
    """

    vectors: Tensor
    slides: Tensor
    weights: Tensor
    factors: Tensor | None = None

    def pooled(self, values: Tensor) -> Tensor:
        """Each slide's log of the weighted mean of exp(values): (S, ...) -> (B, ...)."""
        limit = math.log(torch.finfo(values.dtype).max) / 2
        weights = self.weights.view(-1, *[1] * (values.ndim - 1))
        odds = values.clamp(-limit, limit).exp() * weights
        totals = odds.new_zeros(int(self.slides[-1]) + 1, *values.shape[1:])
        return totals.index_add(0, self.slides, odds).log()

    def reweighted(self, weights: Tensor) -> Self:
        """The same vectors, with their weights multiplied by these and made to sum to 1."""
        product = self.weights * weights
        return replace(self, weights=product / product.sum().clamp(min=1e-12))


def tiles_per_slide(slides: int, values_per_tile: int) -> int:
    """How many tiles stand in for a slide, so that the sample and its scores fit in memory."""
    return max(_FEWEST_TILES, min(_MOST_TILES, _MOST_VALUES // (slides * values_per_tile)))


def sample_tiles(bags: Iterable[Bag], count: int, smooths: bool, rows: Tensor | None) -> Sample:
    """At most `count` tiles of each bag, whose weights sum to 1. With `smooths`, they are smoothed.

    It is priority sampling (Duffield, Lund and Thorup 2007). Half of a tile's priority is its
    share of the odds by any of the `rows` (R, D), so the tiles that decide a slide are kept.
    """
    vectors, weights = [], []
    for bag in bags:
        grid = grid_of(bag.cells, bag.stored.dtype) if smooths else None
        chosen, shares = _drawn(bag, count, grid, rows)
        if grid:
            neighbours, kernels = grid.kernels_of(chosen)
            around = replace(bag, stored=bag.stored[neighbours]).features
            vectors.append((kernels[:, None] @ around)[:, 0].cpu() / GAIN)
        else:
            vectors.append(replace(bag, stored=bag.stored[chosen]).features.cpu())
        weights.append(shares.cpu())
    slides = torch.repeat_interleave(torch.tensor([len(shares) for shares in weights]))
    return Sample(torch.cat(vectors), slides, torch.cat(weights))


def _drawn(
    bag: Bag, count: int, grid: Smoother | None, rows: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The chosen tiles' numbers, and the share of the slide that each stands for."""
    even = bag.stored.new_full((bag.tiles,), 1 / bag.tiles)
    if bag.tiles <= count:
        return torch.arange(bag.tiles, device=even.device), even
    importance = even
    if rows is not None:
        importance = even + smoothed(project([bag], rows.to(even)), grid).softmax(0).mean(1)
    luck = 1 - torch.rand(bag.tiles).to(even)
    priorities, ranked = (importance / luck).topk(count + 1)
    chosen = ranked[:-1]
    stands_for = (priorities[-1] / importance[chosen]).clamp(min=1)
    return chosen, stands_for / stands_for.sum()


def sample_outlines(bags: Iterable[Bag]) -> Sample | None:
    """The marked tissue. A slide's weights sum to the share of it that is marked."""
    vectors, slides, weights, factors = [], [], [], []
    for number, bag in enumerate(bags):
        if bag.outline and bag.outline.shares.any():
            shares = bag.outline.shares
            marked = shares.sum(1)
            stored = bag.outline.vectors.to(bag.stored)
            vectors.append(replace(bag, stored=stored).features.cpu())
            slides.append(torch.full((len(stored),), number))
            weights.append(marked / marked.sum() * bag.outline.tiles.sum(1).mean())
            factors.append(shares / marked[:, None])
    if not vectors:
        return None
    return Sample(*(torch.cat(parts) for parts in (vectors, slides, weights, factors)))
