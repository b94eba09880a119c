"""The interface of every slide model, so that training and reporting work with any of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl._errors import PgcidlError
from pgcidl._units import MAX_TILES
from pgcidl.models.bag import Bag

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Task:
    """What a model predicts: C `classes`, from D `in_features` for each tile.

    `normal_class` is the index of the class that means no lesion. If `ordinal`, the classes are
    grades in their order. `loss` maps logits (B, C) and labels (B,) to a scalar.

    For a number or a risk, C is 1, and `number_losses` is one of those in `number_losses.py`.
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


def _mean_loss(losses: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    return losses(logits[:, 0], labels).mean()


LabelledBags = Iterable[tuple[Bag, int]]
OptimiserFactory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]


@dataclass(frozen=True)
class Grouping:
    """Each tile's index into `FACTORS` (N,), and each factor's effect and weight (3,)."""

    factors: Tensor
    effects: Tensor
    weights: Tensor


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
class CellRows:
    """The `rows` (R, D) and `offsets` (R,) of a model's linear evidence, for a fine map.

    The first C give the heatmaps, and all of them span what the logits depend on. If the model
    `paints`, the last three are the logits of the factors.
    """

    rows: Tensor
    offsets: Tensor
    paints: bool = False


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
    it, but not before `min_epochs`. With `balanced`, each class is sampled equally often.

    With `joins_small_bags`, a large cohort of small bags gets fewer and larger steps.
    """

    epochs: int
    optimiser: OptimiserFactory
    learning_rate: float
    slides_per_step: int = 1
    joins_small_bags: bool = False
    schedule: Callable[[Progress], float] = lambda progress: 1.0
    max_gradient_norm: float | None = None
    criterion: tuple[str, ...] = ()
    chooses_from: float = 0.0
    patience: int | None = None
    min_epochs: int = 0
    balanced: bool = False


@dataclass(frozen=True)
class NoOptions:
    pass


class SlideModel(nn.Module, ABC):
    """The base class of all models, which map a bag of tile features (N, D) to a `SlideOutput`.

    Subclasses define `forward` and `default_recipe`, and override the rest where their method
    differs. `Options` is a frozen dataclass whose defaults are text, numbers or tuples of numbers.
    """

    Options: ClassVar[type[Any]] = NoOptions
    default_recipe: ClassVar[Recipe]
    score_name: ClassVar[str] = "Evidence for {label}"
    scores_are_signed: ClassVar[bool] = True
    map_caveat: str = ""  # what the report tells a reader before the maps
    end_to_end_recipe: ClassVar[Literal["warm", "paper"]] = "warm"
    needs_warm_start: ClassVar[bool] = False  # its stages run on frozen features only
    depends_on_order: ClassVar[bool] = False  # of tiles that have no positions
    scores_tiles_alone: ClassVar[bool] = False  # so `logits_of_parts` needs no second run
    needs_classes: ClassVar[bool] = False  # so it cannot learn a number or a risk
    has_cell_rows: ClassVar[bool] = False
    measures_held_out: ClassVar[bool] = False  # so `end_epoch` gets the validation slides
    learns_outlines: ClassVar[bool] = False
    max_tiles: ClassVar[int] = MAX_TILES

    def __init__(self, task: Task, options: Any) -> None:
        super().__init__()
        self.task, self.options = task, options

    @abstractmethod
    def forward(self, features: Tensor, cells: Tensor | None = None) -> SlideOutput: ...

    @classmethod
    def recipe(cls) -> Recipe:
        return cls.default_recipe

    @classmethod
    def ignores_sites(cls, options: Any) -> bool:
        """Whether it learns to disregard how the training slides' sites differ."""
        return False

    @property
    def uses_cells(self) -> bool:
        """Whether the trained model's output depends on the tiles' grid positions."""
        return False

    @property
    def false_alarms(self) -> float | None:
        """The share of normal slides that may show any tumour, if the model states one."""
        return None

    def prepare(self, training: LabelledBags) -> None:
        """Take statistics from the training slides, once before training on frozen features."""

    def steps(self, labels: Sequence[int], size: int, rng: np.random.Generator) -> list[list[int]]:
        """Plan one epoch: for each optimiser step, the indices of at most `size` slides."""
        count = math.ceil(len(labels) / size)
        return [step.tolist() for step in np.array_split(rng.permutation(len(labels)), count)]

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        """Several slides' logits, (B, C)."""
        return torch.stack([self(bag.features, bag.cells).logits for bag in bags])

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        """The scalar to minimise for one step's slides."""
        return self.task.loss(self.logits(bags), labels)

    def lesion_chances(self, bag: Bag, label: int) -> Tensor | None:
        """Each tile's probability of being the lesion: (N,) with a sum of 1, or 0 if normal.

        None if the model cannot tell. One that can also defines `rehearsal_loss`, and is rehearsed
        in the warm recipe.
        """
        return None

    def rehearsal_loss(self, features: Tensor, labels: Tensor, in_lesion: Tensor) -> Tensor:
        """The loss on single tiles (B, D) of many slides, given their slides' `labels` (B,).

        Those `in_lesion` (B,) were drawn by `lesion_chances`, and the others evenly.
        """
        raise NotImplementedError

    def clip_groups(self) -> list[list[nn.Parameter]]:
        """Sets of parameters whose gradient norms are clipped separately."""
        return [list(self.parameters())]

    def end_epoch(self, plain: LabelledBags | None = None) -> None:
        """Update the model's statistics after an epoch's last step, before validation.

        End to end, the epoch's own bags were augmented, came from a changing encoder, and may
        have been seen before a restart. Statistics must then come from `plain` alone, which are
        some of the training slides, or the validation slides if the model `measures_held_out`.
        """

    def begin_next_stage(self, training: LabelledBags, validation: LabelledBags) -> bool:
        """Return True to train another stage. The last stage's best weights are loaded."""
        return False

    def finish(self, training: Callable[[], LabelledBags], balanced: bool) -> None:
        """Fit what needs the final weights, after the last stage on frozen features.

        If `balanced`, training drew each class equally often.
        """

    def inherit(self, validated: Self) -> None:
        """Copy the choices that needed validation slides, before a refit without them."""

    def combine(self, outputs: Sequence[SlideOutput]) -> SlideOutput | None:
        """Merge the outputs of an ensemble of such models. None means to average them."""
        return None

    def logits_of_parts(
        self, outputs: Sequence[SlideOutput], cells: Tensor | None, kept: Tensor
    ) -> Tensor | None:
        """An ensemble's logits (M, C) if the slide had only the tiles of each mask (M, N).

        They come from its `outputs` for the whole slide. None means to run the models again.
        """
        parts = [output.pooling.logits(kept) for output in outputs if output.pooling]
        return torch.stack(parts).double().mean(0) if parts else None

    def cell_rows(self) -> CellRows:
        """A model whose evidence is linear defines this, and sets `has_cell_rows`."""
        raise NotImplementedError

    def check_bag(self, features: Tensor) -> None:
        width = self.task.in_features
        if features.ndim != 2 or features.shape[1] != width or not len(features):
            raise ValueError(
                f"A bag must have shape (N, {width}) with N ≥ 1, not {tuple(features.shape)}."
            )
        if len(features) > self.max_tiles:
            raise PgcidlError(
                f"The bag has {len(features):,} tiles, and this model takes {self.max_tiles:,}."
            )
