"""Feature re-calibration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl._errors import PgcidlError
from pgcidl.models.bag import Bag
from pgcidl.models.baselines.base import Baseline, adam, drop_halfway
from pgcidl.models.baselines.layers import HEADS, GridConv, pooled_values, query_products, squared
from pgcidl.models.contract import Progress, Recipe, SlideOutput, Task, Training, Traits
from pgcidl.models.options import non_negative, one_of


class Frmil(Baseline):
    """FRMIL: attention pooling of the tiles' differences from the most suspicious one.

    Chikontwe, Nam, Go, Kim, Sung and Park, "Feature Re-calibration based Multiple Instance
    Learning for Whole Slide Image Classification", MICCAI 2022.

    The most suspicious tile is subtracted from all tiles, and is the query that pools the result.
    The loss is the mean of the slides' cross-entropy, that tile's, and a term that wants large
    shifts in positive slides alone. The last has a gradient only for an encoder.

    Departures: bags are not padded in training, unless asked. A step takes a slide of every class,
    and the normal class, or else the first, is the negative. A width that 8 does not divide gets
    fewer heads. No heatmap was released: ours is each tile's suspicion.
    """

    @dataclass(frozen=True)
    class Options:
        margin: float = non_negative(8.48)
        padding: str = one_of("on", "off", default="off")

    options: Options
    depends_on_order = True
    traits = Traits(
        citation="Chikontwe et al. 2022",
        score_name="Suspicion",
        score_kind="suspicion",
        needs_classes=True,
    )
    recipe = Recipe(200, adam(5e-4), 1e-3, schedule=drop_halfway(0.05))

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        width = task.in_features
        self.dropout = nn.Dropout(0.2)
        self.suspect = nn.Linear(width, 1)
        self.token = nn.Parameter(torch.empty(1, width).uniform_(-1, 1) * math.sqrt(3 / width))
        self.position = GridConv(width, 3)
        nn.init.xavier_uniform_(next(self.position.parameters()))
        self.query, self.key, self.value, self.feed = (nn.Linear(width, width) for _ in range(4))
        self.classifier = nn.Linear(width, task.classes)
        self.class_sizes = nn.Buffer(torch.ones(task.classes))
        self.largest_bag = nn.Buffer(torch.tensor(0))

    def read(self, features: Tensor) -> SlideOutput:
        vector, suspicions, _ = self._pooled(features)
        return SlideOutput(self.classifier(vector), vector, suspicions.sigmoid())

    def _pooled(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The slide's vector, each tile's logit of suspicion, and the mean shift's length."""
        width = features.shape[1]
        features = self.dropout(features)
        suspicions = self.suspect(features)[:, 0]
        critical = features[suspicions.argmax()]
        shifted = (features - critical).relu()
        tokens = torch.cat([self.token, self.position(squared(shifted))])
        query = self.query(critical)
        products = query_products(query, self.key, tokens, math.gcd(HEADS, width))
        vector = query + pooled_values((products / math.sqrt(width)).softmax(1), self.value, tokens)
        return vector + self.feed(vector).relu(), suspicions, shifted.mean(0).norm()

    def fit(self, training: Training) -> None:
        self.largest_bag.fill_(max(training.sizes))
        training.descend()

    def steps(self, labels: Sequence[int], size: int, rng: np.random.Generator) -> list[list[int]]:
        members = [np.flatnonzero(np.equal(labels, c)) for c in range(self.task.classes)]
        if not all(map(len, members)):
            raise PgcidlError(
                "frmil needs a training slide of every class in every fold. Use fewer --folds, "
                "or leave the rare class out with --classes."
            )
        self.class_sizes.copy_(torch.tensor([len(slides) for slides in members]))
        return np.stack([rng.choice(slides, len(labels)) for slides in members], 1).tolist()

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        largest = max(int(self.largest_bag), *(bag.tiles for bag in bags))
        slides = [self.in_order(bag) for bag in bags]
        if self.options.padding == "on":
            slides = [functional.pad(tiles, (0, 0, 0, largest - len(tiles))) for tiles in slides]
        vectors, by_tile, lengths = zip(*map(self._pooled, slides), strict=True)
        logits = torch.stack([self.classifier(vector) for vector in vectors])
        suspicions = torch.stack([of_slide.max() for of_slide in by_tile])
        magnitudes = torch.stack(lengths)
        positive = labels != self.negative_class
        negatives = self.class_sizes[self.negative_class]

        bag_loss = functional.cross_entropy(logits, labels, 1 / self.class_sizes)
        tile_loss = functional.binary_cross_entropy_with_logits(suspicions, positive.to(logits))
        tile_loss = tile_loss * negatives / (self.class_sizes.sum() - negatives)
        pairs = (self.options.margin - magnitudes[positive]).relu()[:, None] + magnitudes[~positive]
        magnitude_loss = pairs.square().sum() / max(1, pairs.numel()) / largest
        return (bag_loss + tile_loss + magnitude_loss) / 3
