"""The classifier that is trained and stored."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from pgcidl.models.abilities import CellRows, Linear
from pgcidl.models.bag import Bag
from pgcidl.models.contract import SlideModel, SlideOutput
from pgcidl.models.summary import BagSummary

# A feature that is all but constant in training must not be blown up at prediction.
_MIN_SHARE_OF_MEAN_STD = 0.01


class Classifier(nn.Module):
    """Standardises each feature, and then applies the slide model `head`."""

    mean: Tensor
    std: Tensor

    def __init__(self, head: SlideModel) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("mean", torch.zeros(head.task.in_features))
        self.register_buffer("std", torch.ones(head.task.in_features))

    def fit_standardisation(self, training: Iterable[BagSummary]) -> None:
        """Take each feature's mean and standard deviation over all tiles of the training bags."""
        whole = BagSummary.joined(list(training))
        mean, squares = torch.from_numpy(whole.sums / whole.tiles)
        std = (squares - mean.square()).clamp(min=0).sqrt()
        self.mean.copy_(mean)
        self.std.copy_(std.clamp(min=float(std.mean()) * _MIN_SHARE_OF_MEAN_STD or 1.0))

    def scaled(self, vectors: Tensor) -> Tensor:
        """Any vectors (..., D), standardised."""
        return (vectors - self.mean) / self.std

    def standardised(self, bag: Bag) -> Bag:
        return Bag(bag.features, bag.cells, (self.mean, self.std), bag.origin, bag.outline)

    @torch.no_grad()
    def cell_rows(self) -> CellRows:
        """The head's rows, for features that are not standardised."""
        assert isinstance(self.head, Linear)
        found = self.head.cell_rows()
        rows = found.rows / self.std
        return CellRows(rows.cpu(), (found.offsets - rows @ self.mean).cpu(), found.paints)

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        return self.head.logits([self.standardised(bag) for bag in bags])

    def forward(self, bag: Bag) -> SlideOutput:
        return self.head.output(self.standardised(bag))
