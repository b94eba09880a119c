"""Dual-stream multiple instance learning."""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from pgcidl.models.baselines.base import (
    Baseline,
    adam,
    cosine_by_epoch,
    log_mean_sigmoid,
    one_hot_bce,
)
from pgcidl.models.contract import Progress, Recipe, SlideOutput, Task
from pgcidl.models.options import one_of

QUERY_WIDTH = 128
_ADAM = adam(1e-3, betas=(0.5, 0.9))


@dataclass(frozen=True, kw_only=True)
class StreamsOutput(SlideOutput):
    """An output with `streams`: the sigmoid logits of the bag and of each critical tile."""

    streams: tuple[Tensor, Tensor]


class DualStream(Baseline):
    """The pooling and loss that DSMIL and IBMIL share. Subclasses set `query`."""

    query: nn.Module

    def __init__(self, task: Task, options: object) -> None:
        super().__init__(task, options)
        self.tile_classifier = nn.Linear(task.in_features, task.classes)

    def pool(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Pool (N, D) into each class's vector (C, D), attention (N, C) and top logit (C,)."""
        highest, critical = self.tile_classifier(features).max(0)
        queries = self.query(features)
        attention = (queries[critical] @ queries.T / math.sqrt(QUERY_WIDTH)).softmax(1)
        return attention @ features, attention.T, highest

    def slide_loss(self, features: Tensor, label: Tensor, progress: Progress) -> Tensor:
        output = self.read(features)
        assert isinstance(output, StreamsOutput)
        bag, highest = output.streams
        return (one_hot_bce(bag, label) + one_hot_bce(highest, label)) / 2


class Dsmil(DualStream):
    """DSMIL: pools the tiles by their similarity to each class's highest-scoring tile.

    Li, Li and Eliceiri, "Dual-stream Multiple Instance Learning Network for Whole Slide Image
    Classification with Self-supervised Contrastive Learning", CVPR 2021.

    A linear classifier picks each class's critical tile, and the tiles are pooled by the likeness
    of their queries to its query. Both streams learn by sigmoid cross-entropy.

    Departures: always one output a class, and the highest wins, with no fitted threshold. It is
    the released network, without the paper's contrastive encoder or its two magnifications.
    """

    @dataclass(frozen=True)
    class Options:
        prediction: str = one_of("bag", "both", default="bag")

    options: Options
    traits = replace(Baseline.traits, citation="Li et al. 2021", needs_classes=True)
    recipe = Recipe(50, _ADAM, 1e-4, schedule=cosine_by_epoch(0.05), patience=10)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        self.query = nn.Sequential(
            nn.Linear(task.in_features, QUERY_WIDTH),
            nn.ReLU(),
            nn.Linear(QUERY_WIDTH, QUERY_WIDTH),
            nn.Tanh(),
        )
        self.classifier = nn.Linear(task.classes * task.in_features, task.classes)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def read(self, features: Tensor) -> StreamsOutput:
        vectors, attention, highest = self.pool(features)
        streams = self.classifier(vectors.flatten()), highest
        used = streams if self.options.prediction == "both" else streams[:1]
        return StreamsOutput(log_mean_sigmoid(*used), vectors.flatten(), attention, streams=streams)
