"""The classifier that is trained and stored."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pgcidl.models.contract import Bag, SlideModel, SlideOutput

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

    def fit_standardisation(self, training_bags: Iterable[Bag]) -> None:
        """Measure each feature's mean and standard deviation over all tiles, one bag at a time."""
        total, squares = self.mean.new_zeros((2, len(self.mean)), dtype=torch.float64)
        tiles = 0
        for bag in training_bags:
            features = bag.features.double()
            total += features.sum(0)
            squares += features.square().sum(0)
            tiles += len(features)
        mean = total / tiles
        std = (squares / tiles - mean.square()).clamp(min=0).sqrt()
        self.mean.copy_(mean)
        self.std.copy_(std.clamp(min=float(std.mean()) * _MIN_SHARE_OF_MEAN_STD or 1.0))

    def standardised(self, bag: Bag) -> Bag:
        return Bag((bag.features - self.mean).div_(self.std), bag.cells)

    def forward(self, bag: Bag) -> SlideOutput:
        bag = self.standardised(bag)
        return self.head(bag.features, bag.cells)
