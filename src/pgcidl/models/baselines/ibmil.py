"""Interventional bag multiple instance learning, on DSMIL."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.base import adam, cosine_by_epoch, log_mean_sigmoid
from pgcidl.models.baselines.dsmil import QUERY_WIDTH, DualStream, StreamsOutput
from pgcidl.models.contract import LabelledBags, Recipe, Task, Training
from pgcidl.models.options import at_least_one

_ITERATIONS = 20


class Ibmil(DualStream):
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
        DualStream.traits,
        citation="Lin et al. 2023",
        needs_classes=True,
        end_to_end_recipes=("warm",),  # its stages run on frozen features only
    )
    dictionary: Tensor
    contexts: Tensor  # how many rows of the dictionary count: none in stage 1
    recipe = Recipe(50, adam(1e-4, betas=(0.5, 0.9)), 1e-4, schedule=cosine_by_epoch(0.05))

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        width = task.in_features
        self.query = nn.Linear(width, QUERY_WIDTH)
        self.slide_query = nn.Linear(width, QUERY_WIDTH)
        self.context_key = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, QUERY_WIDTH))
        self.classifier = nn.Linear(2 * task.classes * width, task.classes)
        self.register_buffer("dictionary", torch.randn(options.clusters, width))
        self.register_buffer("contexts", torch.tensor(options.clusters))

    def read(self, features: Tensor) -> StreamsOutput:
        vectors, attention, highest = self.pool(features)
        mixtures = torch.zeros_like(vectors)
        dictionary = self.dictionary[: int(self.contexts)]
        if len(dictionary):
            likeness = self.slide_query(vectors) @ self.context_key(dictionary).T
            mixtures = (likeness / math.sqrt(QUERY_WIDTH)).softmax(1) @ dictionary
        vector = torch.cat([vectors, mixtures], 1).flatten()
        streams = self.classifier(vector), highest
        return StreamsOutput(log_mean_sigmoid(*streams), vector, attention, streams=streams)

    def fit(self, training: Training) -> None:
        self.contexts.zero_()
        for parameter in self.classifier.parameters():
            parameter.detach().mul_(math.sqrt(2))  # as a layer with half of the inputs would start
        training.descend()
        self._restart_with_contexts(training.bags())
        training.descend()

    @torch.no_grad()
    def _restart_with_contexts(self, training: LabelledBags) -> None:
        vectors = torch.cat([self.pool(bag.features)[0] for bag, _ in training])
        centres = _cluster_means(vectors, len(self.dictionary))
        self.dictionary.zero_()[: len(centres)] = centres
        self.contexts.fill_(len(centres))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()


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
