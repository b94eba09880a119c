"""Fitting PG-CIDL to a cohort: smoothing, the rows of tumour and of the classes, then the map."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pgcidl.models.bag import Bag, project
from pgcidl.models.contract import Task, Training
from pgcidl.models.options import chosen, non_negative, one_of
from pgcidl.models.pgcidl.cohort import Cohort
from pgcidl.models.pgcidl.evidence import WHOLE, Evidence, Penalty, fit_evidence, untrained
from pgcidl.models.pgcidl.mapping import Mapping, TumourLearner
from pgcidl.models.pgcidl.questions import Question
from pgcidl.models.pgcidl.samples import Sample, Sampler, tiles_per_slide
from pgcidl.models.pgcidl.scores import Layout, has_marks, lesion_logits
from pgcidl.models.pgcidl.smoothing import gain_from_layout, lesions_lie_together
from pgcidl.models.training_set import INNER_FOLDS, shrunk_shares

# The sizes of penalty that are tried, each with its whitening. The first is the plainest model.
_PENALTIES = (0.5, 0.0), (0.1, 0.0), (0.05, 0.5), (0.02, 0.0), (0.005, 1.0)
_PLAINEST_ODDS = 100  # its map is the steadiest, which the slides' labels cannot show
_LEAST_PENALTY = 1e-6  # without any, separable slides have no best rows
_SITE_PENALTY = 3.0
_PILOT = Penalty(*_PENALTIES[-1], site=0.0)  # the lightest finds a faint lesion in few passes


@dataclass(frozen=True)
class PgcidlOptions:
    """PG-CIDL's options. A penalty that is None is chosen out of fold."""

    smoothing: str = one_of("auto", "on", "off", default="auto")
    penalty: float | None = chosen(lambda size: 0 <= size < torch.inf, "0 or more")
    order_weight: float = non_negative(4.0)
    false_alarms: float | None = chosen(lambda share: 0 < share < 1, "between 0 and 1")
    site_penalty: float | None = chosen(lambda size: 0 <= size < torch.inf, "0 or more")


class _ScaledRows(NamedTuple):
    """K rows in the logits' units, their `sharpness` (K,), and the slides' `pooled` (B, K)."""

    evidence: Evidence
    sharpness: Tensor
    pooled: Tensor


def sample_size(task: Task, sizes: Sequence[int]) -> int:
    """The most tiles that stand in for one of the training slides, which have these `sizes`."""
    columns = 2 * len(_PENALTIES) * INNER_FOLDS * len(task.lesion_classes)
    # The gradient keeps several copies of each tile's evidence.
    return tiles_per_slide(sizes, task.in_features + 3 * columns)


