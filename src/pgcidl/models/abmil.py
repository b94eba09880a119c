"""Attention-based multiple instance learning."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from pgcidl.models.contract import Recipe, SlideModel, SlideOutput, Task
from pgcidl.models.options import require


@dataclass(frozen=True)
class AbmilOptions:
    hidden: int = 500
    attention: int = 128

    def __post_init__(self) -> None:
        require(self.hidden > 0, "hidden", "at least 1")
        require(self.attention > 0, "attention", "at least 1")


class Abmil(SlideModel):
    """Ilse, Tomczak and Welling, "Attention-based Deep Multiple Instance Learning", ICML 2018.

    h_i = ReLU(Lin z_i), α = softmax over tiles of Lin(tanh(Lin h_i)), logits = Lin(Σ α_i h_i).

    Departures: tile features replace the convolutional stem, and C softmax outputs replace the
    single sigmoid.
    """

    Options = AbmilOptions
    score_name = "Attention"
    scores_are_signed = False

    def __init__(self, task: Task, options: AbmilOptions) -> None:
        super().__init__(task, options)
        self.embed = nn.Sequential(nn.Linear(task.in_features, options.hidden), nn.ReLU())
        self.attend = nn.Sequential(
            nn.Linear(options.hidden, options.attention), nn.Tanh(), nn.Linear(options.attention, 1)
        )
        self.classifier = nn.Linear(options.hidden, task.classes)

    def forward(self, features: Tensor, cells: Tensor | None = None) -> SlideOutput:
        self.check_bag(features)
        hidden = self.embed(features)
        attention = self.attend(hidden).softmax(0)
        vector = attention[:, 0] @ hidden
        return SlideOutput(
            logits=self.classifier(vector),
            vector=vector,
            scores=attention.expand(-1, self.task.classes),
            bias=self.classifier.bias,
            contributions=attention * (hidden @ self.classifier.weight.T),
        )

    @classmethod
    def recipe(cls) -> Recipe:
        optimiser = partial(torch.optim.Adam, weight_decay=1e-4)
        return Recipe(epochs=20, optimiser=optimiser, learning_rate=5e-4)
