"""The interface of every slide model, so that training and reporting work with any of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl._errors import PgcidlError
from pgcidl._units import MAX_TILES
from pgcidl.models.bag import Bag
from pgcidl.models.maps import ScoreKind

Loss = Callable[[Tensor, Tensor], Tensor]
LabelledBags = Iterable[tuple[Bag, int]]
OptimiserFactory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
_MAX_LOG_HAZARD = 5.0


@dataclass(frozen=True)
class Task:
    """What a model predicts: C `classes`, from D `in_features` for each tile.

    `normal_class` is the index of the class that means no lesion. If `ordinal`, the classes are
    grades in their order. `loss` maps logits (B, C) and labels (B,) to a scalar.

    For a number or a risk, C is 1, and `number_losses` maps outputs (..., B) to one loss for each.
    None needs another slide, so any model can learn from one slide at a time, also end to end.
    If it `is_outlined`, some training bags have an `outline`.
    """

    in_features: int
    classes: int
    normal_class: int | None = None
    ordinal: bool = False
    loss: Loss = functional.cross_entropy
    number_losses: Loss | None = None
    is_outlined: bool = False

    @classmethod
    def of_number(cls, in_features: int, losses: Loss) -> Self:
        return cls(in_features, 1, loss=partial(_mean_loss, losses), number_losses=losses)

    @property
    def is_number(self) -> bool:
        return self.number_losses is not None

    @property
    def lesion_classes(self) -> list[int]:
        return [index for index in range(self.classes) if index != self.normal_class]

    @property
    def shows_tumour(self) -> bool:
        """Whether tumour can be told from other tissue: by normal slides, or by outlines."""
        return self.normal_class is not None or self.is_outlined

    def by_class(self, by_lesion: Tensor, normal: Tensor | float = 0.0) -> Tensor:
        """Insert the normal class's column, if there is one: (..., K) -> (..., C)."""
        if self.normal_class is None:
            return by_lesion
        before, after = by_lesion.tensor_split([self.normal_class], -1)
        return torch.cat([before, torch.zeros_like(by_lesion[..., :1]) + normal, after], -1)


