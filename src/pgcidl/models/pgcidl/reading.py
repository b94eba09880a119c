"""How `pgcidl-v2` reads a slide: from its tiles' scores to groups, findings and an output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.models.contract import Grouping, SlideOutput, Task
from pgcidl.models.pgcidl.anchored_weighting import WeightedGroups, weigh_groups
from pgcidl.models.pgcidl.decision import (
    Decision,
    Findings,
    grade_count,
    tile_shares,
)
from pgcidl.models.pgcidl.regions import factors_of
from pgcidl.models.pgcidl.smoothing import GAIN, Smoother


class Rules(NamedTuple):
    """What a model fits after its rows, for its K marks. An ensemble uses the mean of each.

    A score times `spread` (K,) is in log-odds. A slide of N tiles has the seed `level` (K,) plus
    `rise` (K,) times log N. `decision` has the values of a `Decision`. With outlines,
    `tissue` has the three factors' biases, and then 1 if their rows group the tiles.
    """

    spread: Tensor
    level: Tensor
    rise: Tensor
    decision: Tensor
    tissue: Tensor

    @property
    def paints(self) -> bool:
        return bool((self.tissue[3:] > 0.5).any())


class Member(NamedTuple):
    """One fold's view of a slide: its `unsmoothed` columns (N, R), still without the `offsets`."""

    unsmoothed: Tensor
    offsets: Tensor
    rules: Rules
    grid: Smoother | None


@dataclass(frozen=True)
class Reading:
    """A batch of slides, of which each has the tiles that are `present` (B, N).

    The `columns` (B, N, R) are a tile's score for each mark, its margin for the
    microenvironment, with outlines its evidence for each factor, and that for each grade. A slide's
    grid is None if it is not smoothed.
    """

    columns: Tensor
    present: Tensor
    grids: Sequence[Smoother | None]
    rules: Rules
    task: Task

    @property
    def scores(self) -> Tensor:
        return self.columns[..., : len(self.rules.spread)]

    @cached_property
    def factors(self) -> Tensor:
        margins = self.columns[..., (marks := len(self.rules.spread))]
        if self.rules.paints:
            return (self.columns[..., marks + 1 : marks + 4] + self.rules.tissue[:3]).argmax(-1)
        return factors_of(self._masked_scores, self._levels, margins, self.grids)

    @cached_property
    def shares(self) -> Tensor:
        return tile_shares(self._groups, self.factors, self.present)

    def findings(self) -> Findings:
        presence = self._masked_scores.amax(1) - self._levels
        grades = (self.shares[..., None] * self._grades).sum(1)
        return Findings((presence * self.rules.spread).double(), self._groups.logits, grades)

    def logits(self) -> Tensor:
        return self._decision.logits(self.findings()).to(self.columns.dtype)

    def output(self) -> SlideOutput:
        """The output for a batch of one whole slide, still without its vector."""
        (scores,), (factors,), (shares,) = self.scores, self.factors, self.shares
        groups, slide, dtype = self._groups, self.findings(), self.columns.dtype
        is_peak = scores == scores.amax(0)
        tiles = Findings(
            presence=slide.presence * is_peak / is_peak.sum(0),
            composition=shares[:, None] * (scores * self.rules.spread - groups.costs.T[factors]),
            grades=shares[:, None] * self._grades[0],
        )
        return SlideOutput(
            logits=self._decision.logits(slide)[0].to(dtype),
            vector=scores.new_empty(0),
            scores=heatmaps(scores, self.task),
            bias=self._decision.bias.to(dtype),
            contributions=self._decision.contributions(tiles, shares).to(dtype),
            grouping=Grouping(factors, functional.softplus(groups.log_odds[0]), groups.weights[0]),
        )

    @property
    def _decision(self) -> Decision:
        return Decision(self.rules.decision.double(), self.task)

    @property
    def _grades(self) -> Tensor:
        return self.columns[..., self.columns.shape[2] - grade_count(self.task) :]

    @cached_property
    def _masked_scores(self) -> Tensor:
        return self.scores.masked_fill(~self.present[..., None], -torch.inf)

    @cached_property
    def _levels(self) -> Tensor:
        return self.rules.level + self.rules.rise * self.present.sum(1, keepdim=True).log()

    @cached_property
    def _groups(self) -> WeightedGroups:
        spread = self.rules.spread
        return weigh_groups(self.scores * spread, self.factors, self.present, 0 * spread)


def heatmaps(marks: Tensor, task: Task) -> Tensor:
    """Each class's score (..., C) from the marks' (..., K). Every grade shows the one lesion."""
    if (normal := task.normal_class) is None:
        return marks
    return marks * (1 - 2 * (torch.arange(task.classes, device=marks.device) == normal))


def read_together(members: Sequence[Member], task: Task, kept: Tensor | None = None) -> Reading:
    """Read one slide, or its tiles in each mask (M, N), by the mean of these folds."""
    grid = next((member.grid for member in members if member.grid), None)
    total = torch.stack([member.unsmoothed for member in members]).sum(0)
    present = total.new_ones(1, len(total), dtype=torch.bool) if kept is None else kept
    columns, width = total.repeat(len(present), 1, 1), len(members[0].offsets)
    if grid:  # smoothing is linear, so the folds that smooth can share one
        plain = torch.stack([m.unsmoothed[:, :width] for m in members if m.grid]).sum(0)
        found = grid(plain) if kept is None else grid.within(plain, kept)
        columns[..., :width] += found / GAIN - plain
    columns[..., :width] += torch.stack([member.offsets for member in members]).sum(0)
    by_rule = zip(*(member.rules for member in members), strict=True)
    rules = Rules(*(torch.stack(values).mean(0) for values in by_rule))
    return Reading(columns / len(members), present, [grid] * len(present), rules, task)
