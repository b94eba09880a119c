"""Mean pooling."""

import torch
from torch import Tensor, nn

from pgcidl.models.abilities import CellRows
from pgcidl.models.contract import (
    NoOptions,
    Pooling,
    Recipe,
    SlideModel,
    SlideOutput,
    Task,
    Traits,
)


class MeanPooling(SlideModel):
    """Mean pooling, logits = Lin(mean of all z): PG-CIDL without its three steps."""

    traits = Traits(scores_tiles_alone=True)
    recipe = Recipe(epochs=20, optimiser=torch.optim.AdamW, learning_rate=1e-3)

    def __init__(self, task: Task, options: NoOptions) -> None:
        super().__init__(task, options)
        self.classifier = nn.Linear(task.in_features, task.classes)

    def forward(self, features: Tensor, cells: Tensor | None = None) -> SlideOutput:
        self.check_bag(features)
        vector, scores = features.mean(0), features @ self.classifier.weight.T
        parts, bias = scores / len(features), self.classifier.bias
        pooling = Pooling(scores.new_zeros(len(scores), 1), scores, bias)
        return SlideOutput(self.classifier(vector), vector, scores, bias, parts, pooling=pooling)

    def cell_rows(self) -> CellRows:
        return CellRows(self.classifier.weight, torch.zeros_like(self.classifier.bias))