def _mean_loss(losses: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    return losses(logits[:, 0], labels).mean()


def squared_errors(outputs: Tensor, labels: Tensor) -> Tensor:
    """Half the squared error against standardised `labels` (B,)."""
    return (outputs - labels).square() / 2


def hazard_losses(outputs: Tensor, labels: Tensor) -> Tensor:
    """The negative log-likelihood under proportional hazards, of outputs that are log hazards.

    `labels` (B, 2) have the training cohort's cumulative hazard at each patient's time, which is
    the same for tied times, and then 1 for an event or 0 for censoring.
    """
    exposures, events = labels.unbind(-1)
    capped = outputs.clamp(max=_MAX_LOG_HAZARD)  # it goes on as a line, so one step cannot overflow
    return exposures * capped.exp() * (1 + outputs - capped) - events * outputs


@dataclass(frozen=True)
class Grouping:
    """Each tile's index into `FACTORS` (N,), and each factor's effect and weight (3,).

    `parts` (N,) are the tiles' parts of their factor's weight, where those are not all equal.
    """

    factors: Tensor
    effects: Tensor
    weights: Tensor
    parts: Tensor | None = None


@dataclass(frozen=True)
class Pooling:
    """Logits as a weighted mean of terms that each tile has by itself, whatever the others are.

    They are `bias` (C,) plus `values` (N, C), weighted by the softmax of `attention` (N, 1 or C).
    A batch of slides has a further first axis, with one mask for each.
    """

    attention: Tensor
    values: Tensor
    bias: Tensor

    def logits(self, kept: Tensor) -> Tensor:
        """The logits from the tiles of each mask: (M, N) -> (M, C)."""
        weights = self.attention.mT.masked_fill(~kept[:, None], -torch.inf).softmax(-1)
        return self.bias + (weights * self.values.mT).sum(-1)


@dataclass(frozen=True)
class SlideOutput:
    """A model's answer for one slide.

    `logits` (C,); `vector`, the slide as the last layer saw it; `scores` (N, C), the heatmap for
    each class. Where they exist, `bias` (C,) plus the sum of `contributions` (N, C) is `logits`.
    """

    logits: Tensor
    vector: Tensor
    scores: Tensor
    bias: Tensor | None = None
    contributions: Tensor | None = None
    grouping: Grouping | None = None
    pooling: Pooling | None = None


@dataclass(frozen=True)
class Progress:
    """How far training is: the epoch from 0, the number of epochs, and the share of steps done."""

    epoch: int
    epochs: int
    done: float


@dataclass(frozen=True)
class Recipe:
    """A model's training settings on frozen features.

    `schedule` gives the factor on the learning rate. The epoch kept has the highest sum of the
    validation metrics in `criterion`, and of those the lowest validation loss. It lies past the
    share `chooses_from` of the epochs, so 1 keeps the last. Training stops `patience` epochs after
    it, but not before `min_epochs`.

    With `joins_small_bags`, a large cohort of small bags gets fewer and larger steps.
    """

    epochs: int
    optimiser: OptimiserFactory
    learning_rate: float
    optimiser_name: str = "Adam"  # for the methods text
    slides_per_step: int = 1
    joins_small_bags: bool = False
    schedule: Callable[[Progress], float] = lambda progress: 1.0
    max_gradient_norm: float | None = None
    criterion: tuple[str, ...] = ()
    chooses_from: float = 0.0
    patience: int | None = None
    min_epochs: int = 0


@dataclass(frozen=True)
class NoOptions:
    pass


@dataclass(frozen=True)
class Traits:
    """The fixed facts about a kind of model."""

    citation: str = ""  # in short, for the methods text
    fitting: str = ""  # for the methods: how a model without a recipe finds its weights
    map_fitting: str = ""  # a further sentence, for a run that has maps
    has_map: bool = True  # or else its scores are all 0
    score_name: str = "Evidence for {label}"
    score_kind: ScoreKind = "evidence"
    map_caveat: str = ""  # what the report tells a reader before the maps
    scores_tiles_alone: bool = False  # so the answer without some tiles needs no second run
    needs_classes: bool = False  # so it cannot learn a number or a risk
    cross_validates: bool = False  # so its `fit` returns logits
    end_to_end_recipes: tuple[Literal["warm", "paper"], ...] = ("warm", "paper")  # default first
    max_tiles: int = MAX_TILES

    @property
    def scores_are_signed(self) -> bool:
        return self.score_kind in ("evidence", "attention logit")

    def even_score(self, tiles: int) -> float:
        """The unit of the heatmaps' one scale. Attention is shared out among the bag's tiles."""
        return 1 / tiles if self.score_kind == "attention" else 1.0


class Training(Protocol):
    """What a model's `fit` is given. If `balanced`, all classes are to count equally.

    Unless it `wants_map`, only the model's logits will be used.
    """

    balanced: bool
    wants_map: bool
    rng: np.random.Generator

    @property
    def sizes(self) -> Sequence[int]:
        """Each training bag's number of tiles."""

    def bags(self) -> LabelledBags:
        """One pass over the standardised training bags, always in the same order."""

    def descend(self) -> None:
        """Train one stage by the model's `recipe`, and leave it at the epoch that this chooses."""


class SlideModel(nn.Module, ABC):
    """The base class of all models, which map a bag of tile features (N, D) to a `SlideOutput`.

    `Options` is a frozen dataclass of text, numbers or tuples of numbers. A model that solves for
    its weights in `fit` has no `recipe`. What only some models can do is in `abilities.py`.
    """

    Options: ClassVar[type[Any]] = NoOptions
    recipe: ClassVar[Recipe | None] = None
    traits = Traits()

    def __init__(self, task: Task, options: Any) -> None:
        super().__init__()
        self.task = task
        self.options = options

    @abstractmethod
    def forward(self, features: Tensor, cells: Tensor | None = None) -> SlideOutput: ...

    def fit(self, training: Training) -> Tensor | None:
        """Learn from frozen features.

        A model that cross-validates itself returns each training bag's out-of-fold logits (B, C).
        """
        training.descend()
        return None

    def output(self, bag: Bag) -> SlideOutput:
        """`forward` for a bag. A linear model can do without the standardised copy."""
        return self(bag.features, bag.cells)

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        """Several slides' logits, (B, C)."""
        return torch.stack([self(bag.features, bag.cells).logits for bag in bags])

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        """The scalar to minimise for one step's slides."""
        return self.task.loss(self.logits(bags), labels)

    def check_bag(self, features: Tensor) -> None:
        width = self.task.in_features
        shape = tuple(features.shape)
        if len(shape) != 2 or shape[1] != width or not shape[0]:
            raise ValueError(f"A bag must have shape (N, {width}) with N ≥ 1, not {shape}.")
        limit = self.traits.max_tiles
        if shape[0] > limit:
            raise PgcidlError(f"The bag has {shape[0]:,} tiles, and this model takes {limit:,}.")
