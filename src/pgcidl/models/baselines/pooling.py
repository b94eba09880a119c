"""Mean and max pooling, the two plain references. Neither has a paper of its own."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import AdamW

from pgcidl.models.abilities import CellRows
from pgcidl.models.baselines.base import Baseline
from pgcidl.models.contract import NoOptions, Pooling, Recipe, SlideModel, SlideOutput, Task, Traits


class MeanPooling(SlideModel):
    """Mean pooling, logits = Lin(mean of all z): PG-CIDL without its three steps."""

    traits = Traits(scores_tiles_alone=True)
    recipe = Recipe(20, AdamW, 1e-3, optimiser_name="AdamW")

    def __init__(self, task: Task, options: NoOptions) -> None:
        super().__init__(task, options)
        self.classifier = nn.Linear(task.in_features, task.classes)

    def forward(self, features: Tensor, cells: Tensor | None = None) -> SlideOutput:
        self.check_bag(features)
        vector = features.mean(0)
        scores = features @ self.classifier.weight.T
        parts = scores / len(features)
        bias = self.classifier.bias
        pooling = Pooling(scores.new_zeros(len(scores), 1), scores, bias)
        return SlideOutput(self.classifier(vector), vector, scores, bias, parts, pooling=pooling)

    def cell_rows(self) -> CellRows:
        return CellRows(self.classifier.weight, torch.zeros_like(self.classifier.bias))


class MaxPooling(Baseline):
    """Max pooling: logits = Lin(each feature's maximum over the tiles).

    A tile's score and contribution are the terms of the features whose maximum it holds. Tiles that
    tie share them.
    """

    traits = Traits()
    recipe = Recipe(50, AdamW, 1e-3, optimiser_name="AdamW", schedule=lambda now: 1 - now.done)

    def __init__(self, task: Task, options: NoOptions) -> None:
        super().__init__(task, options)
        self.classifier = nn.Linear(task.in_features, task.classes)
        # Maxima lie far from 0, so random weights would start with large, arbitrary logits.
        nn.init.zeros_(self.classifier.bias)
        nn.init.normal_(self.classifier.weight, std=1e-4)

    def read(self, features: Tensor) -> SlideOutput:
        vector = features.amax(0)
        holds = features == vector
        parts = functional.linear(holds * (vector / holds.sum(0)), self.classifier.weight)
        return SlideOutput(self.classifier(vector), vector, parts, self.classifier.bias, parts)
