"""The training slides in memory: a weighted sample of each one's tiles, and of its outlines."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from pgcidl.models.bag import Bag, Outline, project
from pgcidl.models.pgcidl.smoothing import GAIN, Smoother, grid_of, smoothed

_MOST_TILES = 128  # of a slide
_FEWEST_TILES = 16
_MOST_VALUES = 2**27
_TILES_FOR_MOMENT = 2**15
_TILES_AT_ONCE = 2048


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
        return _Pooled.apply(values.flatten(1), self).unflatten(1, values.shape[1:])

    def by_slide(self, values: Tensor) -> Tensor:
        """Each slide's weighted sum: (S, C) -> (B, C)."""
        rows = torch.arange(len(values))
        weights = self.weights.to(values.dtype)
        return functional.embedding_bag(
            rows, values, self._starts, mode="sum", per_sample_weights=weights
        )

    def second_moment(self) -> Tensor:
        """Σ (D, D) of the tiles that the vectors stand for. A slide counts by its vectors."""
        step = 1 + len(self.vectors) // _TILES_FOR_MOMENT
        weights = (self.weights / self.evened().weights)[::step]
        vectors = self.vectors[::step].split(_TILES_AT_ONCE)
        shares = (weights / weights.sum()).split(_TILES_AT_ONCE)
        moment = weights.new_zeros(self.vectors.shape[1], self.vectors.shape[1])
        for part, share in zip(vectors, shares, strict=True):
            moment.addmm_(part.T * share, part)
        return moment

    def evened(self) -> Self:
        """The same vectors, with equal weights within a slide."""
        return replace(self, weights=1 / self.slides.bincount()[self.slides])

    @cached_property
    def _starts(self) -> Tensor:
        return torch.searchsorted(self.slides, torch.arange(int(self.slides[-1]) + 1))

    def reweighted(self, weights: Tensor) -> Self:
        """The same vectors, with their weights multiplied by these and made to sum to 1."""
        product = self.weights * weights
        return replace(self, weights=product / product.sum().clamp(min=1e-12))


class _Pooled(torch.autograd.Function):
    """`Sample.pooled`. Autograd's own gradient would take longer than the product before it."""

    @staticmethod
    def forward(context: Any, values: Tensor, sample: Sample) -> Tensor:
        limit = math.log(torch.finfo(values.dtype).max) / 2
        odds = values.clamp(-limit, limit).exp_()
        totals = sample.by_slide(odds)
        context.save_for_backward(odds, totals)
        context.sample = sample
        return totals.log()

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, None]:
        odds, totals = context.saved_tensors
        by_tile = (slopes / totals).index_select(0, context.sample.slides)
        return by_tile.mul_(odds).mul_(context.sample.weights[:, None].to(odds.dtype)), None


def tiles_per_slide(sizes: Sequence[int], values_per_tile: int) -> int:
    """The most tiles that stand in for a slide, so that the sample and its scores fit in memory.

    If that would leave room for all tiles of slides of these `sizes`, all are taken.
    """
    count = _MOST_VALUES // (len(sizes) * values_per_tile)
    count = max(_FEWEST_TILES, min(_MOST_TILES, count))
    return max(sizes) if sum(sizes) <= count * len(sizes) else count


@dataclass(frozen=True)
class Sampler:
    """Draws at most `count` tiles, of `width` features, from each of some slides of these `sizes`.

    A quarter are the slide's top tiles. The others are drawn at random, and then moved together
    so that the sample has the slide's mean: chance alone would swamp a faint, wide lesion.
    """

    sizes: Sequence[int]
    count: int
    width: int
    rng: np.random.Generator

    def draw(
        self, bags: Iterable[Bag], rows: Tensor | None = None, smooths: bool = False
    ) -> Sample:
        """A sample in which each slide's weights sum to 1. With `smooths`, its tiles are smoothed.

        The top tiles have the most odds by the `rows` (R, D). Without rows, they are the most
        unusual ones, so that a lesion of a few tiles can be found.
        """
        vectors = torch.empty(sum(min(size, self.count) for size in self.sizes), self.width)
        weights = []
        end = 0
        for bag in bags:
            grid = grid_of(bag.cells, bag.stored.dtype) if smooths else None
            drawn, shares = self._of_slide(bag, grid, rows)
            vectors[end : end + len(drawn)] = drawn
            end += len(drawn)
            weights.append(shares.cpu())
        slides = torch.repeat_interleave(torch.tensor([len(shares) for shares in weights]))
        return Sample(vectors, slides, torch.cat(weights))

    def _of_slide(
        self, bag: Bag, grid: Smoother | None, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The vectors, and the share of the slide that each stands for."""
        shares = bag.stored.new_full((min(bag.tiles, self.count),), 1 / bag.tiles)
        tiles = torch.arange(bag.tiles, device=shares.device)
        if bag.tiles <= self.count:
            return _vectors(bag, tiles, grid), shares
        if rows is None:
            ranking = _unusualness(bag.stored)
        else:
            ranking = smoothed(project([bag], rows.to(shares)), grid).T.softmax(1).mean(0)
        top = ranking.topk(self.count // 4).indices
        others = tiles[torch.ones_like(tiles, dtype=torch.bool).index_fill_(0, top, False)]
        drawn = others[self.rng.choice(len(others), self.count - len(top), replace=False)]
        shares[len(top) :] *= len(others) / len(drawn)
        vectors = _vectors(bag, torch.cat([top, drawn]), grid)
        error = _mean_vector(bag, grid) - shares @ vectors
        vectors[len(top) :] += error * bag.tiles / len(others)
        return vectors, shares


def _once_for_all_folds(work: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Keep a result for as long as its features live, which is while folds share them in a pass."""
    known = WeakIdKeyDictionary()

    def remembered(features: Tensor) -> Tensor:
        if features not in known:
            known[features] = work(features)
        return known[features]

    return remembered


@_once_for_all_folds
def _mean(features: Tensor) -> Tensor:
    return features.new_full((len(features),), 1 / len(features)) @ features


@_once_for_all_folds
def _unusualness(features: Tensor) -> Tensor:
    """Each tile's squared distance from the slide's mean, but for a constant: (N, D) -> (N,)."""
    return features.norm(dim=1).square() - 2 * (features @ _mean(features))


def _vectors(bag: Bag, chosen: Tensor, grid: Smoother | None) -> Tensor:
    if grid is None:
        return bag.scaled(bag.stored.index_select(0, chosen))
    means, gains = grid.means_around(bag.stored, chosen)
    return bag.scaled(means) * (gains / GAIN)


def _mean_vector(bag: Bag, grid: Smoother | None) -> Tensor:
    """The mean of `_vectors` over all tiles."""
    if grid is None:
        return bag.scaled(_mean(bag.stored))
    weights = grid.transposed(bag.stored.new_full((bag.tiles,), 1 / (GAIN * bag.tiles)))
    return bag.scaled(weights / weights.sum() @ bag.stored) * weights.sum()


def sample_outlines(outlines: Mapping[int, Outline]) -> Sample | None:
    """The marked tissue, by slide number. A slide's weights sum to its share that is marked."""
    parts = []
    for number, outline in outlines.items():
        if outline.shares.any():
            marked = outline.shares.sum(1)
            slides = torch.full((len(marked),), number)
            weights = marked / marked.sum() * outline.tiles.sum(1).mean()
            parts.append((outline.vectors, slides, weights, outline.shares / marked[:, None]))
    return Sample(*map(torch.cat, zip(*parts, strict=True))) if parts else None
