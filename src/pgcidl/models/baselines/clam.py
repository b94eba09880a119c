"""Clustering-constrained attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.attention import Gate
from pgcidl.models.baselines.base import Baseline
from pgcidl.models.baselines.optimising import adam
from pgcidl.models.contract import Progress, Recipe, SlideOutput, Task
from pgcidl.models.options import at_least_one, one_of

_WIDTH, _DROPOUT, _RANKED, _BAG_WEIGHT = 512, 0.25, 8, 0.7


@dataclass(frozen=True, kw_only=True)
class _Output(SlideOutput):
    hidden: Tensor


class ClamSingleBranch(Baseline):
    """CLAM-SB: gated attention pooling, with an auxiliary loss on single tiles.

    Lu, Williamson, Chen, Chen, Barbieri and Mahmood, "Data-efficient and weakly supervised
    computational pathology on whole-slide images", Nature Biomedical Engineering 5, 2021.

    Gated attention pools h = ReLU(Lin z). The loss is 0.7 of the cross-entropy, and 0.3 of a side
    task: a linear head for the slide's class must tell its 8 most attended tiles from its 8 least.
    In subtyping mode each other class's head must also reject that class's top 8. The heatmap is
    the attention before its softmax.

    Departures: subtyping is on by default for more than two classes, and a bag of under 16 tiles
    ranks half of them each way.
    """

    @dataclass(frozen=True)
    class Options:
        attention: int = at_least_one(256)
        subtyping: str = one_of("auto", "on", "off", default="auto")
        instance_loss: str = one_of("svm", "cross-entropy", default="svm")

    options: Options
    score_name = "Attention logit"
    scores_are_signed = True
    branch_per_class: ClassVar[bool] = False
    default_recipe = Recipe(200, adam(1e-5), 2e-4, patience=20, min_epochs=50)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        branches = task.classes if self.branch_per_class else 1
        self.embed = nn.Sequential(
            nn.Linear(task.in_features, _WIDTH), nn.ReLU(), nn.Dropout(_DROPOUT)
        )
        self.attend = Gate(_WIDTH, options.attention, branches, _DROPOUT)
        self.classifier = nn.Linear(_WIDTH, task.classes)
        self.instance_heads = nn.Linear(_WIDTH, 2 * task.classes)

    def read(self, features: Tensor) -> _Output:
        hidden = self.embed(features)
        scores = self.attend(hidden)
        attention, bias = scores.softmax(0), self.classifier.bias
        parts = attention * (hidden @ self.classifier.weight.T)
        vector = (attention.T @ hidden).flatten()
        return _Output(bias + parts.sum(0), vector, scores, bias, parts, hidden=hidden)

    def slide_loss(self, features: Tensor, label: Tensor, progress: Progress) -> Tensor:
        output = self.read(features)
        bag_loss = self.task_loss(output.logits, label)
        return _BAG_WEIGHT * bag_loss + (1 - _BAG_WEIGHT) * self._instance_loss(output, int(label))

    def _instance_loss(self, output: _Output, label: int) -> Tensor:
        classes, count = self.task.classes, min(_RANKED, len(output.hidden) // 2)
        if not count:
            return output.logits.new_zeros(())
        ranking = output.scores.argsort(0).expand(-1, classes)

        def lead_of_class(rows: Tensor, head: int) -> Tensor:
            logits = self.instance_heads(output.hidden[rows[:, head]])
            return logits[:, 2 * head + 1] - logits[:, 2 * head]

        top, bottom = ranking[-count:], ranking[:count]
        errors = [torch.cat([-lead_of_class(top, label), lead_of_class(bottom, label)])]
        if self.options.subtyping == "on" or (self.options.subtyping == "auto" and classes > 2):
            errors += [lead_of_class(top, other) for other in range(classes) if other != label]
        cost = _smooth_svm if self.options.instance_loss == "svm" else functional.softplus
        return torch.stack([cost(lead).mean() for lead in errors]).mean()

    def steps(self, labels: Sequence[int], size: int, rng: np.random.Generator) -> list[list[int]]:
        """Sample slides with replacement, in inverse proportion to the size of their class."""
        chances = 1 / np.bincount(labels)[list(labels)]
        drawn = rng.choice(len(labels), len(labels), p=chances / chances.sum())
        return [drawn[step].tolist() for step in super().steps(labels, size, rng)]


class ClamMultiBranch(ClamSingleBranch):
    """CLAM-MB (Lu et al. 2021): each class's logit comes from an attention branch of its own.

    The departures are those of `ClamSingleBranch`.
    """

    branch_per_class = True


def _smooth_svm(lead_of_wrong_label: Tensor) -> Tensor:
    margin = 1 + lead_of_wrong_label
    is_far = lead_of_wrong_label.abs() >= math.log(1000)
    return torch.where(is_far, margin.relu(), functional.softplus(margin))
