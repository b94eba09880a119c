"""A slide's scores, and what PG-CIDL reads from them: logits, contributions and regions.

A model has up to three kinds of row. One gives a tile's log-odds of tumour, where normal slides or
outlines can teach that. With K > 1 classes of lesion, K more tell those apart. The last M are the
microenvironment of each *mark*, which is what the map shows: tumour, or else what marks a class.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pgcidl.models.contract import Grouping, SlideOutput, Task
from pgcidl.models.maps import FACTORS
from pgcidl.models.pgcidl.smoothing import GAIN, Smoother

TUMOUR, MICROENVIRONMENT, BACKGROUND = range(3)
# A blurred step has its edge at half its height, and a lesion's mean is about 3/4 of its peak.
EDGE_HEIGHT = 0.375
Indices = NDArray[np.int64]


class Layout(NamedTuple):
    """Which of a model's rows serve what. The first two parts may be the same rows."""

    marks: slice
    lesions: slice
    microenvironment: slice

    @classmethod
    def of(cls, task: Task) -> "Layout":
        lesions = len(task.lesion_classes)
        marks = 1 if task.shows_tumour else lesions
        first = 1 if task.shows_tumour and lesions > 1 else 0
        end = first + lesions
        return cls(slice(0, marks), slice(first, end), slice(end, end + marks))


class Settings(NamedTuple):
    """The few numbers that a model fits after its rows. An ensemble uses the mean of each.

    `sharpness` is β for each row of a mark or lesion. `normal` (M,) is the usual score of tissue
    without the mark. `is_taught` is 1 if outlines showed the microenvironment, which then need not
    touch a tumour.
    """

    sharpness: Tensor
    normal: Tensor
    edge_height: Tensor
    is_taught: Tensor


class FoldScores(NamedTuple):
    """One fold's `unsmoothed` evidence on each row (N, R), still without the `offsets`."""

    unsmoothed: Tensor
    offsets: Tensor
    smooths: bool
    settings: Settings


