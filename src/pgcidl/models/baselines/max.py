"""Max pooling."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.base import Baseline
from pgcidl.models.contract import NoOptions, Recipe, SlideOutput, Task


class MaxPooling(Baseline):
    """Max pooling: logits = Lin(each feature's maximum over the tiles).

    A tile's score and contribution are the terms of the features whose maximum it holds. Tiles that
    tie share them.
    """

    traits = replace(Baseline.traits, score_name="Evidence for {label}", scores_are_signed=True)
    recipe = Recipe(50, torch.optim.AdamW, 1e-3, schedule=lambda progress: 1 - progress.done)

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
