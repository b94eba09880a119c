"""Fitting PG-CIDL's map: normal tissue's score, the tumour's edge and the microenvironment."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pgcidl.models.bag import Bag, project
from pgcidl.models.contract import LabelledBags, Task
from pgcidl.models.pgcidl.cohort import Cohort
from pgcidl.models.pgcidl.evidence import Evidence
from pgcidl.models.pgcidl.reading import (
    FoldScores,
    Layout,
    Settings,
    SlideScores,
    has_marks,
)
from pgcidl.models.pgcidl.regions import (
    BACKGROUND,
    EDGE_HEIGHT,
    MICROENVIRONMENT,
    TUMOUR,
    beside,
    tumour_edge,
)
from pgcidl.models.pgcidl.samples import Sample
from pgcidl.models.pgcidl.smoothing import grid_of
from pgcidl.models.pgcidl.whitening import KNEE

_MICROENVIRONMENT_ODDS = 2.0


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
        references = [self._without(mark) for mark in range(self._marks)]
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
            means = list(self._means_beside_tumour(settings))
        rows, offsets = zip(*map(self._discriminant, means, references), strict=True)
        return settings, torch.stack(rows), torch.stack(offsets)

    @property
    def _marks(self) -> int:
        return Layout.of(self.task).marks.stop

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
        both, either = torch.zeros(2, len(heights))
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

    def _means_beside_tumour(self, settings: Settings) -> Iterable[Tensor | None]:
        """For each mark, the mean tile (D,) around it. Each slide counts once."""
        found: list[list[Tensor]] = [[] for _ in range(self._marks)]
        for bag, label, slide in self._slides_with_marks(settings):
            mark = slide.mark_of(label)
            is_near = beside(slide.tumour(mark), slide.grid)
            if is_near.any():
                mean = (is_near / is_near.sum()).to(bag.stored) @ bag.stored
                found[mark].append(replace(bag, stored=mean).features.cpu())
        return (torch.stack(means).mean(0) if means else None for means in found)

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
