"""Clustering-constrained attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.abilities import shuffled_steps
from pgcidl.models.bag import Bag, joined, padded
from pgcidl.models.baselines.base import Baseline, adam
from pgcidl.models.baselines.layers import WIDTH, ByteDropout, Gate, attention_pooling
from pgcidl.models.contract import Pooling, Progress, Recipe, SlideOutput, Task, Traits
from pgcidl.models.options import at_least_one, one_of

_DROPOUT = 0.25
_RANKED = 8
_BAG_WEIGHT = 0.7


class ClamSingleBranch(Baseline):
    """CLAM-SB: gated attention pooling, with an auxiliary loss on single tiles.

    Lu, Williamson, Chen, Chen, Barbieri and Mahmood, "Data-efficient and weakly supervised
    computational pathology on whole-slide images", Nature Biomedical Engineering 5, 2021.

    Gated attention pools h = ReLU(Lin z). The loss is 0.7 of the cross-entropy, and 0.3 of a side
    task: a linear head for the slide's class must tell its 8 most attended tiles from its 8 least.
    In subtyping mode each other class's head must also reject that class's top 8. The heatmap is
    the attention before its softmax.

    Departures: subtyping is on by default for more than two classes, and a bag of under 16 tiles
    ranks half of them each way. A large cohort of small bags has several in a step. A number or a
    risk has no side task, and its slides are drawn evenly.
    """

    @dataclass(frozen=True)
    class Options:
        attention: int = at_least_one(256)
        subtyping: str = one_of("auto", "on", "off", default="auto")
        instance_loss: str = one_of("svm", "cross-entropy", default="svm")

    options: Options
    traits = Traits(
        citation="Lu et al. 2021",
        score_name="Attention logit",
        score_kind="attention logit",
        scores_tiles_alone=True,
    )
    branch_per_class = False
    recipe = Recipe(200, adam(1e-5), 2e-4, patience=20, min_epochs=50, joins_small_bags=True)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        branches = task.classes if self.branch_per_class else 1
        self.embed = nn.Sequential(
            nn.Linear(task.in_features, WIDTH), nn.ReLU(inplace=True), ByteDropout(_DROPOUT)
        )
        self.attend = Gate(WIDTH, options.attention, branches, _DROPOUT)
        self.classifier = nn.Linear(WIDTH, task.classes)
        self.instance_heads = nn.Linear(WIDTH, 2 * task.classes)

    def read(self, features: Tensor) -> SlideOutput:
        hidden = self.embed(features)
        scores = self.attend(hidden)
        output = attention_pooling(hidden, scores, self.classifier, tiles_alone=True)
        return replace(output, scores=scores)

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        pooling, _, present = self._read_batch(bags)
        return pooling.logits(present)

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        pooling, leads, present = self._read_batch(bags)
        bag_loss = self.task.loss(pooling.logits(present), labels)
        if self.task.is_number:
            return bag_loss
        instance_loss = self._instance_loss(pooling.attention.detach(), leads, present, labels)
        return _BAG_WEIGHT * bag_loss + (1 - _BAG_WEIGHT) * instance_loss

    def _read_batch(self, bags: Sequence[Bag]) -> tuple[Pooling, Tensor, Tensor]:
        """The pooling, how far each class's head favours its class (B, N, C), and the mask."""
        hidden = self.embed(joined(bags))
        against, in_favour = self.instance_heads(hidden).unflatten(1, (-1, 2)).unbind(2)
        tables = self.attend(hidden), hidden @ self.classifier.weight.T, in_favour - against
        (attention, values, leads), present = padded(bags, *tables)
        return Pooling(attention, values, self.classifier.bias), leads, present

    def _instance_loss(
        self, attention: Tensor, leads: Tensor, present: Tensor, labels: Tensor
    ) -> Tensor:
        classes = self.task.classes
        most = min(_RANKED, present.shape[1] // 2)
        counts = (present.sum(1, keepdim=True) // 2).clamp(max=_RANKED)
        is_ranked = torch.arange(most, device=counts.device) < counts

        def leads_of_top(scores: Tensor) -> Tensor:
            rows = scores.masked_fill(~present[..., None], -torch.inf).topk(most, 1).indices
            return leads.gather(1, rows.expand(-1, -1, classes))

        top = leads_of_top(attention)
        bottom = leads_of_top(-attention)
        cost = _smooth_svm if self.options.instance_loss == "svm" else functional.softplus
        is_label = functional.one_hot(labels, classes).bool()
        errors = torch.where(is_label[:, None], (cost(-top) + cost(bottom)) / 2, cost(top))
        by_head = (errors * is_ranked[..., None]).sum(1) / counts.clamp(min=1)
        if self.options.subtyping == "on" or (self.options.subtyping == "auto" and classes > 2):
            return by_head.mean()
        return by_head[is_label].mean()

    def steps(self, labels: Sequence[int], size: int, rng: np.random.Generator) -> list[list[int]]:
        """Sample slides with replacement, in inverse proportion to the size of their class."""
        if self.task.is_number:
            return shuffled_steps(len(labels), size, rng)
        chances = 1 / np.bincount(labels)[list(labels)]
        drawn = rng.choice(len(labels), len(labels), p=chances / chances.sum())
        return [drawn[step].tolist() for step in shuffled_steps(len(labels), size, rng)]


class ClamMultiBranch(ClamSingleBranch):
    """CLAM-MB (Lu et al. 2021): each class's logit comes from an attention branch of its own.

    The departures are those of `ClamSingleBranch`.
    """

    branch_per_class = True
    traits = replace(ClamSingleBranch.traits, needs_classes=True)


def _smooth_svm(lead_of_wrong_label: Tensor) -> Tensor:
    margin = 1 + lead_of_wrong_label
    is_far = lead_of_wrong_label.abs() >= math.log(1000)
    return torch.where(is_far, margin.relu(), functional.softplus(margin))
