"""Fitting PG-CIDL to a cohort: smoothing, the rows of tumour and of the classes, then the map."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pgcidl.models.bag import Bag, project
from pgcidl.models.contract import Task, Training
from pgcidl.models.options import chosen, non_negative, one_of
from pgcidl.models.pgcidl.cohort import Cohort
from pgcidl.models.pgcidl.evidence import (
    WHOLE,
    Evidence,
    Penalty,
    fit_evidence,
    learners,
    untrained,
)
from pgcidl.models.pgcidl.mapping import Mapping
from pgcidl.models.pgcidl.questions import Question
from pgcidl.models.pgcidl.reading import Layout, Settings, has_marks, lesion_logits
from pgcidl.models.pgcidl.samples import Sample, sample_outlines, sample_tiles, tiles_per_slide
from pgcidl.models.pgcidl.smoothing import gain_from_layout, lesions_lie_together
from pgcidl.models.pgcidl.tumour import TumourLearner

# The sizes of penalty that are tried, each with its whitening. The first is the plainest model.
_PENALTIES = (0.5, 0.0), (0.1, 0.0), (0.05, 0.5), (0.02, 0.0), (0.0125, 0.5)
_PLAINEST_ODDS = 100  # its map is the steadiest, which the slides' labels cannot show
_LEAST_PENALTY = 1e-6  # without any, separable slides have no best rows
_SITE_PENALTY = 3.0
_ROUNDS = 2  # of fitting, and sampling each large slide's deciding tiles again


@dataclass(frozen=True)
class PgcidlOptions:
    """PG-CIDL's options. A penalty that is None is chosen out of fold."""

    smoothing: str = one_of("auto", "on", "off", default="auto")
    penalty: float | None = chosen(lambda size: 0 <= size < torch.inf, "0 or more")
    order_weight: float = non_negative(4.0)
    false_alarms: float | None = chosen(lambda share: 0 < share < 1, "between 0 and 1")
    site_penalty: float | None = chosen(lambda size: 0 <= size < torch.inf, "0 or more")


class Fitted(NamedTuple):
    """A model's `rows` (R, D) and `offsets` (R,), in the order of their `Layout`.

    `out_of_fold` (B, C) has the training slides' logits from the copies that never saw them.
    """

    rows: Tensor
    offsets: Tensor
    smooths: bool
    settings: Settings
    out_of_fold: Tensor


class Scores(NamedTuple):
    """K rows in the logits' units, their `sharpness` (K,), and the slides' `pooled` (B, K)."""

    evidence: Evidence
    sharpness: Tensor
    pooled: Tensor


