"""Diverse global representations."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.base import Baseline, cosine, log_mean_sigmoid, one_hot_bce
from pgcidl.models.baselines.layers import HEADS, WIDTH, NystromLayer, pooled_values, query_products
from pgcidl.models.contract import Progress, Recipe, SlideOutput, Task
from pgcidl.models.options import at_least_one

_AUXILIARY_WEIGHT = 0.1
_CENTRE_STEP = 0.6
_WARM_UP_SHARE = 0.05
_SGD = partial(torch.optim.SGD, momentum=0.9, weight_decay=1e-4, fused=True)


def _peak_epoch(progress: Progress) -> int:
    """The epoch in which the warm-up reaches the full learning rate."""
    return max(0, round(_WARM_UP_SHARE * progress.epochs) - 1)


def _schedule(progress: Progress) -> float:
    peak = _peak_epoch(progress)
    if progress.epoch < peak:
        return progress.epoch / peak
    return cosine((progress.epoch - peak) / (progress.epochs - peak), floor=0.02)


class Dgr(Baseline):
    """DGR-MIL: pools the tiles with a query made from a few diverse learnt vectors.

    Zhu, Chen, Qiu, Sotiras, Razi and Wang, "DGR-MIL: Exploring Diverse Global Representation in
    Multiple Instance Learning for Whole Slide Image Classification", ECCV 2024.

    A token summarises a few learnt global vectors, and queries the tiles. After a warm-up, those
    vectors are drawn to the running centre of positive slides, away from that of negative ones,
    and apart from each other by a determinant. Training resamples a tenth of each bag.

    Departures: float32, and float64 for the determinant. The warm-up is 5% of the epochs. Bags of
    under 10 tiles are not resampled, and none is shuffled in evaluation. The normal class, or else
    the first, is the negative.
    """

    @dataclass(frozen=True)
    class Options:
        vectors: int = at_least_one(5)

    depends_on_order = True
    traits = replace(Baseline.traits, citation="Zhu et al. 2024", needs_classes=True)
    recipe = Recipe(200, _SGD, 5e-4, optimiser_name="SGD", schedule=_schedule)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        self.global_vectors = nn.Parameter(torch.randn(options.vectors, task.in_features))
        self.token = nn.Parameter(torch.randn(1, WIDTH))
        self.embed = nn.ModuleList(nn.Linear(width, WIDTH) for width in (task.in_features, WIDTH))
        self.row_dropout = nn.Dropout1d(0.1)  # on (N, W), it takes whole rows
        self.attention_dropout = nn.Dropout(0.4)
        self.tile_layer = NystromLayer(nn.Dropout1d(0.4))
        self.global_layer = NystromLayer(nn.Dropout1d(0.4))
        self.tile_norm = nn.LayerNorm(WIDTH)
        self.global_norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.neck = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.classifier = nn.Linear(WIDTH, task.classes)
        self.centres = nn.Buffer(torch.randn(2, WIDTH))  # negative, then positive
        for layer in (self.query, self.key, self.value):
            nn.init.xavier_uniform_(layer.weight, 1 / math.sqrt(2))
        nn.init.xavier_uniform_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def read(self, features: Tensor) -> SlideOutput:
        vector, attention = self._pooled(*self.embedded(features))
        return SlideOutput(log_mean_sigmoid(self.classifier(vector)), vector, attention)

    def embedded(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The tiles and the global vectors, after the layers that they share."""
        vectors: Tensor = self.global_vectors
        for layer in self.embed:
            features = self.row_dropout(layer(features).relu())
            vectors = layer(vectors).relu()
        return features, vectors

    def _pooled(self, embedded: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        tiles = self.tile_norm(self.tile_layer(embedded)[0])
        (token,), _ = self.global_layer(torch.cat([self.token, vectors]), first_only=True)
        products = query_products(self.query(self.global_norm(token)), self.key, tiles)
        attention = (products / math.sqrt(WIDTH // HEADS)).softmax(1)
        pooled = pooled_values(self.attention_dropout(attention), self.value, tiles)
        return self.neck(self.out(pooled)), attention.mean(0)

    def slide_loss(self, features: Tensor, label: Tensor, progress: Progress) -> Tensor:
        embedded, vectors = self.embedded(_resampled(features) if self.training else features)
        if self.training:
            mean_tile = embedded.detach().mean(0)
            self.centres[int(label != self.negative_class)].lerp_(mean_tile, _CENTRE_STEP)
        vector, _ = self._pooled(embedded, vectors)
        loss = one_hot_bce(self.classifier(vector), label)
        if progress.epoch < _peak_epoch(progress):
            return loss
        directions = functional.normalize(vectors.double())
        negative, positive = functional.normalize(self.centres.double()) @ directions.T
        triplet = (1 - positive + negative).relu().mean()
        gram = directions @ directions.T + 1e-10 * torch.diag(torch.ones_like(positive))
        return loss + _AUXILIARY_WEIGHT * (triplet - gram.logdet()).to(loss.dtype)


def _resampled(features: Tensor) -> Tensor:
    """Resample a bag: nine tenths of its tiles in random order, and a tenth of them again."""
    count = len(features)
    if count < 10:
        return features
    drawn = torch.randperm(count)[: 9 * count // 10]
    again = drawn[torch.randperm(len(drawn))[: count // 10]]
    return features[torch.cat([drawn, again])]
