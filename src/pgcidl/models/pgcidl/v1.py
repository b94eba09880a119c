"""The default model: PG-CIDL's three steps, rebuilt so that the tumour group is the lesion."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.contract import (
    Bag,
    Grouping,
    LabelledBags,
    Progress,
    Recipe,
    SlideModel,
    SlideOutput,
    Task,
)
from pgcidl.models.options import non_negative, one_of
from pgcidl.models.pgcidl import anchored_grouping
from pgcidl.models.pgcidl.grouping import group_sums
from pgcidl.models.pgcidl.smoothing import Smoother, gain_from_layout, lesions_lie_together
from pgcidl.models.pgcidl.whitening import partial_whitening

_BIAS_GAIN = 10  # Adam moves all parameters alike, and a bias has much further to go than a weight
_REHEARSED_MARGIN = 3.0  # the log-odds above normal tissue at which a tile is as likely lesion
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
    evidence: Evidence


class PgcidlV1(SlideModel):
    """PG-CIDL with a linear score for each tile, and groups anchored at normal tissue.

    Tile i has the evidence e_i = A z_i, with one row of A for each lesion class, smoothed over its
    neighbours.

    1. Group the tiles along those rows, so under W = AᵀA. There is no tumour group unless some
       tiles score beyond normal tissue.
    2. D_k = π_k Σ_c exp(b_c + mean of e_c in group k), with π_k the group's share of the tiles:
       the odds of a lesion that masking the group would take away. w_k = D_k / Σ D.
    3. logit_c = b_c + Σ_k w_k (mean of e_c in group k − log(w_k / π_k)), and 0 for normal.

    docs/method.md gives the reasons, and the differences from the paper.
    """

    @dataclass(frozen=True)
    class Options:
        smoothing: str = one_of("auto", "on", "off", default="auto")
        penalty: float = non_negative(0.15)
        order_weight: float = non_negative(4.0)

    options: Options
    score_name = "Evidence for {label}, in SDs of tissue without it"
    map_caveat = (
        "“Tumour” is tissue that scores beyond the training slides of the other classes, and "
        "“microenvironment” is tissue whose score is raised but falls short. The model learnt "
        "this from slide labels alone: it marks whatever tells the classes apart."
    )
    whitening: Tensor
    centre: Tensor
    spread: Tensor
    smooths: Tensor
    lesion_classes: Tensor
    default_recipe = Recipe(
        epochs=20,
        optimiser=torch.optim.Adam,
        learning_rate=8e-3,
        slides_per_step=4,
        schedule=lambda progress: 1 - progress.done,
        chooses_from=1.0,  # the penalty does what stopping early would do
    )

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        lesions = [index for index in range(task.classes) if index != task.normal_class]
        self.classifier = nn.Linear(task.in_features, len(lesions), bias=False)
        self.bias = nn.Parameter(torch.zeros(len(lesions)))
        self.ungrouped_bias = nn.Parameter(torch.zeros(len(lesions)))
        self.register_buffer("lesion_classes", torch.tensor(lesions), persistent=False)
        self.register_buffer("whitening", torch.eye(task.in_features))
        self.register_buffer("centre", torch.zeros(len(lesions)))
        self.register_buffer("spread", torch.ones(len(lesions)))
        self.register_buffer("smooths", torch.tensor(options.smoothing != "off"))
        self._choosing = options.smoothing == "auto"
        self._seen: list[tuple[Tensor, Tensor]] = []

    def forward(self, features: Tensor, cells: Tensor | None = None) -> V1Output:
        self.check_bag(features)
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        smoother = Smoother(cells, features.dtype) if self.smooths and cells is not None else None
        with torch.autocast(features.device.type, enabled=False):
            values = self._values(features)
            values = smoother(values) if smoother else values
            scores = (values - self.centre) / self.spread
            evidence = Evidence(values, scores, _BIAS_GAIN * self.bias, smoother is not None)
            output, shares = self._decide(evidence)
            vector = (smoother.transposed(shares) if smoother else shares) @ features
        return replace(output, vector=vector)

    @property
    def uses_cells(self) -> bool:
        return bool(self.smooths)

    def combine(self, outputs: Sequence[Any]) -> SlideOutput:
        """Average the evidence and group once, so that the joint map is the joint decision."""
        parts = [output.evidence for output in outputs]
        values, scores, bias = (
            torch.stack([getattr(part, name) for part in parts]).mean(0)
            for name in ("values", "scores", "bias")
        )
        return self._decide(Evidence(values, scores, bias, any(p.smoothed for p in parts)))[0]

    def _decide(self, evidence: Evidence) -> tuple[V1Output, Tensor]:
        """Steps 1 to 3: the output, still without its vector, and each tile's weight (N,)."""
        values, bias = evidence.values.double(), evidence.bias.double()
        top_scores = evidence.scores.amax(1)
        factors = anchored_grouping.factors_of(top_scores, smoothed=evidence.smoothed)
        sums, counts = group_sums(values, factors)
        sizes = counts.clamp(min=1)
        log_shares = (sizes / len(values)).log()
        log_odds = log_shares + (sums / sizes[:, None] + bias).logsumexp(1)
        log_odds = log_odds.masked_fill(counts == 0, -torch.inf)
        log_weights = log_odds.log_softmax(0)
        shares = (log_weights.exp() / sizes)[factors]
        # A group pays for the weight that it gets beyond its size, or noise would always win.
        contributions = shares[:, None] * (values - (log_weights - log_shares)[factors, None])
        output = V1Output(
            logits=self._by_class(bias + contributions.sum(0)),
            vector=values.new_empty(0),
            scores=self._by_class(evidence.scores, normal=-top_scores[:, None]),
            bias=self._by_class(bias),
            contributions=self._by_class(contributions),
            grouping=Grouping(factors, functional.softplus(log_odds), log_weights.exp()),
            evidence=evidence,
        )
        return output, shares.to(evidence.values.dtype)

    def _by_class(self, by_lesion: Tensor, normal: Tensor | float = 0.0) -> Tensor:
        """Insert the normal class's column among the lesion classes': (..., K) -> (..., C)."""
        filled = self.centre.new_zeros(*by_lesion.shape[:-1], self.task.classes) + normal
        return filled.index_copy(-1, self.lesion_classes, by_lesion.to(filled.dtype))

    @torch.no_grad()
    def prepare(self, training: LabelledBags) -> None:
        """Fit the whitening, and turn smoothing off if any slide lacks positions."""

        def samples() -> Iterable[Tensor]:
            for bag, _ in training:
                if bag.cells is None and len(bag.features) > 1:  # all must be scored alike
                    self.smooths.fill_(False)
                yield _subsample(bag.features)

        self.whitening.copy_(partial_whitening(samples()))

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        """The task's loss, and each class against the rest with every tile as its own group.

        The second term finds a lesion that no group holds yet, and gives each class's row the
        same meaning whether or not there is a normal class.
        """
        outputs = [self(bag.features, bag.cells) for bag in bags]
        has_lesion = labels[:, None] == self.lesion_classes
        values = [output.evidence.values for output in outputs]
        self._seen += zip(map(_subsample, values), has_lesion, strict=True)
        logits = torch.stack([output.logits for output in outputs])
        grouped = self.task.loss(logits, labels)
        penalty = self.options.penalty * self.classifier.weight.square().sum()
        loss = (grouped + self._ungrouped_loss(values, has_lesion)) / 2 + penalty
        if self.task.ordinal and self.task.classes > 2:
            loss = loss + self.options.order_weight * _order_loss(logits, labels)
        return loss

    def _ungrouped_loss(self, values: list[Tensor], has_lesion: Tensor) -> Tensor:
        pooled = torch.stack([tiles.logsumexp(0) - math.log(len(tiles)) for tiles in values])
        return functional.binary_cross_entropy_with_logits(
            pooled + _BIAS_GAIN * self.ungrouped_bias, has_lesion.to(pooled.dtype), reduction="sum"
        ) / len(values)

    @torch.no_grad()
    def lesion_chances(self, bag: Bag, label: int) -> Tensor:
        values = self(bag.features, bag.cells).evidence.values
        return values.softmax(0)[:, self.lesion_classes == label].sum(1)

    def rehearsal_loss(self, features: Tensor, labels: Tensor, in_lesion: Tensor) -> Tensor:
        """Binary cross-entropy of each class's lesion tiles against slides without that lesion.

        Evidence counts from the mean of the latter, so nothing is gained by shifting all tiles.
        """
        values, has_lesion = self._values(features), labels[:, None] == self.lesion_classes
        without = (~has_lesion).to(values.dtype)
        centre = (values * without).sum(0) / without.sum(0).clamp(min=1)
        losses = functional.binary_cross_entropy_with_logits(
            values - centre - _REHEARSED_MARGIN, 1 - without, reduction="none"
        )
        return (losses * (~has_lesion | in_lesion[:, None])).sum(1).mean()

    def _values(self, features: Tensor) -> Tensor:
        return features @ (self.classifier.weight @ self.whitening).T

    @torch.no_grad()
    def end_epoch(self, plain: LabelledBags | None = None) -> None:
        """Measure normal tissue: for each lesion class, the tiles of the slides without it."""
        if plain is not None:
            values = ((self(bag.features, bag.cells).evidence.values, y) for bag, y in plain)
            self._seen = [(_subsample(tiles), self.lesion_classes == y) for tiles, y in values]
        for index in range(len(self.lesion_classes)):
            if without := [tiles[:, index] for tiles, has in self._seen if not has[index]]:
                centre, spread = anchored_grouping.normal_range(torch.cat(without))
                self.centre[index], self.spread[index] = centre, spread if spread > 0 else 1
        self._seen = []

    @torch.no_grad()
    def begin_next_stage(self, training: LabelledBags, validation: LabelledBags) -> bool:
        """Train again without smoothing, unless the lesions found with it are contiguous.

        The validation loss cannot decide this, because smoothing also enlarges the logits.
        """
        choosing, self._choosing = self._choosing, False
        gains = self._gains(itertools.chain(training, validation))
        if not choosing or lesions_lie_together(gains):
            return False
        self.classifier.reset_parameters()
        self.smooths.fill_(False)
        return True

    def inherit(self, validated: Self) -> None:
        self.smooths.copy_(validated.smooths)
        self._choosing = False

    def _gains(self, slides: LabelledBags) -> Iterable[tuple[float, bool]]:
        for bag, label in slides:
            if bag.cells is not None:
                values = self(bag.features).evidence.values
                gains = gain_from_layout(values, bag.cells).tolist()
                yield from zip(gains, (self.lesion_classes == label).tolist(), strict=True)


def _order_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The squared earth mover's distance to the label (Hou, Yu and Samaras 2016): (B, C), (B,)."""
    gaps = logits.softmax(1) - functional.one_hot(labels, logits.shape[1])
    return gaps.cumsum(1).square().sum(1).mean()


def _subsample(values: Tensor) -> Tensor:
    return values.detach()[:: 1 + len(values) // _SAMPLED_TILES].clone()