@dataclass(frozen=True)
class Fitting:
    training: Training
    task: Task
    options: PgcidlOptions

    @torch.no_grad()
    def fit(self) -> Fitted:
        task = self.task
        labels = self._cohort.labels
        smooths = self._should_smooth()
        tiles = self._sample(smooths, None)
        parts: list[Scores] = []
        tumour_row = None
        if task.shows_tumour:
            evidence, tiles = self._tumour(tiles, smooths)
            tumour_row = evidence.rows[0, WHOLE, 0]
            parts.append(self._tumour_scores(evidence, tiles))
        if len(task.lesion_classes) > 1:
            question = Question.of_class(task, labels, self.options.order_weight)
            evidence, tiles, _ = self._answer(question, tiles, smooths, tumour_row)
            parts.append(self._scores(question, evidence, tiles))

        scores = Evidence(
            torch.cat([part.evidence.rows for part in parts], 2),
            torch.cat([part.evidence.biases for part in parts], 2),
            self._folds,
        )
        mapping = Mapping(
            self.training.bags, self._cohort, task, scores, smooths, tiles, self._outlines
        )
        settings, rows, offsets = mapping.fit(torch.cat([part.sharpness for part in parts]))
        pooled = torch.cat([part.pooled for part in parts], 1)
        return Fitted(
            rows=torch.cat([scores.rows[0, WHOLE], rows]),
            offsets=torch.cat([scores.biases[0, WHOLE], offsets]),
            smooths=smooths,
            settings=settings,
            out_of_fold=task.by_class(lesion_logits(pooled, Layout.of(task))),
        )

    def _should_smooth(self) -> bool:
        """Smooth if that brings out lesions clearly more than it does other tissue.

        All training slides must be scored alike, so one without positions rules it out.
        """
        cohort = self._cohort
        task = replace(self.task, is_outlined=False)  # only slides without a mark can tell
        if not cohort.has_positions or self.options.smoothing != "auto":
            return cohort.has_positions and self.options.smoothing == "on"
        question = Question.of_class(task, cohort.labels, 0)
        if task.shows_tumour:
            question = Question.of_tumour(task, cohort.labels)
        middle = Penalty(*_PENALTIES[len(_PENALTIES) // 2], site=0.0)
        evidence, _ = self._fitted(
            question, [middle], self._folds, self._sample(False, None), False
        )
        gains: list[tuple[float, bool]] = []
        marks = has_marks(cohort.labels, task).tolist()
        for bag, copy, has in zip(self._bags(), self._folds, marks, strict=True):
            if bag.cells is not None:
                values = project([bag], evidence.rows[0, copy].to(bag.stored))
                gains += zip(gain_from_layout(values, bag.cells).tolist(), has, strict=True)
        return lesions_lie_together(gains)

    def _tumour(self, tiles: Sample, smooths: bool) -> tuple[Evidence, Sample]:
        """Find the tumour from the slides' labels, and then learn it again tile by tile."""
        if self.task.normal_class is None:
            start = untrained(1, 1, self.task.in_features, self._folds)
            learner = TumourLearner(self._cohort, tiles, self._penalties()[0], self._outlines)
            evidence = learner.from_outlines(start)
        else:
            question = Question.of_tumour(self.task, self._cohort.labels)
            start, tiles, penalty = self._answer(question, tiles, smooths)
            learner = TumourLearner(self._cohort, tiles, penalty, self._outlines)
            evidence = learner.from_own_map(start, question.labels == 1)
        return evidence, self._renewed(tiles, smooths, evidence)

    def _tumour_scores(self, evidence: Evidence, tiles: Sample) -> Scores:
        if self.task.normal_class is not None:
            return self._scores(Question.of_tumour(self.task, self._cohort.labels), evidence, tiles)
        return Scores(evidence, torch.ones(1), tiles.pooled(evidence.held_out(tiles))[:, 0])

    def _answer(
        self, question: Question, tiles: Sample, smooths: bool, within: Tensor | None = None
    ) -> tuple[Evidence, Sample, Penalty]:
        """Fit the rows at the mean of the penalties, each weighed by its out-of-fold likelihood."""
        penalties = self._penalties()
        by_site = self._cohort.folds_by_site()
        trials, tiles = self._fitted(question, penalties, by_site, tiles, smooths, within)
        losses = question.decide(tiles, trials.held_out(tiles), balanced=True).loss
        sizes, whitenings, sites = losses.new_tensor(penalties).T
        if within is None:  # these rows draw the map
            is_plainest = (sizes == sizes.max()) & (whitenings == 0)
            losses = losses - math.log(_PLAINEST_ODDS) * is_plainest
        credit = (-losses).softmax(0)
        means = (credit @ sizes.log()).exp(), credit @ whitenings, credit @ sites
        penalty = Penalty(*map(float, means))
        evidence, tiles = self._fitted(question, [penalty], self._folds, tiles, smooths, within)
        return evidence, tiles, penalty

    def _fitted(
        self,
        question: Question,
        penalties: Sequence[Penalty],
        folds: Tensor,
        tiles: Sample,
        smooths: bool,
        within: Tensor | None = None,
    ) -> tuple[Evidence, Sample]:
        """The rows that answer a question, and a sample of the tiles that decide it.

        The row `within` is added to each, free of the penalty, so that classes are read in tumour.
        """
        evens_sites = self.options.site_penalty != 0
        weights = self._cohort.weights(question.labels, learners(folds), evens_sites)

        def whole(evidence: Evidence) -> Evidence:
            return evidence if within is None else replace(evidence, rows=evidence.rows + within)

        def loss(evidence: Evidence) -> Tensor:
            pooled = tiles.pooled(whole(evidence).of(tiles))
            return (question.losses(pooled) * weights[:, None]).sum()

        evidence = untrained(len(penalties), question.rows, self.task.in_features, folds)
        for _ in range(_ROUNDS if self._is_sampled else 1):
            evidence = fit_evidence(loss, evidence, penalties, self._cohort)
            tiles = self._renewed(tiles, smooths, whole(evidence))
        return whole(evidence), tiles

    def _scores(self, question: Question, evidence: Evidence, tiles: Sample) -> Scores:
        decision = question.decide(tiles, evidence.held_out(tiles), self.training.balanced)
        gain = float(decision.gain)
        biases = gain * evidence.biases + decision.biases.float()
        scaled = Evidence(gain * evidence.rows, biases, evidence.folds)
        return Scores(
            scaled, decision.sharpness.float().expand(question.rows), decision.pooled[:, 0]
        )

    def _penalties(self) -> list[Penalty]:
        given = self.options.penalty
        shapes: Iterable[tuple[float, float]] = _PENALTIES
        if given is not None:
            shapes = dict.fromkeys((max(given, _LEAST_PENALTY), own) for _, own in _PENALTIES)
        sites = [0.0, _SITE_PENALTY]
        if self.options.site_penalty is not None:
            sites = [self.options.site_penalty]
        if len(set(self._cohort.sites) - {""}) < 2:
            sites = [0.0]
        return [Penalty(size, whitening, site) for size, whitening in shapes for site in sites]

    def _renewed(self, tiles: Sample, smooths: bool, evidence: Evidence) -> Sample:
        return self._sample(smooths, evidence.rows.flatten(0, 2)) if self._is_sampled else tiles

    def _sample(self, smooths: bool, rows: Tensor | None) -> Sample:
        return sample_tiles(self._bags(), self._count, smooths, rows)

    @cached_property
    def _count(self) -> int:
        columns = len(self._penalties()) * (WHOLE + 1) * len(self.task.lesion_classes)
        # The gradient keeps several copies of each tile's evidence.
        return tiles_per_slide(len(self._cohort.labels), self.task.in_features + 4 * columns)

    @property
    def _is_sampled(self) -> bool:
        return self._cohort.most_tiles > self._count

    @cached_property
    def _cohort(self) -> Cohort:
        return Cohort.of(self.training.bags())

    @cached_property
    def _folds(self) -> Tensor:
        return self._cohort.folds_by_patient()

    @cached_property
    def _outlines(self) -> Sample | None:
        return sample_outlines(self._bags()) if self.task.is_outlined else None

    def _bags(self) -> Iterator[Bag]:
        return (bag for bag, _ in self.training.bags())
