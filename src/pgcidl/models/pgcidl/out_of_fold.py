"""Fitting `pgcidl-v2`'s levels and decision to training slides, as if each were a new one.

The model trains copies of its rows beside the real ones, and each copy is denied a fifth of the
patients. Here, a slide is scored by the copy that never learnt from it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pgcidl.models.bag import Bag, batches
from pgcidl.models.contract import LabelledBags, Task
from pgcidl.models.pgcidl.decision import Findings, fit_decision
from pgcidl.models.pgcidl.levels import microenvironment_level, seed_level
from pgcidl.models.pgcidl.reading import Reading, Rules
from pgcidl.models.pgcidl.regions import TUMOUR, near_and_far
from pgcidl.models.pgcidl.scoring import Scorer, grids_of, has_marks

INNER_FOLDS = 5
WHOLE = INNER_FOLDS  # the copy that learns from all slides


class Batch(NamedTuple):
    bags: Sequence[Bag]
    labels: Tensor
    copies: Tensor
    reading: Reading


@dataclass
class OutOfFold:
    """Fits the `rules`, and completes the `scorer` that has each copy's rows, both in place."""

    training: Callable[[], LabelledBags]
    copy_of: Callable[[Bag], int]
    scorer: Scorer
    rules: Rules
    task: Task

    def fit_levels(self, false_alarms: float | None) -> None:
        """Put scores in SDs of tissue without the mark, and set the seeds' level unless None."""
        parts = []
        for _, labels, _, reading in self.batches():
            present = reading.present[..., None]
            tiles, peaks = present.sum(1), reading.scores.masked_fill(~present, -math.inf).amax(1)
            mean, square = ((reading.scores**n * present).sum(1) / tiles for n in (1, 2))
            parts.append((has_marks(labels, self.task), tiles[:, 0], peaks, mean, square))
        marked, tiles, peaks, means, squares = map(torch.cat, zip(*parts, strict=True))
        for mark, has in enumerate(marked.T):
            if has.all() or not has.any():
                continue
            centre, spread = normal_range(means[~has, mark], squares[~has, mark])
            self.scorer.rescale(mark, centre, spread)
            self.rules.spread[mark] *= spread
            if false_alarms:
                scores = (peaks[:, mark] - centre) / spread
                level = seed_level(scores[~has], tiles[~has], scores[has], false_alarms)
                self.rules.level[mark], self.rules.rise[mark] = level

    def fit_microenvironment(self, metric: Tensor) -> None:
        """Find what sets tissue near the tumour apart from the same slide's tissue far from it."""
        differences = self.scorer.rows.new_zeros(WHOLE + 1, len(metric))
        for bag, copy, near, far, _ in self._surroundings():
            weights = near / near.sum() - far / far.sum()
            differences[copy] += weights @ bag.stored / (bag.scaling[1] if bag.scaling else 1)
        others = differences.sum(0) - differences
        others[WHOLE] = differences.sum(0)
        row = len(self.rules.spread)
        self.scorer.rows[:, row] = torch.nn.functional.normalize(others @ metric, dim=1)
        self.scorer.offsets[row] = 0
        moments = [
            (margins[near].mean(), margins[far].mean(), margins[far].square().mean())
            for _, _, near, far, margins in self._surroundings()
        ]
        level = math.inf
        if moments:
            near_mean, far_mean, far_square = torch.tensor(moments).mean(0).tolist()
            spread = max(far_square - far_mean**2, 0) ** 0.5
            level = microenvironment_level(near_mean, far_mean, spread)
        if level == math.inf:
            self.scorer.rows[:, row], level = 0, 0
        self.scorer.offsets[row] = -level

    def fit_decision(self, balanced: bool) -> None:
        parts = [(batch.labels, *batch.reading.findings()) for batch in self.batches()]
        labels, *findings = map(torch.cat, zip(*parts, strict=True))
        weights = 1 / labels.bincount()[labels].double() ** balanced
        fitted = fit_decision(Findings(*findings), labels, weights / weights.mean(), self.task)
        self.rules.decision.copy_(fitted)

    def batches(self) -> Iterator[Batch]:
        for slides in batches(self.training(), lambda slide: slide[0].tiles):
            bags, device = [bag for bag, _ in slides], self.rules.spread.device
            labels = torch.tensor([label for _, label in slides], device=device)
            copies = torch.tensor([*map(self.copy_of, bags)], device=device)
            grids = grids_of(bags, self.scorer.smooths)
            columns, present = self.scorer.columns(bags, grids, copies)
            yield Batch(
                bags, labels, copies, Reading(columns, present, grids, self.rules, self.task)
            )

    def _surroundings(self) -> Iterator[tuple[Bag, int, Tensor, Tensor, Tensor]]:
        """Each lesion slide, its copy, its tiles near and far from tumour, and their margins."""
        for bags, labels, copies, reading in self.batches():
            for row, (bag, grid) in enumerate(zip(bags, reading.grids, strict=True)):
                if grid and labels[row] != self.task.normal_class:
                    near, far = near_and_far(reading.factors[row, : bag.tiles] == TUMOUR, grid)
                    if near.any() and far.any():
                        margins = reading.columns[row, : bag.tiles, len(self.rules.spread)]
                        yield bag, int(copies[row]), near, far, margins


def normal_range(means: Tensor, squares: Tensor) -> tuple[float, float]:
    """The centre and SD of normal tissue, from each normal slide's mean and mean square (n,).

    They are medians over slides, which a few wrong labels hardly move.
    """
    centre = means.quantile(0.5)
    variance = (squares - 2 * centre * means + centre**2).quantile(0.5)
    return float(centre), float(variance.sqrt()) if variance > 0 else 1.0
