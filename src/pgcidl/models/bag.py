"""A slide's tiles as tensors, and several slides' as one batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pgcidl.models.training_set import Origin

_JOINED_VALUES = 2**20  # copying this many costs less than a product for each bag
_TILES_AT_ONCE = 10_000


@dataclass(frozen=True)
class Outline:
    """The tissue that outlines mark in a training bag.

    `tiles` (N, 3) is each tile's share of each factor, where the rest is unlabelled. `vectors`
    (M, D) are stored features of some tiles or cells, with their `shares` (M, 3).
    """

    tiles: Tensor
    vectors: Tensor
    shares: Tensor


@dataclass(frozen=True)
class Bag:
    """One slide: its features (N, D), and where known each tile's (column, row) on its grid.

    With a `scaling`, which is each feature's mean and standard deviation, `features` are the
    `stored` ones standardised. That copy is made only if a model reads it.
    """

    stored: Tensor
    cells: Tensor | None = None
    scaling: tuple[Tensor, Tensor] | None = None
    origin: Origin | None = None
    outline: Outline | None = None

    @property
    def tiles(self) -> int:
        return self.stored.shape[0]

    @property
    def mean(self) -> Tensor:
        """The mean of `features` (D,), without their copy."""
        return self.scaled(self.stored.mean(0))

    @cached_property
    def features(self) -> Tensor:
        return self.scaled(self.stored)

    def scaled(self, vectors: Tensor) -> Tensor:
        """Any vectors (..., D), standardised like the features."""
        if self.scaling is None:
            return vectors
        mean, std = self.scaling
        return (vectors - mean).div_(std)


def joined(bags: Sequence[Bag]) -> Tensor:
    """All tiles' features, bag after bag: (ΣN, D). The bags must share one scaling."""
    if len(bags) == 1:
        return bags[0].features
    return bags[0].scaled(torch.cat([bag.stored for bag in bags]))


def project(bags: Sequence[Bag], directions: Tensor) -> Tensor:
    """All tiles' features times `directions` (K, D), bag after bag: (ΣN, K).

    The bags must share one scaling. It is applied to the directions, so no bag is standardised.
    """
    offset: Tensor | float = 0.0
    if bags[0].scaling:
        mean, std = bags[0].scaling
        directions = directions / std
        offset = directions @ mean
    parts = [bag.stored for bag in bags]
    if sum(part.numel() for part in parts) <= _JOINED_VALUES:
        parts = [torch.cat(parts)]
    return torch.cat([part @ directions.T for part in parts]) - offset


def padded(bags: Sequence[Bag], *tables: Tensor) -> tuple[Sequence[Tensor], Tensor]:
    """Each table of all tiles (ΣN, K) as (B, N, K), filled up with 0, and the mask (B, N)."""
    sizes = [bag.tiles for bag in bags]
    tiles = torch.cat(tables, 1)
    places = torch.arange(max(sizes), device=tiles.device)
    present = places < places.new_tensor(sizes)[:, None]
    rows = tiles.new_zeros(*present.shape, tiles.shape[1]).index_put((present,), tiles)
    return rows.split([table.shape[1] for table in tables], 2), present


def batches(slides: Iterable[Bag]) -> Iterator[list[Bag]]:
    """Group slides in their order. Each counts as its group's largest, as it may be padded."""
    batch: list[Bag] = []
    largest = 0
    for slide in slides:
        batch.append(slide)
        largest = max(largest, slide.tiles)
        if largest * len(batch) >= _TILES_AT_ONCE:
            yield batch
            batch = []
            largest = 0
    if batch:
        yield batch
