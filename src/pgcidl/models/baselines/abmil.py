"""Attention-based multiple instance learning."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from pgcidl.models.baselines.attention import Gate, attention_pooling
from pgcidl.models.baselines.base import Baseline
from pgcidl.models.baselines.optimising import adam
from pgcidl.models.contract import Recipe, SlideOutput, Task
from pgcidl.models.options import at_least_one


class Abmil(Baseline):
    """ABMIL: classifies the attention-weighted mean of the tiles.

    Ilse, Tomczak and Welling, "Attention-based Deep Multiple Instance Learning", ICML 2018.

    h_i = ReLU(Lin z_i), α = softmax over tiles of Lin(tanh(Lin h_i)), logits = Lin(Σ α_i h_i).

    Departures: tile features replace the convolutional stem, and C softmax outputs replace the
    single sigmoid.
    """

    @dataclass(frozen=True)
    class Options:
        hidden: int = at_least_one(500)
        attention: int = at_least_one(128)

    gated: ClassVar[bool] = False
    default_recipe = Recipe(20, adam(1e-4), 5e-4)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        self.embed = nn.Sequential(nn.Linear(task.in_features, options.hidden), nn.ReLU())
        hidden, inner = options.hidden, options.attention
        self.attend = (
            Gate(hidden, inner)
            if self.gated
            else nn.Sequential(nn.Linear(hidden, inner), nn.Tanh(), nn.Linear(inner, 1))
        )
        self.classifier = nn.Linear(options.hidden, task.classes)

    def read(self, features: Tensor) -> SlideOutput:
        hidden = self.embed(features)
        return attention_pooling(hidden, self.attend(hidden).softmax(0), self.classifier)


class GatedAbmil(Abmil):
    """`Abmil`, departures included, with a sigmoid gate on the attention's hidden layer."""

    gated = True
