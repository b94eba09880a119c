"""The base class of the baselines, and the losses, optimisers and schedules that they share."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from pgcidl.models.bag import Bag
from pgcidl.models.contract import OptimiserFactory, Progress, SlideModel, SlideOutput, Traits

_LOOKAHEAD_STEPS = 6
_LOOKAHEAD_SHARE = 0.5


class Baseline(SlideModel):
    """A published model that does not use the tiles' positions.

    If it `depends_on_order`, it gets the tiles row by row, whichever tool stored them.
    """

    traits = Traits(score_name="Attention", score_kind="attention")
    depends_on_order = False

    @abstractmethod
    def read(self, features: Tensor) -> SlideOutput:
        """Run the network on (N, D). `scores` may be (N,), if one heatmap serves all classes."""

    def forward(self, features: Tensor, cells: Tensor | None = None) -> SlideOutput:
        self.check_bag(features)
        order = self._row_order(cells)
        output = self.read(features if order is None else features[order])
        scores = output.scores.reshape(len(features), -1).expand(-1, self.task.classes)
        if order is None:
            return replace(output, scores=scores)
        back = order.argsort()
        parts = None if output.contributions is None else output.contributions[back]
        return replace(output, scores=scores[back], contributions=parts)

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        slides = zip(bags, labels, strict=True)
        losses = [self.slide_loss(self.in_order(bag), label, progress) for bag, label in slides]
        return torch.stack(losses).mean()

    def slide_loss(self, features: Tensor, label: Tensor, progress: Progress) -> Tensor:
        """The loss of one slide. A step minimises the mean over its slides."""
        return self.task_loss(self.read(features).logits, label)

    def task_loss(self, logits: Tensor, label: Tensor) -> Tensor:
        """The mean loss of one slide's logits (C,), or of several guesses at it (K, C)."""
        guesses = torch.atleast_2d(logits)
        return self.task.loss(guesses, label.expand(len(guesses), *label.shape))

    def in_order(self, bag: Bag) -> Tensor:
        order = self._row_order(bag.cells)
        return bag.features if order is None else bag.features[order]

    @property
    def negative_class(self) -> int:
        """The index of the normal class, or else 0, which the authors' code takes to be normal."""
        return self.task.normal_class or 0

    def _row_order(self, cells: Tensor | None) -> Tensor | None:
        if cells is None or not self.depends_on_order:
            return None
        columns, rows = cells.T
        return (rows * (columns.max() + 1) + columns).argsort(stable=True)


def one_hot_bce(logits: Tensor, label: Tensor) -> Tensor:
    """Sigmoid cross-entropy, averaged over the classes."""
    target = functional.one_hot(label, len(logits)).to(logits.dtype)
    return functional.binary_cross_entropy_with_logits(logits, target)


def log_mean_sigmoid(*streams: Tensor) -> Tensor:
    """Logits whose softmax is the streams' mean sigmoid scores, divided by their sum."""
    return functional.logsigmoid(torch.stack(streams)).logsumexp(0)


def adam(weight_decay: float, **settings: Any) -> OptimiserFactory:
    """Make fused Adam optimisers: with one slide a step, the update can outweigh the gradient."""
    return partial(torch.optim.Adam, weight_decay=weight_decay, fused=True, **settings)


def with_lookahead(optimiser: Optimizer) -> Optimizer:
    """Add Lookahead (Zhang, Lucas, Hinton and Ba, NeurIPS 2019): every 6 steps, go halfway back."""
    fast = [parameter.detach() for group in optimiser.param_groups for parameter in group["params"]]
    slow = [weights.clone() for weights in fast]
    steps = itertools.count(1)

    def pull_back(*_: object) -> None:
        if next(steps) % _LOOKAHEAD_STEPS == 0:
            for kept, current in zip(slow, fast, strict=True):
                current.copy_(kept.lerp_(current, _LOOKAHEAD_SHARE))

    optimiser.register_step_post_hook(pull_back)
    return optimiser


def cosine(done: float, floor: float = 0.0) -> float:
    """The factor on the learning rate in cosine decay, from 1 to `floor` as `done` goes to 1."""
    return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2


def cosine_by_epoch(floor: float = 0.0) -> Callable[[Progress], float]:
    return lambda progress: cosine(progress.epoch / progress.epochs, floor)


def drop_halfway(factor: float) -> Callable[[Progress], float]:
    return lambda progress: 1.0 if progress.epoch < progress.epochs / 2 else factor
