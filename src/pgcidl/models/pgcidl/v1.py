"""`pgcidl-v1`: PG-CIDL's three steps, rebuilt so that the tumour group is the lesion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.bag import Bag, padded, project
from pgcidl.models.contract import (
    CellRows,
    Grouping,
    LabelledBags,
    Progress,
    Recipe,
    SlideOutput,
    Task,
)
from pgcidl.models.options import non_negative, one_of
from pgcidl.models.pgcidl import anchored_grouping
from pgcidl.models.pgcidl.anchored_weighting import WeightedGroups, weigh_groups
from pgcidl.models.pgcidl.decision import lesion_classes
from pgcidl.models.pgcidl.losses import order_losses, rehearsal_loss
from pgcidl.models.pgcidl.smoothing import GAIN, Smoother, stacked_cells
from pgcidl.models.pgcidl.smoothing_choice import SmoothingModel
from pgcidl.models.pgcidl.whitening import partial_whitening, second_moment

_BIAS_GAIN = 10  # Adam moves all parameters alike, and a bias has much further to go than a weight
_SAMPLED_TILES = 2000  # of each slide, for the whitening and the range of normal tissue


@dataclass(frozen=True)
class Evidence:
    """The tiles' evidence for each of K lesion classes.

    `values` (N, K) are log-odds, `scores` are the same in standard deviations of normal tissue, and
    `bias` is (K,).
    """

    values: Tensor
    scores: Tensor
    bias: Tensor
    smoothed: bool


@dataclass(frozen=True, kw_only=True)
class V1Output(SlideOutput):
    """An output with its evidence. One fold's own also has what removing tiles starts from.

    That is `unsmoothed` (N, 2K), the values and then the same divided by the spread of normal
    tissue, and `offset` (K,), which makes scores of the latter.
    """

    evidence: Evidence
    unsmoothed: Tensor | None = None
    offset: Tensor | None = None


class PgcidlV1(SmoothingModel):
    """PG-CIDL with a linear score for each tile, and groups anchored at normal tissue.

    Tile i has the evidence e_i = A z_i, with one row of A for each lesion class, smoothed over its
    neighbours.

    1. Group the tiles along those rows, so under W = AᵀA. There is no tumour group unless some
       tiles score beyond normal tissue.
    2. D_k = π_k Σ_c exp(b_c + mean of e_c in group k), with π_k the group's share of the tiles:
       the odds of a lesion that masking the group would take away. w_k = D_k / Σ D.
    3. logit_c = b_c + Σ_k w_k (mean of e_c in group k − log(w_k / π_k)), and 0 for normal.

    docs/other-versions.md gives the reasons, and the differences from the paper.
    """

    @dataclass(frozen=True)
    class Options:
        smoothing: str = one_of("auto", "on", "off", default="auto")
        penalty: float = non_negative(0.15)
        order_weight: float = non_negative(4.0)

    options: Options
    score_name = "Evidence for {label} (tissue without it scores about 0)"
    map_caveat = (
        "Red is tissue that scores beyond the training slides of the other classes, and blue is "
        "tissue whose score is raised but falls short. The model learnt this from slide labels "
        "alone: it marks whatever tells the classes apart."
    )
    scores_tiles_alone = True
    needs_classes = has_cell_rows = True
    whitening: Tensor
    centre: Tensor
    spread: Tensor
    lesion_classes: Tensor
    default_recipe = Recipe(
        epochs=20,
        optimiser=partial(torch.optim.Adam, fused=True),
        learning_rate=8e-3,
        slides_per_step=4,
        joins_small_bags=True,
        schedule=lambda progress: 1 - progress.done,
        chooses_from=1.0,  # the penalty does what stopping early would do
    )

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        lesions = lesion_classes(task)
        self.classifier = nn.Linear(task.in_features, len(lesions), bias=False)
        self.bias = nn.Parameter(torch.zeros(len(lesions)))
        self.ungrouped_bias = nn.Parameter(torch.zeros(len(lesions)))
        self.register_buffer("lesion_classes", torch.tensor(lesions), persistent=False)
        self.register_buffer("whitening", torch.eye(task.in_features))
        self.register_buffer("centre", torch.zeros(len(lesions)))
        self.register_buffer("spread", torch.ones(len(lesions)))
        self._seen: list[tuple[Tensor, Tensor]] = []

    def forward(self, features: Tensor, cells: Tensor | None = None) -> V1Output:
        self.check_bag(features)
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        smoother = Smoother(cells, features.dtype) if self.smooths and cells is not None else None
        with torch.autocast(features.device.type, enabled=False):
            plain = features @ self._mark_rows().T
            values = smoother(plain) if smoother else plain
            scores = (values - self.centre) / self.spread
            evidence = Evidence(values, scores, _BIAS_GAIN * self.bias, smoother is not None)
            output, shares = self._decide(evidence)
            vector = (smoother.transposed(shares) if smoother else shares) @ features
        unsmoothed, offset = torch.cat([plain, plain / self.spread], 1), -self.centre / self.spread
        return replace(output, vector=vector, unsmoothed=unsmoothed, offset=offset)

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        return self._batch_logits(bags, *self._batch_values(bags))

    def combine(self, outputs: Sequence[Any]) -> SlideOutput:
        """Average the evidence and group once, so that the joint map is the joint decision."""
        parts = [output.evidence for output in outputs]
        values, scores, bias = (
            torch.stack([getattr(part, name) for part in parts]).mean(0)
            for name in ("values", "scores", "bias")
        )
        return self._decide(Evidence(values, scores, bias, any(p.smoothed for p in parts)))[0]

    def logits_of_parts(
        self, outputs: Sequence[Any], cells: Tensor | None, kept: Tensor
    ) -> Tensor | None:
        """Smooth and group the kept tiles' evidence again. Both are as in `combine`."""
        smoothed = [output.unsmoothed for output in outputs if output.evidence.smoothed]
        total: Any = sum(output.unsmoothed for output in outputs if not output.evidence.smoothed)
        if smoothed and cells is not None:  # smoothing is linear, so the folds can share one
            if (smoother := Smoother(cells, smoothed[0].dtype)).has_shared_cells:
                return None
            total = total + smoother.within(torch.stack(smoothed).sum(0), kept)
        values, scaled = (total / len(outputs)).expand(*kept.shape, -1).chunk(2, -1)
        scores = scaled + torch.stack([output.offset for output in outputs]).mean(0)
        bias = torch.stack([output.evidence.bias for output in outputs]).mean(0)
        return self._by_class(_group(values, scores, kept, bias, bool(smoothed))[1].logits)

    def cell_rows(self) -> CellRows:
        rows = self._mark_rows().T * (GAIN if self.smooths else 1) / self.spread
        terms = torch.cat([rows, -(self.centre / self.spread)[None]])
        by_class = self._by_class(terms, normal=-terms.mean(1, keepdim=True)).T
        return CellRows(by_class[:, :-1], by_class[:, -1])

    def _decide(self, evidence: Evidence) -> tuple[V1Output, Tensor]:
        """Steps 1 to 3: the output, still without its vector, and each tile's weight (N,)."""
        values, scores, bias = evidence.values, evidence.scores, evidence.bias
        every = values.new_ones(len(values), dtype=torch.bool)
        factors, groups = _group(values, scores, every, bias, evidence.smoothed)
        shares = (groups.weights / groups.sizes)[factors]
        output = V1Output(
            logits=self._by_class(groups.logits),
            vector=values.new_empty(0),
            scores=self._by_class(scores, normal=-scores.amax(1, keepdim=True)),
            bias=self._by_class(bias),
            contributions=self._by_class(shares[:, None] * (values - groups.costs[factors, None])),
            grouping=Grouping(factors, functional.softplus(groups.log_odds), groups.weights),
            evidence=evidence,
        )
        return output, shares.to(values.dtype)

    def _batch_values(self, bags: Sequence[Bag]) -> tuple[Tensor, Tensor]:
        """The evidence of several slides (B, N, K), and the mask of the tiles that each has."""
        with torch.autocast(self.centre.device.type, enabled=False):
            values = project(bags, self._mark_rows())
            if self.smooths and any(bag.cells is not None for bag in bags):
                values = Smoother(stacked_cells(bags), values.dtype)(values)
        (values,), present = padded(bags, values)
        return values, present

    def _batch_logits(self, bags: Sequence[Bag], values: Tensor, present: Tensor) -> Tensor:
        smoothed = np.logical_and(self.uses_cells, [bag.cells is not None for bag in bags])
        scores = (values.detach() - self.centre) / self.spread
        _, groups = _group(values, scores, present, _BIAS_GAIN * self.bias, smoothed)
        return self._by_class(groups.logits)

    def _by_class(self, by_lesion: Tensor, normal: Tensor | float = 0.0) -> Tensor:
        """Insert the normal class's column among the lesion classes': (..., K) -> (..., C)."""
        filled = self.centre.new_zeros(*by_lesion.shape[:-1], self.task.classes) + normal
        return filled.index_copy(-1, self.lesion_classes, by_lesion.to(filled.dtype))

    @torch.no_grad()
    def prepare(self, training: LabelledBags) -> None:
        """Fit the whitening, and turn smoothing off if any slide lacks positions."""

        def samples() -> Iterable[Tensor]:
            for bag, _ in training:
                self._stop_smoothing_if_unplaced(bag)
                yield replace(bag, stored=bag.stored[:: _stride(bag.tiles)]).features

        self.whitening.copy_(partial_whitening(second_moment(samples())))

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        """The task's loss, and each class against the rest with every tile as its own group.

        The second term finds a lesion that no group holds yet, and gives each class's row the
        same meaning whether or not there is a normal class.
        """
        values, present = self._batch_values(bags)
        has_lesion = labels[:, None] == self.lesion_classes
        self._note(values, present, has_lesion)
        logits = self._batch_logits(bags, values, present)
        grouped = self.task.loss(logits, labels)
        penalty = self.options.penalty * self.classifier.weight.square().sum()
        loss = (grouped + self._ungrouped_loss(values, present, has_lesion)) / 2 + penalty
        if self.task.ordinal and self.task.classes > 2:
            truth = functional.one_hot(labels, self.task.classes)
            loss = loss + self.options.order_weight * order_losses(logits, truth).mean()
        return loss

    def _ungrouped_loss(self, values: Tensor, present: Tensor, has_lesion: Tensor) -> Tensor:
        totals = values.masked_fill(~present[..., None], -torch.inf).logsumexp(1)
        pooled = totals - present.sum(1, keepdim=True).to(totals.dtype).log()
        return functional.binary_cross_entropy_with_logits(
            pooled + _BIAS_GAIN * self.ungrouped_bias, has_lesion.to(pooled.dtype), reduction="sum"
        ) / len(values)

    @torch.no_grad()
    def lesion_chances(self, bag: Bag, label: int) -> Tensor:
        (values,), _ = self._batch_values([bag])
        return values.softmax(0)[:, self._marks_of(label)].sum(1)

    def rehearsal_loss(self, features: Tensor, labels: Tensor, in_lesion: Tensor) -> Tensor:
        has_lesion = labels[:, None] == self.lesion_classes
        return rehearsal_loss(features @ self._mark_rows().T, has_lesion, in_lesion)

    def _mark_rows(self) -> Tensor:
        return self.classifier.weight @ self.whitening

    def _note(self, values: Tensor, present: Tensor, has_lesion: Tensor) -> None:
        """Keep a sample of a batch's tiles, each with its slide's lesion, for `end_epoch`."""
        places = torch.arange(present.shape[1], device=present.device)
        sampled = present & (places % _stride(present.sum(1, keepdim=True)) == 0)
        slides, tiles = sampled.nonzero(as_tuple=True)
        self._seen.append((values.detach()[slides, tiles], has_lesion[slides]))

    @torch.no_grad()
    def end_epoch(self, plain: LabelledBags | None = None) -> None:
        """Measure normal tissue: for each lesion class, the tiles of the slides without it."""
        if plain is not None:
            self._seen = []
            for bag, label in plain:
                self._note(*self._batch_values([bag]), self._marks_of(label)[None])
        if not self._seen:
            return
        values, has_lesion = map(torch.cat, zip(*self._seen, strict=True))
        for index in range(len(self.lesion_classes)):
            if len(without := values[~has_lesion[:, index], index]):
                centre, spread = anchored_grouping.normal_range(without)
                self.centre[index], self.spread[index] = centre, spread if spread > 0 else 1
        self._seen = []

    def _start(self) -> None:
        self.classifier.reset_parameters()

    def _marks_of(self, label: int) -> Tensor:
        return self.lesion_classes == label


def _group(
    values: Tensor, scores: Tensor, present: Tensor, bias: Tensor, smoothed: ArrayLike
) -> tuple[Tensor, WeightedGroups]:
    """Steps 1 to 3 for slides' evidence (..., N, K): each tile's factor, and the groups."""
    top_scores = scores.amax(-1).masked_fill(~present, -torch.inf)
    factors = anchored_grouping.factors_of(top_scores, smoothed=smoothed)
    return factors, weigh_groups(values, factors, present, bias)


def _stride(tiles: Any) -> Any:
    """The step between the sampled tiles of a slide that has this many."""
    return 1 + tiles // _SAMPLED_TILES
