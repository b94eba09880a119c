"""Making a slide's `CellCode` while it is encoded, one block of tiles at a time."""

import math
import threading
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgcidl.encoders.cell_code import WHITE, CellCode, CodeShape
from pgcidl.encoders.cells import CellLayout, TileCells

_DIRECTIONS = 64
_BLOCK_TILES = 256  # enough that the directions are a small part of the code
_FITTED_PLACES = 1024  # of a block
_LARGEST_AMOUNT = 127


class CellCoder:
    """Fills the `code` of a slide from batches of `batch_size` tiles, in any order and thread.

    Only unfinished blocks are held in full, so memory does not grow with tiles × cells × width.
    """

    def __init__(self, layout: CellLayout, tiles: int, width: int, batch_size: int = 1) -> None:
        block_tiles = math.ceil(_BLOCK_TILES / batch_size) * batch_size
        shape = CodeShape(layout.side, layout.places, min(_DIRECTIONS, width), block_tiles)
        kinds = shape.arrays(tiles, width)
        arrays: dict[str, Any] = {name: np.empty(*kind) for name, kind in kinds.items()}
        self.layout = layout
        self.code = CellCode(shape, **arrays)
        self._waiting: dict[int, dict[int, Tensor]] = defaultdict(dict)
        self._lock = threading.Lock()

    def add(self, start: int, cells: TileCells) -> None:
        """Take the tiles from number `start` on, all of one block. Its last ones get it coded."""
        paleness = (cells.paleness * WHITE).round().to(torch.uint8)
        # On a GPU this copy waits for the batch, so that another stream may then read its places.
        self.code.paleness[start : start + len(paleness)] = paleness.cpu().numpy()
        size = self.code.shape.block_tiles
        block = start // size
        amounts = self.code.amounts[block * size : (block + 1) * size]
        with self._lock:
            batches = self._waiting[block]
            batches[start] = cells.places
            if sum(map(len, batches.values())) < len(amounts):
                return
            del self._waiting[block]
        places = torch.cat([batches[first].to(cells.places.device) for first in sorted(batches)])
        places -= places.mean((1, 2), keepdim=True)
        rounded, directions = _compressed(places.flatten(0, 2))
        amounts[:] = rounded.cpu().numpy().reshape(amounts.shape)
        self.code.directions[block] = directions.cpu().numpy()


def _compressed(differences: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes (M, K) and directions (K, D) whose product is close to the `differences` (M, D)."""
    # Models standardise their features, so a channel with small values matters as much as any.
    scales = _or_one(differences.square().mean(0).sqrt())
    basis = _main_directions(_sample(differences) / scales)
    amounts = differences @ (basis / scales[:, None])
    steps = _or_one(amounts.abs().amax(0) / _LARGEST_AMOUNT)
    return (amounts / steps).round().to(torch.int8), steps[:, None] * basis.T * scales


def _sample(rows: Tensor) -> Tensor:
    """Some rows in a fixed random order. They repeat if there are fewer than directions."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    order = order.repeat(math.ceil(_DIRECTIONS / len(rows)))
    return rows[order[:_FITTED_PLACES].to(rows.device)]


def _main_directions(sample: Tensor) -> Tensor:
    """An orthonormal basis (D, K) near the principal components, by one step of power iteration.

    Exact components map no better, and would cost more than all the rest of the coding.
    """
    start = sample[: min(_DIRECTIONS, sample.shape[1])].T
    spanning = sample.T @ (sample @ start)
    return torch.linalg.qr(spanning.cpu()).Q.to(sample.device)  # Apple's GPUs have no QR


def _or_one(divisors: Tensor) -> Tensor:
    return torch.where(divisors == 0, 1, divisors)
