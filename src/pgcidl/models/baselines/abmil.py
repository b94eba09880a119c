"""Attention-based multiple instance learning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from pgcidl.models.bag import Bag, joined, padded
from pgcidl.models.baselines.base import Baseline, adam
from pgcidl.models.baselines.layers import Gate, attention_pooling, tanh_attention
from pgcidl.models.contract import Pooling, Progress, Recipe, SlideOutput, Task
from pgcidl.models.options import at_least_one


class Abmil(Baseline):
    """ABMIL: classifies the attention-weighted mean of the tiles.

    Ilse, Tomczak and Welling, "Attention-based Deep Multiple Instance Learning", ICML 2018.

    h_i = ReLU(Lin z_i), α = softmax over tiles of Lin(tanh(Lin h_i)), logits = Lin(Σ α_i h_i).

    Departures: tile features replace the convolutional stem, and C softmax outputs replace the
    single sigmoid. A large cohort of small bags has several in a step.
    """

    @dataclass(frozen=True)
    class Options:
        hidden: int = at_least_one(500)
        attention: int = at_least_one(128)

    gated = False
    traits = replace(Baseline.traits, citation="Ilse et al. 2018", scores_tiles_alone=True)
    recipe = Recipe(20, adam(1e-4), 5e-4, joins_small_bags=True)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        self.embed = nn.Sequential(nn.Linear(task.in_features, options.hidden), nn.ReLU())
        attention = Gate if self.gated else tanh_attention
        self.attend = attention(options.hidden, options.attention)
        self.classifier = nn.Linear(options.hidden, task.classes)

    def read(self, features: Tensor) -> SlideOutput:
        hidden = self.embed(features)
        return attention_pooling(hidden, self.attend(hidden), self.classifier, tiles_alone=True)

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        hidden = self.embed(joined(bags))
        tables = self.attend(hidden), hidden @ self.classifier.weight.T
        (attention, values), present = padded(bags, *tables)
        return Pooling(attention, values, self.classifier.bias).logits(present)

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        return self.task.loss(self.logits(bags), labels)


class GatedAbmil(Abmil):
    """ABMIL with a sigmoid gate on the attention's hidden layer.

    The paper and the departures are those of `Abmil`.
    """

    gated = True
