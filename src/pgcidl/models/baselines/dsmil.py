"""Dual-stream multiple instance learning, and the interventional training that builds on it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.base import (
    Baseline,
    adam,
    cosine_by_epoch,
    log_mean_sigmoid,
    one_hot_bce,
)
from pgcidl.models.contract import Progress, Recipe, SlideOutput, Task, Training
from pgcidl.models.options import at_least_one, one_of

_QUERY_WIDTH = 128
_ITERATIONS = 20  # of k-means
_ADAM = adam(1e-3, betas=(0.5, 0.9))


class _DualStream(Baseline):
    """The pooling and loss that DSMIL and IBMIL share. Subclasses set `query` and `classifier`."""

    query: nn.Module
    classifier: nn.Linear
    predicts_by_both_streams = True

    def __init__(self, task: Task, options: object) -> None:
        super().__init__(task, options)
        self.tile_classifier = nn.Linear(task.in_features, task.classes)

    def pool(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Pool (N, D) into each class's vector (C, D), attention (N, C) and top logit (C,)."""
        highest, critical = self.tile_classifier(features).max(0)
        queries = self.query(features)
        attention = (queries[critical] @ queries.T / math.sqrt(_QUERY_WIDTH)).softmax(1)
        return attention @ features, attention.T, highest

    def slide_vector(self, vectors: Tensor) -> Tensor:
        return vectors.flatten()

    def read(self, features: Tensor) -> SlideOutput:
        vectors, attention, highest = self.pool(features)
        vector = self.slide_vector(vectors)
        bag = self.classifier(vector)
        streams = [bag, highest] if self.predicts_by_both_streams else [bag]
        return SlideOutput(log_mean_sigmoid(*streams), vector, attention)

    def slide_loss(self, features: Tensor, label: Tensor, progress: Progress) -> Tensor:
        vectors, _, highest = self.pool(features)
        bag = self.classifier(self.slide_vector(vectors))
        return (one_hot_bce(bag, label) + one_hot_bce(highest, label)) / 2


class Dsmil(_DualStream):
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

    traits = replace(Baseline.traits, citation="Li et al. 2021", needs_classes=True)
    recipe = Recipe(50, _ADAM, 1e-4, schedule=cosine_by_epoch(0.05), patience=10)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        self.predicts_by_both_streams = options.prediction == "both"
        self.query = nn.Sequential(
            nn.Linear(task.in_features, _QUERY_WIDTH),
            nn.ReLU(),
            nn.Linear(_QUERY_WIDTH, _QUERY_WIDTH),
            nn.Tanh(),
        )
        self.classifier = nn.Linear(task.classes * task.in_features, task.classes)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)


class Ibmil(_DualStream):
    """IBMIL: DSMIL, trained a second time to adjust for confounders such as stain.

    Lin, Yu, Hu, Xu and Chen, "Interventional Bag Multi-Instance Learning on Whole-Slide
    Pathological Images", CVPR 2023.

    Stage 1 trains DSMIL with a linear query. The k-means centres of its training slides' vectors
    become a frozen dictionary of contexts. Stage 2 starts afresh, and classifies each class's
    vector together with the mixture of contexts that it attends to.

    Departures: epochs are chosen on validation slides, not test slides, and few slides give
    fewer contexts. Stage 1 borrows stage 2's layers, without those that see a context.
    """

    @dataclass(frozen=True)
    class Options:
        clusters: int = at_least_one(8)

    traits = replace(
        _DualStream.traits,
        citation="Lin et al. 2023",
        needs_classes=True,
        end_to_end_recipes=("warm",),  # its stages run on frozen features only
    )
    recipe = Recipe(50, adam(1e-4, betas=(0.5, 0.9)), 1e-4, schedule=cosine_by_epoch(0.05))

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        width = task.in_features
        self.query = nn.Linear(width, _QUERY_WIDTH)
        self.slide_query = nn.Linear(width, _QUERY_WIDTH)
        self.context_key = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, _QUERY_WIDTH))
        self.classifier = nn.Linear(2 * task.classes * width, task.classes)
        self.dictionary = nn.Buffer(torch.randn(options.clusters, width))
        # How many rows of the dictionary count: none in stage 1.
        self.contexts = nn.Buffer(torch.tensor(options.clusters))

    def slide_vector(self, vectors: Tensor) -> Tensor:
        mixtures = torch.zeros_like(vectors)
        dictionary = self.dictionary[: int(self.contexts)]
        if len(dictionary):
            likeness = self.slide_query(vectors) @ self.context_key(dictionary).T
            mixtures = (likeness / math.sqrt(_QUERY_WIDTH)).softmax(1) @ dictionary
        return torch.cat([vectors, mixtures], 1).flatten()

    def fit(self, training: Training) -> None:
        self.contexts.zero_()
        for parameter in self.classifier.parameters():
            parameter.detach().mul_(math.sqrt(2))  # as a layer with half of the inputs would start
        training.descend()
        with torch.no_grad():
            vectors = torch.cat([self.pool(bag.features)[0] for bag, _ in training.bags()])
        centres = _cluster_means(vectors, len(self.dictionary))
        self.dictionary.zero_()[: len(centres)] = centres
        self.contexts.fill_(len(centres))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        training.descend()


def _cluster_means(vectors: Tensor, clusters: int) -> Tensor:
    """Run k-means on the vectors' directions, and return each cluster's mean unscaled vector."""
    points = functional.normalize(vectors)
    distinct = points.unique(dim=0)
    start = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))
    centres = distinct[start[:clusters]]
    for _ in range(_ITERATIONS):
        members = functional.one_hot(torch.cdist(points, centres).argmin(1)).T.to(points.dtype)
        shares = functional.normalize(members[members.any(1)], p=1)
        centres = shares @ points
    return shares @ vectors
