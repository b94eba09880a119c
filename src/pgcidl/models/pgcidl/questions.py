"""The two questions that slide labels can answer: is there tumour, and of which class?"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pgcidl.models.contract import Task
from pgcidl.models.minimising import minimised
from pgcidl.models.pgcidl.samples import Sample
from pgcidl.models.pgcidl.scores import has_marks

_USUAL_STEEPNESS = 2.0
_WRONG_LABELS = 0.05


class Decision(NamedTuple):
    """How each of P penalties' evidence becomes scores: times the `gain`, plus the `biases` (P, K).

    The slides' `pooled` scores (B, P, K) are the soft maximum at the `sharpness` (P,), and `loss`
    (P,) is their negative log-likelihood.
    """

    gain: Tensor
    biases: Tensor
    sharpness: Tensor
    pooled: Tensor
    loss: Tensor


@dataclass(frozen=True)
class Question:
    """Which class of the `task` each slide has: `labels` (B,), or -1 where that is not asked."""

    task: Task
    labels: Tensor
    order_weight: float = 0.0

    @classmethod
    def of_tumour(cls, task: Task, labels: Tensor) -> Self:
        return cls(Task(task.in_features, 2, normal_class=0), has_marks(labels, task)[:, 0].long())

    @classmethod
    def of_class(cls, task: Task, labels: Tensor, order_weight: float) -> Self:
        lesions = task.lesion_classes
        places = [lesions.index(label) if label in lesions else -1 for label in labels.tolist()]
        has_order = task.ordinal and len(lesions) > 2
        weight = order_weight if has_order else 0.0
        return cls(Task(task.in_features, len(lesions)), torch.tensor(places), weight)

    @property
    def rows(self) -> int:
        return len(self.task.lesion_classes)

    def losses(self, pooled: Tensor) -> Tensor:
        """Each slide's loss, from its pooled evidence: (B, P, copies, K) -> (B, P, copies)."""
        logits = self.task.by_class(pooled)
        truth = self._truth[:, None, None]
        losses = -(truth * logits.log_softmax(-1)).sum(-1)
        if self.order_weight:  # the squared earth mover's distance (Hou, Yu and Samaras 2016)
            distances = (logits.softmax(-1) - truth).cumsum(-1).square().sum(-1)
            losses = losses + self.order_weight * distances
        return losses

    def decide(self, tiles: Sample, evidence: Tensor, emphasis: Tensor | None = None) -> Decision:
        """The most probable decision, given the tiles' out-of-fold `evidence` (S, P, K).

        The slides count by their `emphasis` (B,). Without one, all classes count equally.
        """
        evidence = evidence.double()
        truth = self._truth.double()
        if emphasis is None:
            emphasis = truth @ (1 / truth.sum(0).clamp(min=1))
        weights = emphasis * truth.sum(1)
        weights = weights * truth.sum() / weights.sum()

        def decided(values: Tensor) -> Decision:
            gain = values[:, :1].exp()
            steepness = _USUAL_STEEPNESS * values[:, 1:2].exp()
            biases = values[:, 2:]
            pooled = gain * tiles.pooled(steepness * evidence) / steepness + biases
            chances = (truth[:, None] * self.task.by_class(pooled).softmax(-1)).sum(-1)
            # Some labels are wrong, and one slide with a missed lesion must not move the threshold.
            chances = (1 - _WRONG_LABELS) * chances + _WRONG_LABELS / self.task.classes
            loss = -weights @ chances.log()
            return Decision(gain[:, 0], biases, (steepness / gain)[:, 0], pooled, loss)

        # A normal prior: the gain may well be off by a factor of e, and the steepness by √e.
        precisions = evidence.new_tensor([1, 4, *[0.01] * self.rows])

        def cost(values: Tensor) -> Tensor:
            prior = values.square() @ precisions / 2
            return (decided(values).loss + prior) / len(truth)

        return decided(minimised(cost, evidence.new_zeros(evidence.shape[1], len(precisions))))

    @property
    def _truth(self) -> Tensor:
        return (self.labels[:, None] == torch.arange(self.task.classes)).float()
