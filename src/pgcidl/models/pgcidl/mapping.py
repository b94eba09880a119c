"""Fitting PG-CIDL's map: the row of tumour, the tumour's edge and the microenvironment."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.models.bag import Bag, project
from pgcidl.models.contract import LabelledBags, Task
from pgcidl.models.pgcidl.cohort import Cohort
from pgcidl.models.pgcidl.evidence import KNEE, Evidence, Penalty, fit_evidence
from pgcidl.models.pgcidl.samples import Sample
from pgcidl.models.pgcidl.scores import (
    BACKGROUND,
    EDGE_HEIGHT,
    MICROENVIRONMENT,
    TUMOUR,
    FoldScores,
    Layout,
    Settings,
    SlideScores,
    beside,
    has_marks,
    tumour_edge,
)
from pgcidl.models.pgcidl.smoothing import grid_of

_MICROENVIRONMENT_ODDS = 2.0
_SURE_HEIGHT = 0.5  # of the way from normal tissue to a slide's peak
_FAR_FROM_TUMOUR = 0.25  # a map errs beside the tumour, so marks on other slides count for less


@dataclass(frozen=True)
class TumourLearner:
    """Fits the row of tumour to the outlines, and to labels for the `tiles` that they leave.

    A slide's label trains only its few highest tiles. Its map names many more, which is steadier.
    """

    cohort: Cohort
    tiles: Sample
    penalty: Penalty

    def from_outlines(self, start: Evidence) -> Evidence:
        return self._fitted(start, None) if self.cohort.outlines else start

    def from_own_map(self, start: Evidence, has_tumour: Tensor) -> Evidence:
        """`start` has learnt the slides' labels, which say who `has_tumour` (B,)."""
        labels = _map_labels(self.tiles, start, has_tumour)
        learnt = self._fitted(start, labels)
        if self.cohort.outlines is None:
            return learnt
        # The old map would outvote a few outlines. So they get half the say in a new one.
        normal = replace(self.tiles, weights=self.tiles.weights * ~has_tumour[self.tiles.slides])
        taught = replace(self, tiles=normal)._fitted(start, torch.zeros_like(labels))
        both = Evidence(
            (learnt.rows + taught.rows) / 2, (learnt.biases + taught.biases) / 2, start.folds
        )
        return self._fitted(both, _map_labels(self.tiles, both, has_tumour))

    def _fitted(self, start: Evidence, labels: Tensor | None) -> Evidence:
        loss = _tile_loss(self.tiles, labels, self.cohort.outlines, start.learners)
        return fit_evidence(loss, start, [self.penalty], self.cohort)


def _map_labels(tiles: Sample, evidence: Evidence, has_tumour: Tensor) -> Tensor:
    """Which tiles each copy is sure are tumour (S, copies), on the slides that have it (B,)."""
    scores = evidence.of(tiles)[:, 0, :, 0]
    normal = tiles.reweighted(~has_tumour[tiles.slides]).weights @ scores
    peaks = torch.segment_reduce(scores, "max", lengths=tiles.slides.bincount())
    is_high = scores >= tumour_edge(peaks, normal, _SURE_HEIGHT)[tiles.slides]
    return (is_high & has_tumour[tiles.slides, None]).float()


def _tile_loss(
    tiles: Sample, labels: Tensor | None, outlines: Sample | None, learns: Tensor
) -> Callable[[Evidence], Tensor]:
    """The cross-entropy of the tiles' `labels` (S, copies) and of the `outlines`, if they exist.

    Each copy has its own, over the slides that it `learns` (B, copies) from.
    """
    marked = torch.zeros(len(learns))  # the share of each slide that outlines cover
    parts = []
    if outlines and outlines.factors is not None:
        marked = marked.index_add(0, outlines.slides, outlines.weights)
        # A few outlined slides count for more than their share, however little of them is marked.
        emphasis = (len(learns) / marked.count_nonzero()).sqrt() / marked[outlines.slides]
        is_tumour = outlines.factors[:, TUMOUR]
        has_tumour = torch.zeros(len(learns)).index_add(0, outlines.slides, is_tumour) > 0
        emphasis = emphasis * torch.where(has_tumour, 1, _FAR_FROM_TUMOUR)[outlines.slides]
        parts.append((outlines, is_tumour[:, None], emphasis))
    if labels is not None:
        parts.append((tiles, labels, (1 - marked[tiles.slides]).clamp(min=0)))
    tumour = []
    other = []
    for sample, truth, emphasis in parts:
        weights = (emphasis * sample.weights)[:, None] * learns[sample.slides]
        tumour.append(weights * truth)
        other.append(weights * (1 - truth))
    # Tumour weighs as much as all other tissue, or a small lesion would weigh nothing.
    tumour_weights = functional.normalize(torch.cat(tumour), p=1, dim=0) / 2
    other_weights = functional.normalize(torch.cat(other), p=1, dim=0) / 2

    def loss(evidence: Evidence) -> Tensor:
        log_odds = torch.cat([evidence.of(sample)[:, 0, :, 0] for sample, _, _ in parts])
        missed = tumour_weights * functional.softplus(-log_odds)
        return (missed + other_weights * functional.softplus(log_odds)).sum(0, keepdim=True)

    return loss