class Fitting:
    """One fit. It learns from a sample of each large slide, which a few passes improve.

    A pilot model shows which tiles decide a slide, and the next sample holds those.
    """

    def __init__(self, training: Training, task: Task, options: PgcidlOptions) -> None:
        self.training = training
        self.task = task
        self.options = options
        count = sample_size(task, training.sizes)
        self._sampler = Sampler(training.sizes, count, task.in_features, training.rng)
        self._cohort, self._tiles = Cohort.surveyed(training.bags(), self._sampler)
        self._is_sampled = max(training.sizes) > count
        self._smooths = False

    def fit(self) -> tuple[dict[str, Tensor], Tensor]:
        """The model's state, and the slides' logits (B, C) from the copies that never saw them."""
        task = self.task
        start = self._choose_smoothing_and_tiles()
        parts: list[_ScaledRows] = []
        tumour_row = None
        if task.shows_tumour:
            evidence, scaled = self._tumour(start)
            tumour_row = evidence.rows[0, WHOLE, 0]
            parts.append(scaled)
        if len(task.lesion_classes) > 1:
            question = Question.of_class(task, self._cohort.labels, self.options.order_weight)
            if tumour_row is not None:
                start = self._zeros(question.rows)
                if self._is_sampled:
                    pilot = self._pilot(question, self._tiles, start, tumour_row)
                    self._resample(pilot.plus(tumour_row))
            evidence, _ = self._answer(question, start, tumour_row)
            parts.append(self._scaled(question, evidence))

        scores = Evidence(
            torch.cat([part.evidence.rows for part in parts], 2),
            torch.cat([part.evidence.biases for part in parts], 2),
            self._cohort.folds,
        )
        state = {
            "weight": scores.rows[0, WHOLE],
            "bias": scores.biases[0, WHOLE],
            "sharpness": torch.cat([part.sharpness for part in parts]),
            "smooths": torch.tensor(self._smooths),
        }
        if self.training.wants_map:
            mapping = Mapping(
                self.training.bags, self._cohort, task, scores, self._smooths, self._tiles
            )
            settings, rows, offsets = mapping.fit(state["sharpness"])
            state |= settings._asdict()
            state |= {"microenvironment": rows, "microenvironment_offsets": offsets}
        pooled = torch.cat([part.pooled for part in parts], 1)
        return state, task.by_class(lesion_logits(pooled, Layout.of(task)))

    def _choose_smoothing_and_tiles(self) -> Evidence:
        """Fit the pilot, and let it decide on smoothing and draw the sample that is learnt from.

        All training slides must be scored alike, so one without positions rules smoothing out.
        Later fits start from the pilot, as from 0 they may miss a thousandth of a slide.
        """
        cohort = self._cohort
        task = replace(self.task, is_outlined=False)  # only slides without a mark can tell
        smoothing = self.options.smoothing if cohort.has_positions else "off"
        question = Question.of_class(task, cohort.labels, 0)
        if task.shows_tumour:
            question = Question.of_tumour(task, cohort.labels)
        start = self._zeros(question.rows)
        if self._is_sampled:
            # At their true weights, the few tiles of a small lesion would not be noticed.
            start = self._pilot(question, self._tiles.evened(), start)
            self._resample(start)
            start = self._second_pilot(question, start)
        pilot = start
        if smoothing == "auto" and not self._is_sampled:
            pilot = self._pilot(question, self._tiles, pilot)
        self._smooths = smoothing == "on"
        if smoothing == "auto":
            self._smooths = self._gains_from_smoothing(pilot, has_marks(cohort.labels, task))
        if self._is_sampled or self._smooths:
            self._resample(pilot)
        return start

    def _gains_from_smoothing(self, pilot: Evidence, marks: Tensor) -> bool:
        """Whether smoothing brings out lesions clearly more than it does other tissue."""
        gains: list[tuple[float, bool]] = []
        for bag, copy, has in zip(self._bags(), self._cohort.folds, marks.tolist(), strict=True):
            if bag.cells is not None:
                values = project([bag], pilot.rows[0, copy].to(bag.stored))
                gains += zip(gain_from_layout(values, bag.cells).tolist(), has, strict=True)
        return lesions_lie_together(gains)

    def _tumour(self, start: Evidence) -> tuple[Evidence, _ScaledRows]:
        """Find the tumour from the slides' labels, and then learn it again tile by tile."""
        if self.task.normal_class is None:
            learner = TumourLearner(self._cohort, self._tiles, self._penalties()[0])
            evidence = learner.from_outlines(self._zeros(1))
            pooled = self._tiles.pooled(evidence.held_out(self._tiles))
            return evidence, _ScaledRows(evidence, torch.ones(1), pooled[:, 0])
        question = Question.of_tumour(self.task, self._cohort.labels)
        evidence, penalty = self._answer(question, start)
        learner = TumourLearner(self._cohort, self._tiles, penalty)
        evidence = learner.from_own_map(evidence, question.labels == 1)
        return evidence, self._scaled(question, evidence)

    def _answer(
        self, question: Question, start: Evidence, within: Tensor | None = None
    ) -> tuple[Evidence, Penalty]:
        """Fit the rows at the mean of the penalties, each weighed by its out-of-fold likelihood."""
        penalties = self._penalties()
        trials = start.inner_copies(len(penalties))
        loss = self._loss(question, self._tiles, trials, within)
        trials = fit_evidence(loss, trials, penalties, self._cohort, is_rough=True).plus(within)
        losses = question.decide(self._tiles, trials.held_out(self._tiles)).loss
        sizes, whitenings, sites = losses.new_tensor(penalties).T
        if within is None:  # these rows draw the map
            is_plainest = (sizes == sizes.max()) & (whitenings == 0)
            losses = losses - math.log(_PLAINEST_ODDS) * is_plainest
        credit = (-losses).softmax(0)
        means = (credit @ sizes.log()).exp(), credit @ whitenings, credit @ sites
        penalty = Penalty(*map(float, means))
        loss = self._loss(question, self._tiles, start, within)
        return fit_evidence(loss, start, [penalty], self._cohort).plus(within), penalty

    def _zeros(self, rows: int) -> Evidence:
        return untrained(rows, self.task.in_features, self._cohort.folds)

    def _second_pilot(self, question: Question, first: Evidence) -> Evidence:
        """The better, out of fold, of going on from the first pilot and of starting anew.

        The first may have found a tiny lesion, or only learnt some unusual tiles by heart.
        """
        rows = torch.cat([first.rows, torch.zeros_like(first.rows)])
        biases = torch.cat([first.biases, torch.zeros_like(first.biases)])
        both = self._pilot(question, self._tiles, Evidence(rows, biases, first.folds))
        losses = question.decide(self._tiles, both.held_out(self._tiles)).loss
        best = losses.argmin(keepdim=True, dim=0)
        return Evidence(both.rows[best], both.biases[best], first.folds)

    def _pilot(
        self, question: Question, tiles: Sample, start: Evidence, within: Tensor | None = None
    ) -> Evidence:
        loss = self._loss(question, tiles, start, within)
        return fit_evidence(loss, start, [_PILOT], self._cohort, is_rough=True)

    def _loss(
        self, question: Question, tiles: Sample, start: Evidence, within: Tensor | None
    ) -> Callable[[Evidence], Tensor]:
        """Each copy's loss on the question.

        The row `within` is added to each, free of the penalty, so that classes are read in tumour.
        """
        evens_sites = self.options.site_penalty != 0
        weights = self._cohort.weights(question.labels, start.learners, evens_sites)[:, None]

        def loss(evidence: Evidence) -> Tensor:
            return (question.losses(evidence.plus(within).pooled(tiles)) * weights).sum(0)

        return loss

    def _scaled(self, question: Question, evidence: Evidence) -> _ScaledRows:
        emphasis = None
        if not self.training.balanced:
            counts = self._cohort.labels.bincount()
            shares = torch.from_numpy(shrunk_shares(counts.numpy()))
            emphasis = (shares / counts)[self._cohort.labels]
        decision = question.decide(self._tiles, evidence.held_out(self._tiles), emphasis)
        gain = float(decision.gain)
        biases = gain * evidence.biases + decision.biases.float()
        scaled = Evidence(gain * evidence.rows, biases, evidence.folds)
        sharpness = decision.sharpness.float().expand(question.rows)
        return _ScaledRows(scaled, sharpness, decision.pooled[:, 0])

    def _penalties(self) -> list[Penalty]:
        given = self.options.penalty
        shapes: Iterable[tuple[float, float]] = _PENALTIES
        if given is not None:
            size = max(given, _LEAST_PENALTY)
            shapes = dict.fromkeys((size, whitening) for _, whitening in _PENALTIES)
        sites = [0.0, _SITE_PENALTY]
        if self.options.site_penalty is not None:
            sites = [self.options.site_penalty]
        if len(set(self._cohort.sites) - {""}) < 2:
            sites = [0.0]
        return [Penalty(size, whitening, site) for size, whitening in shapes for site in sites]

    def _resample(self, pilot: Evidence) -> None:
        del self._tiles  # to make room
        self._tiles = self._sampler.draw(self._bags(), pilot.rows.flatten(0, 2), self._smooths)

    def _bags(self) -> Iterator[Bag]:
        return (bag for bag, _ in self.training.bags())
