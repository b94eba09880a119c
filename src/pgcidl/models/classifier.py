"""The classifier that is trained and stored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pgcidl.models.abilities import CellRows, Linear
from pgcidl.models.bag import Bag
from pgcidl.models.contract import SlideModel, SlideOutput

# A feature that is all but constant in training must not be blown up at prediction.
_MIN_SHARE_OF_MEAN_STD = 0.01
_TILES_AT_ONCE = 1024  # in float64


@dataclass(frozen=True)
class BagSummary:
    """A bag's count of tiles, each feature's sum and sum of squares (2, D), and its mean norm."""

    tiles: int
    sums: Tensor
    norm: float

    @classmethod
    def of(cls, bag: Bag) -> "BagSummary":
        sums, norms = bag.stored.new_zeros((2, bag.stored.shape[1]), dtype=torch.float64), 0.0
        for part in map(Tensor.double, bag.features.detach().split(_TILES_AT_ONCE)):
            squares = part.square()
            sums += torch.stack([part.sum(0), squares.sum(0)])
            norms += float(squares.sum(1).sqrt().sum())
        return cls(bag.tiles, sums.cpu(), norms / bag.tiles)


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
        bags = list(training)
        total, squares = torch.stack([bag.sums for bag in bags]).sum(0)
        tiles = sum(bag.tiles for bag in bags)
        mean = total / tiles
        std = (squares / tiles - mean.square()).clamp(min=0).sqrt()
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
        bag = self.standardised(bag)
        return self.head(bag.features, bag.cells)
