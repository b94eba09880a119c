"""What only some models can do. A model has an ability by defining its methods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn

from pgcidl.models.bag import Bag
from pgcidl.models.contract import LabelledBags, SlideOutput, Task


@dataclass(frozen=True)
class CellRows:
    """The `rows` (R, D) and `offsets` (R,) of a model's linear evidence, for a fine map.

    If a retired model `has_tissue_classifier`, the last three rows are the factors' logits.
    """

    rows: Tensor
    offsets: Tensor
    has_tissue_classifier: bool = False


@runtime_checkable
class Linear(Protocol):
    """Its evidence is linear in the features, so it gives fine maps."""

    def cell_rows(self) -> CellRows: ...


@runtime_checkable
class Solves(Protocol):
    """Its `fit` only makes a few whole passes over the bags, so that many fits can share each."""

    @staticmethod
    def fitting_bytes(task: Task, bags: Sequence[int]) -> int:
        """About how much memory a fit holds, given each training bag's number of tiles."""


@runtime_checkable
class Joint(Protocol):
    """Its folds average their evidence and group once, so the joint map is the joint decision."""

    def combine(self, outputs: Sequence[Any]) -> SlideOutput: ...


@runtime_checkable
class Spatial(Protocol):
    """Its tiles may share evidence with their neighbours."""

    def uses_positions(self) -> bool:
        """Whether the trained model's logits depend on where the tiles lie."""


@runtime_checkable
class FollowsAnswer(Protocol):
    """Its map is drawn for the answer, which an operating point may move."""

    def mapped(self, output: Any, answer: int) -> SlideOutput:
        """The output with the groups of a slide that is given this class."""


@runtime_checkable
class MapsTissue(Protocol):
    """Its map learns from outlines, and trains an encoder by standardised `cells` (B, n, n, D)."""

    def remeasure(self, bags: LabelledBags, balanced: bool) -> None:
        """Update its statistics of the features, which go stale as the encoder trains."""

    def map_targets(self, bag: Bag, label: int, rows: Tensor, cells: Tensor) -> Tensor:
        """What its map says of these `rows` of the bag, given the bag's label."""

    def map_loss(self, cells: Tensor, targets: Tensor) -> Tensor:
        """How far its map is from another model's `map_targets`."""

    def outline_loss(self, cells: Tensor, shares: Tensor) -> Tensor:
        """How far its map is from each factor's marked `shares` (B, n, n, 3)."""

    def take_learnt_edge(self) -> None:
        """Draw the tumour's edge at log-odds of 0 from now on, where those losses have put it."""


@runtime_checkable
class PlansSteps(Protocol):
    def steps(self, labels: Sequence[int], size: int, rng: np.random.Generator) -> list[list[int]]:
        """Plan one epoch: for each optimiser step, the indices of its slides."""


@runtime_checkable
class ClipsApart(Protocol):
    def clip_groups(self) -> list[list[nn.Parameter]]:
        """Sets of parameters whose gradient norms are clipped separately."""


def shuffled_steps(slides: int, size: int, rng: np.random.Generator) -> list[list[int]]:
    """The usual plan of an epoch: each slide once, and at most `size` in a step."""
    count = math.ceil(slides / size)
    return [step.tolist() for step in np.array_split(rng.permutation(slides), count)]
