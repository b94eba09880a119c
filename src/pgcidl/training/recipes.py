"""The two ways of training end to end, for any model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from pgcidl.models.contract import OptimiserFactory, Progress, Recipe

RecipeName = Literal["warm", "paper"]
SecondPass = Literal["sampled", "exact"]
Precision = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class Tuning:
    """What users may set, under the names of the options. No `encoder_stages` means all."""

    recipe: RecipeName
    epochs: int
    head_lr: float
    encoder_lr: float
    augment: bool
    slides_per_step: int = 1
    encoder_stages: int | None = None
    second_pass: SecondPass = "sampled"
    precision: Precision = "auto"

    @property
    def method(self) -> "Method":
        return _METHODS[self.recipe]


@dataclass(frozen=True)
class Method:
    """The rest of a recipe. `schedule` gives the factor on both learning rates."""

    optimiser: OptimiserFactory
    schedule: Callable[[Progress], float]
    starts_warm: bool = False
    alternates_classes: bool = False
    noisy_layers: bool = False
    max_gradient_norm: float | None = None


def default_tuning(name: RecipeName, frozen: Recipe) -> Tuning:
    if name == "paper":
        return Tuning(name, epochs=100, head_lr=1e-5, encoder_lr=1e-5, augment=False)
    return Tuning(name, epochs=4, head_lr=frozen.learning_rate / 20, encoder_lr=5e-5, augment=True)


def _rise_then_fall(moment: Progress) -> float:
    """Adam's first steps move every weight by the full rate, which would undo the warm start."""
    return min(1, 0.1 + 9 * moment.done) * (1 - moment.done)


def _paper_schedule(moment: Progress) -> float:
    """Full rate for the first half of the epochs, half for a quarter, then a tenth."""
    share = moment.epoch / moment.epochs
    return 1.0 if share < 0.5 else 0.5 if share < 0.75 else 0.1


_METHODS = {
    "warm": Method(
        torch.optim.Adam,
        _rise_then_fall,
        starts_warm=True,
        alternates_classes=True,
        max_gradient_norm=5.0,
    ),
    "paper": Method(torch.optim.RMSprop, _paper_schedule, noisy_layers=True),
}