@dataclass(frozen=True)
class Mapping:
    """Fits the map to the training slides, each scored by the copy that never learnt from it.

    `scores` has one penalty's copies, in the units of the logits.
    """

    bags: Callable[[], LabelledBags]
    cohort: Cohort
    task: Task
    scores: Evidence
    smooths: bool
    tiles: Sample

    def fit(self, sharpness: Tensor) -> tuple[Settings, Tensor, Tensor]:
        """The settings, and the microenvironment's rows (M, D) and offsets (M,)."""
        marks = Layout.of(self.task).marks.stop
        references = [self._without(mark) for mark in range(marks)]
        normal = [
            sample.weights @ self.scores.held_out(sample)[:, 0, mark]
            for mark, sample in enumerate(references)
        ]
        taught = self._marked_as(MICROENVIRONMENT)
        is_taught = torch.tensor(float(taught is not None))
        settings = Settings(sharpness, torch.stack(normal), torch.tensor(EDGE_HEIGHT), is_taught)
        if self.cohort.outlines:
            settings = settings._replace(edge_height=self._best_height(settings))
        means: list[Tensor | None]
        if taught:
            means = [taught.weights @ taught.vectors]
            references = [self._marked_as(BACKGROUND) or references[0]]
        else:
            means = self._means_beside_tumour(settings)
        rows, offsets = zip(*map(self._discriminant, means, references), strict=True)
        return settings, torch.stack(rows), torch.stack(offsets)

    def _without(self, mark: int) -> Sample:
        """Tissue without the mark: that of the slides that lack it, or else what outlines show."""
        lacks = ~has_marks(self.cohort.labels, self.task)[:, mark]
        if lacks.any():
            return self.tiles.reweighted(lacks[self.tiles.slides])
        return self._marked_as(MICROENVIRONMENT, BACKGROUND) or self.tiles.reweighted(torch.ones(1))

    def _marked_as(self, *factors: int) -> Sample | None:
        outlines = self.cohort.outlines
        if outlines is None or outlines.factors is None:
            return None
        shares = outlines.factors[:, factors].sum(1)
        return outlines.reweighted(shares) if shares.any() else None

    def _best_height(self, settings: Settings) -> Tensor:
        """The height of the tumour's edge that gives the highest Dice against the outlines."""
        heights = torch.arange(2, 15) / 16
        both = torch.zeros_like(heights)
        either = torch.zeros_like(heights)
        for bag, _, slide in self._slides_with_marks(settings):
            if bag.outline:
                scores = slide.marks.float().cpu()
                is_red = (scores >= tumour_edge(scores.max(), settings.normal, heights)).float()
                tumour = bag.outline.tiles[:, TUMOUR]
                both += 2 * tumour @ is_red
                either += bag.outline.tiles.sum(1) @ is_red + tumour.sum()
        dice = (both / either).nan_to_num()
        # Where the outlines cannot tell heights apart, the usual one stays.
        return heights[(dice - 0.01 * (heights - EDGE_HEIGHT).abs()).argmax()]

    def _means_beside_tumour(self, settings: Settings) -> list[Tensor | None]:
        """For each mark, the mean tile (D,) around it. Each slide counts once."""
        found: list[list[Tensor]] = [[] for _ in settings.normal]
        for bag, label, slide in self._slides_with_marks(settings):
            mark = slide.mark_of(label)
            is_near = beside(slide.tumour(mark), slide.grid)
            if is_near.any():
                mean = (is_near / is_near.sum()).to(bag.stored) @ bag.stored
                found[mark].append(bag.scaled(mean).cpu())
        return [torch.stack(means).mean(0) if means else None for means in found]

    def _slides_with_marks(self, settings: Settings) -> Iterator[tuple[Bag, int, SlideScores]]:
        for (bag, label), copy in zip(self.bags(), self.scores.folds, strict=True):
            if label != self.task.normal_class:
                values = project([bag], self.scores.rows[0, copy].to(bag.stored))
                biases = self.scores.biases[0, copy].to(values)
                on_device = Settings(*(setting.to(values) for setting in settings))
                fold = FoldScores(values, biases, self.smooths, on_device)
                yield bag, label, SlideScores([fold], grid_of(bag.cells, values.dtype), self.task)

    def _discriminant(self, mean: Tensor | None, others: Sample) -> tuple[Tensor, Tensor]:
        """A row and offset that are positive where a tile is twice as like `mean` as the `others`.

        It is Fisher's discriminant under partial whitening. The less they differ, the fewer pass.
        """
        centre = others.weights @ others.vectors
        difference = torch.zeros_like(centre) if mean is None else mean - centre
        axes = self.cohort.axes
        row = axes @ (difference @ axes / (KNEE + self.cohort.variances))
        gap = difference @ row
        if gap < 1e-9:
            return torch.zeros_like(row), torch.tensor(-1.0)
        row = row / gap
        variance = others.weights @ ((others.vectors - centre) @ row).square()
        return row, -(centre @ row + 0.5 + math.log(_MICROENVIRONMENT_ODDS) * variance)
