"""A slide's cells in a few bytes each, from which any linear model's fine map can be drawn."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

WHITE = 255


@dataclass(frozen=True)
class CodeShape:
    """The sizes of a code.

    A tile has `side` × `side` cells, which share the vectors of `places` × `places` squares. Each
    run of `block_tiles` tiles has its own `directions`.
    """

    side: int
    places: int
    directions: int
    block_tiles: int

    def arrays(self, tiles: int, width: int) -> dict[str, tuple[tuple[int, ...], type]]:
        """The shape and type of each array of a `CellCode`, by its name."""
        blocks = math.ceil(tiles / self.block_tiles)
        return {
            "amounts": ((tiles, self.places, self.places, self.directions), np.int8),
            "directions": ((blocks, self.directions, width), np.float32),
            "paleness": ((tiles, self.side, self.side), np.uint8),
        }


@dataclass(frozen=True)
class CellCode:
    """How each place differs from its tile: by `amounts` (N, m, m, K) of `directions` (B, K, D).

    `paleness` (N, n, n) is each cell's darkest colour channel, up to `WHITE`. It tells glass.
    """

    shape: CodeShape
    amounts: NDArray[np.int8]
    directions: NDArray[np.float32]
    paleness: NDArray[np.uint8]

    def of_tiles(self, rows: NDArray[np.intp]) -> "CellCode":
        """The code of some tiles. If they are of several blocks, each becomes a block by itself."""
        blocks = rows // self.shape.block_tiles
        step = len(rows) if blocks.min() == blocks.max() else 1
        shape = replace(self.shape, block_tiles=step)
        directions = self.directions[blocks[::step]]
        return CellCode(shape, self.amounts[rows], directions, self.paleness[rows])

    def evidence(
        self, features: NDArray[np.floating], rows: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """The cells' products with `rows` (R, D), given their tiles' `features`: (N, R, n, n)."""
        places = self.shape.places
        planes = np.empty((len(features), len(rows), places, places), np.float32)
        for block, directions in enumerate(self.directions):
            tiles = slice(block * self.shape.block_tiles, (block + 1) * self.shape.block_tiles)
            amounts = self.amounts[tiles].astype(np.float32)
            planes[tiles] = np.tensordot(amounts, directions @ rows.T, 1).transpose(0, 3, 1, 2)
        return self._on_cells(planes, features @ rows.T)

    def vectors(
        self, features: NDArray[np.floating], tiles: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """The cells' vectors of a few `tiles` (T,), given all tiles' `features`: (T, D, n, n)."""
        directions = self.directions[tiles // self.shape.block_tiles]
        places = self.amounts[tiles].astype(np.float32) @ directions[:, None]
        return self._on_cells(places.transpose(0, 3, 1, 2), features[tiles])

    def _on_cells(
        self, planes: NDArray[np.float32], means: NDArray[np.floating]
    ) -> NDArray[np.float32]:
        # Rounding moved the mean of a tile's cells, which must be the tile's own.
        planes += (means - planes.mean((2, 3)))[:, :, None, None]
        cells_a_place = self.shape.side // self.shape.places
        return planes.repeat(cells_a_place, 2).repeat(cells_a_place, 3)
