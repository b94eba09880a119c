"""The linear scores of `pgcidl-v2`'s tiles, smoothed over their neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pgcidl.models.bag import Bag, padded, project
from pgcidl.models.contract import Task
from pgcidl.models.pgcidl.smoothing import GAIN, Smoother


@dataclass(frozen=True)
class Scorer:
    """The `rows` (copies, R, D) that give each tile the columns of a `Reading`.

    The first columns, one for each of the `offsets`, are smoothed and then have those added.
    """

    rows: Tensor
    offsets: Tensor
    smooths: bool

    def columns(
        self, bags: Sequence[Bag], grids: Sequence[Smoother | None], copies: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each slide's columns (B, N, R) by its own of the `copies`, and its tiles' mask (B, N)."""
        sizes = [bag.tiles for bag in bags]
        plain = project(bags, self.rows.flatten(0, 1))
        if copies is not None:
            own = copies.repeat_interleave(copies.new_tensor(sizes))
            plain = plain.unflatten(1, self.rows.shape[:2])[torch.arange(len(own)), own]
        mapped, grades = plain.tensor_split([len(self.offsets)], 1)
        if any(grids):
            mapped = torch.cat([*map(smoothed, mapped.split(sizes), grids)])
        (columns,), present = padded(bags, torch.cat([mapped + self.offsets, grades], 1))
        return columns, present

    def rescale(self, column: int, centre: float, spread: float) -> None:
        self.rows[:, column] /= spread
        self.offsets[column] = (self.offsets[column] - centre) / spread


def grids_of(bags: Sequence[Bag], smooths: bool) -> list[Smoother | None]:
    return [grid_of(bag.cells, bag.stored.dtype) if smooths else None for bag in bags]


def grid_of(cells: Tensor | None, dtype: torch.dtype) -> Smoother | None:
    return None if cells is None else Smoother(cells, dtype)


def smoothed(values: Tensor, grid: Smoother | None) -> Tensor:
    """Smooth each column (N, K), at the scale that leaves a wide patch as it is."""
    return grid(values) / GAIN if grid else values


def has_marks(labels: Tensor, task: Task) -> Tensor:
    """Which marks each slide has (B, K): any lesion, or without a normal class, its own class."""
    if task.normal_class is None:
        return labels[:, None] == torch.arange(task.classes, device=labels.device)
    return labels[:, None] != task.normal_class
