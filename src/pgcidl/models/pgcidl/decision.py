"""Step 3 of `pgcidl-v2`: the logits from a slide's presence, composition and grades."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.models.contract import Task
from pgcidl.models.minimising import minimised
from pgcidl.models.pgcidl.anchored_weighting import WeightedGroups


class Findings(NamedTuple):
    """All that the decision knows of slides (B, ...), or each tile's part of that (N, ...).

    `presence` (K) is the peak above its level, `composition` (K) the groups' weighted evidence,
    and `grades` (G) their weighted evidence for each class of lesion.
    """

    presence: Tensor
    composition: Tensor
    grades: Tensor


@dataclass(frozen=True)
class Decision:
    """The few numbers that turn findings into logits, in one vector of `values`.

    The gains of presence, composition and grades are stored as logarithms, so more evidence can
    only raise its class. Then come each class's bias, and each grade's gain on composition.
    """

    values: Tensor
    task: Task

    @staticmethod
    def size(task: Task) -> int:
        return 3 + task.classes + grade_count(task)

    @property
    def bias(self) -> Tensor:
        return self.values[3 : 3 + self.task.classes]

    def logits(self, slides: Findings) -> Tensor:
        """(B, C). A lesion's class has the lesion's log-odds plus its log-share among lesions."""
        marks, grades = self._terms(slides)
        return self.bias + by_class(marks + grades - self._normaliser(grades), self.task)

    def contributions(self, tiles: Findings, shares: Tensor) -> Tensor:
        """Each tile's part of one slide's logits (N, C). `shares` (N,) are the tiles' weights."""
        marks, grades = self._terms(tiles)
        normaliser = self._normaliser(grades.sum(0, keepdim=True))
        return by_class(marks + grades - shares[:, None] * normaliser, self.task)

    def _terms(self, found: Findings) -> tuple[Tensor, Tensor]:
        presence, composition, grades = self.values[:3].exp()
        marks = presence * found.presence + composition * found.composition
        if not grade_count(self.task):
            return marks, torch.zeros_like(marks[:, :1])
        by_size = self.values[3 + self.task.classes :] * found.composition
        return marks, grades * found.grades + by_size

    def _normaliser(self, grades: Tensor) -> Tensor:
        """What keeps the choice of grade from changing the odds of a lesion."""
        if not grade_count(self.task):
            return grades
        bias = self.bias[lesion_classes(self.task)]
        return (grades + bias.log_softmax(0)).logsumexp(1, keepdim=True)


def lesion_classes(task: Task) -> list[int]:
    return [index for index in range(task.classes) if index != task.normal_class]


def grade_count(task: Task) -> int:
    """How many classes are told apart within the tumour: none without a normal class."""
    return 0 if task.normal_class is None or task.classes == 2 else task.classes - 1


def by_class(by_lesion: Tensor, task: Task) -> Tensor:
    """Insert zeros for the normal class, if there is one: (..., C − 1) -> (..., C)."""
    if (normal := task.normal_class) is None:
        return by_lesion
    before, after = by_lesion[..., :normal], by_lesion[..., normal:]
    return torch.cat([before, torch.zeros_like(by_lesion[..., :1]), after], -1)


def tile_shares(groups: WeightedGroups, factors: Tensor, present: Tensor) -> Tensor:
    """Each tile's part of its group's weight: (B, N), with a sum of 1."""
    return (groups.weights / groups.sizes).gather(1, factors) * present


def fit_decision(slides: Findings, labels: Tensor, weights: Tensor, task: Task) -> Tensor:
    """The most probable `Decision.values`, under a standard normal prior on all but the biases."""
    precision = slides.presence.new_ones(Decision.size(task))
    precision[3 : 3 + task.classes] = 0.01

    def surprise(values: Tensor) -> Tensor:
        logits = Decision(values, task).logits(slides)
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return (losses @ weights + precision @ values.square() / 2) / len(labels)

    return minimised(surprise, 0 * precision)