@dataclass(frozen=True)
class SlideScores:
    """A slide's tiles as the mean of some `folds` scores them. `grid` is None without positions."""

    folds: Sequence[FoldScores]
    grid: Smoother | None
    task: Task

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.task)

    @cached_property
    def settings(self) -> Settings:
        by_setting = zip(*(fold.settings for fold in self.folds), strict=True)
        return Settings(*(torch.stack(values).mean(0).double() for values in by_setting))

    @cached_property
    def logits(self) -> Tensor:
        """Each lesion's logit: (K,)."""
        return lesion_logits(self.pooled, self.layout)

    @property
    def shifts(self) -> Tensor:
        """What turns the lesions' evidence into their scores (K,). Without grades, it is 0."""
        return self.logits - self.pooled[self.layout.lesions]

    @property
    def scores(self) -> Tensor:
        """Each tile's score for each lesion (N, K). The logits are their soft maximum."""
        return self._evidence[:, self.layout.lesions] + self.shifts

    @property
    def marks(self) -> Tensor:
        """Each tile's score for each mark: (N, M)."""
        return self._evidence[:, self.layout.marks]

    def heatmaps(self) -> Tensor:
        """Each class's scores (N, C). The normal class has the tumour's, with the other sign."""
        return self.task.by_class(self.scores, normal=-self.marks[:, :1])

    def odds_shares(self) -> Tensor:
        """Each tile's share of each lesion's odds: (N, K), with a sum of 1 for each."""
        return (self.settings.sharpness[self.layout.lesions] * self.scores).softmax(0)

    def contributions(self) -> Tensor:
        """Each tile's part of each logit (N, K). It rises with the tile's score, and has its sign.

        The mean of exp(β · score) − 1 over the tiles is exp(β · logit) − 1, so the logit is shared
        out in proportion to those terms.
        """
        floors = self.floors()
        return floors + self.odds_shares() * (self.logits - len(self.marks) * floors)

    def floors(self) -> Tensor:
        """The contributions (K,) of a tile that has no odds at all."""
        sharpness = self.settings.sharpness[self.layout.lesions]
        ratios = self.logits / (sharpness * self.logits).expm1()
        return -torch.where(self.logits == 0, 1 / sharpness, ratios) / len(self.marks)

    def logits_of_parts(self, kept: Tensor) -> Tensor | None:
        """The logits (P, C) from the tiles of each mask (P, N). None means to run again."""
        if any(fold.smooths for fold in self.folds) and self.grid and self.grid.has_shared_cells:
            return None
        sharpness = self.settings.sharpness
        exponents = sharpness * self._averaged(kept)[..., : len(sharpness)]
        totals = exponents.masked_fill(~kept[..., None], -torch.inf).logsumexp(1)
        pooled = (totals - kept.sum(1, keepdim=True).double().log()) / sharpness
        return self.task.by_class(lesion_logits(pooled, self.layout))

    def mark_of(self, answer: int) -> int:
        return 0 if self.task.shows_tumour else answer

    def edge(self, mark: int) -> Tensor:
        peak = self.marks[:, mark].max()
        return tumour_edge(peak, self.settings.normal[mark], self.settings.edge_height)

    def tumour(self, mark: int) -> Tensor:
        """The regions above the edge that have a seed.

        A seed scores as high as the whole slide, or so high that it alone would give a logit of 0.
        """
        scores = self.marks[:, mark]
        enough = math.log(len(scores)) / self.settings.sharpness[mark]
        seeds = scores >= torch.stack([self.pooled[mark], enough, scores.max()]).min()
        return grown(seeds, scores >= self.edge(mark), self.grid)

    @torch.no_grad()
    def grouping(self, answer: int) -> Grouping:
        """The groups of a slide that is given this class. A normal one has no tumour."""
        mark = self.mark_of(answer)
        tumour = self.tumour(mark) & (answer != self.task.normal_class)
        goes_with = self._evidence[:, self.layout.microenvironment][:, mark] > 0
        if not self.is_taught:
            goes_with = grown(tumour, tumour | goes_with, self.grid)
        factors = factors_of(tumour, goes_with)
        sharpness = self.settings.sharpness[mark]
        shares = (sharpness * self.marks[:, mark]).softmax(0)
        weights = shares @ functional.one_hot(factors, len(FACTORS)).double()
        # This would be the slide's score, if the other groups' tiles had no odds at all.
        alone = self.pooled[mark] + weights.log() / sharpness
        return Grouping(factors, functional.softplus(alone), weights, shares)

    @property
    def is_taught(self) -> bool:
        return bool(self.settings.is_taught > 0.5)

    @cached_property
    def pooled(self) -> Tensor:
        """The soft maximum of each row, log(mean of exp(β · evidence)) / β."""
        sharpness = self.settings.sharpness
        exponents = sharpness * self._evidence[:, : len(sharpness)]
        return (exponents.logsumexp(0) - exponents.new_tensor(len(exponents)).log()) / sharpness

    @cached_property
    def _evidence(self) -> Tensor:
        return self._averaged(None)

    def _averaged(self, kept: Tensor | None) -> Tensor:
        total = torch.stack([fold.unsmoothed + fold.offsets for fold in self.folds]).sum(0)
        to_smooth = [fold.unsmoothed for fold in self.folds if fold.smooths]
        if self.grid and to_smooth:  # smoothing is linear, so the folds can share one
            plain = torch.stack(to_smooth).sum(0)
            spread = self.grid(plain) if kept is None else self.grid.within(plain, kept)
            total = total - plain + spread / GAIN
        return total.double() / len(self.folds)


@dataclass(frozen=True, kw_only=True)
class ScoredOutput(SlideOutput):
    """An output with the scores that it was read from."""

    slide: SlideScores


def lesion_logits(pooled: Tensor, layout: Layout) -> Tensor:
    """The lesions' logits (..., K), from the soft maximum of each row of a mark or lesion.

    Grades share out the odds of tumour, so that evidence for one cannot change those odds.
    """
    if layout.marks == layout.lesions:
        return pooled
    return pooled[..., layout.marks] + pooled[..., layout.lesions].log_softmax(-1)


def has_marks(labels: Tensor, task: Task) -> Tensor:
    """Which marks each slide has: (B,) -> (B, M)."""
    if not task.shows_tumour:
        return functional.one_hot(labels, task.classes).bool()
    return torch.isin(labels, labels.new_tensor(task.lesion_classes))[:, None]


def tumour_edge(peak: Tensor, normal: Tensor, height: Tensor | float) -> Tensor:
    """The score that lies the share `height` of the way from `normal` tissue's up to the `peak`."""
    return torch.minimum(peak, normal + height * (peak - normal))


def grown(seeds: Tensor, allowed: Tensor, grid: Smoother | None) -> Tensor:
    """The `allowed` tiles that a path of such tiles joins to an allowed seed: (N,) -> (N,).

    Without a grid, all tiles touch. No gradient is needed, so NumPy finds the regions.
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
