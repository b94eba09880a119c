"""The base class of the baselines, and the losses that they share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.models.bag import Bag
from pgcidl.models.contract import Progress, SlideModel, SlideOutput, Traits


class Baseline(SlideModel):
    """A published model that does not use the tiles' positions.

    If it `depends_on_order`, it gets the tiles row by row, whichever tool stored them.
    """

    traits = Traits(score_name="Attention", scores_are_signed=False)
    depends_on_order = False

    @abstractmethod
    def read(self, features: Tensor) -> SlideOutput:
        """Run the network on (N, D). `scores` may be (N,), if one heatmap serves all classes."""

    def forward(self, features: Tensor, cells: Tensor | None = None) -> SlideOutput:
        self.check_bag(features)
        rows = self._row_order(cells)
        output = self.read(features if rows is None else features[rows])
        scores, parts = output.scores, output.contributions
        if rows is not None:
            back = rows.argsort()
            scores, parts = scores[back], None if parts is None else parts[back]
        scores = scores.reshape(len(features), -1).expand(-1, self.task.classes)
        return dataclasses.replace(output, scores=scores, contributions=parts)

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        slides = zip(map(self.in_order, bags), labels, strict=True)
        return torch.stack([self.slide_loss(*slide, progress) for slide in slides]).mean()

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
        return (cells[:, 1] * (cells[:, 0].max() + 1) + cells[:, 0]).argsort(stable=True)


def one_hot_bce(logits: Tensor, label: Tensor) -> Tensor:
    """Sigmoid cross-entropy, averaged over the classes."""
    target = functional.one_hot(label, len(logits)).to(logits.dtype)
    return functional.binary_cross_entropy_with_logits(logits, target)


def log_mean_sigmoid(*streams: Tensor) -> Tensor:
    """Logits whose softmax is the streams' mean sigmoid scores, divided by their sum."""
    return functional.logsigmoid(torch.stack(streams)).logsumexp(0)
