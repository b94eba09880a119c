"""The low-resolution image of a slide on which the tile filters work."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl._units import Geometry, Tiling
from pgcidl.slides.pyramid import Mask
from pgcidl.slides.reader import SlideReader

_MPP, _MIN_PX_PER_TILE, _MAX_PIXELS = 12, 8, 8_000_000
_LEAST_SHARE, _LEAST_SHARE_IF_FINE = 0.25, 0.04  # of a tile that must be tissue


class Overview:
    """A slide at about 12 µm/px, and what the filters have decided about its tiles so far.

    `image` is (H, W, 3) RGB at `mpp`, and spans the grid's tiles. The slide covers `extent_px` of
    them, which is `covered` in the image, and is mirrored beyond. A filter may paint over it to
    hide something from later filters. `unreadable` (H, W) marks its damaged pixels. `kept` and each
    of `layers` are (rows, columns). `mask` is the user's mask file for this slide, if any.
    """

    def __init__(self, reader: SlideReader, grid: Geometry, tiling: Tiling, mask: Path | None):
        assert grid.mpp
        self.reader, self.geometry, self.tiling, self.mask = reader, grid, tiling, mask
        (rows, columns), side_px = grid.grid_shape, grid.side_px
        wanted = max(_MIN_PX_PER_TILE, round(side_px * grid.mpp / _MPP))
        affordable = max(2, math.isqrt(_MAX_PIXELS // (rows * columns)))
        self.cell = cell = min(wanted, affordable, side_px)  # a tile's side in `image`
        self.size, self.mpp = (columns * cell, rows * cell), side_px * grid.mpp / cell
        self.extent_px = min(columns * side_px, grid.width_px), min(rows * side_px, grid.height_px)
        width, height = (max(1, round(length * cell / side_px)) for length in self.extent_px)
        self.covered = width, height
        image, unreadable = reader.read_reduced(self.extent_px, self.covered, cell)
        self.image, self.unreadable = self.mirrored(image), self.mirrored(unreadable)
        self.least_share = _LEAST_SHARE_IF_FINE if tiling.fine else _LEAST_SHARE
        self.kept: Mask = np.ones((rows, columns), bool)
        self.has_black_ground = False
        self.layers: dict[str, Mask] = {}
        self.notices = list(reader.notices)

    def mirrored(self, covered: NDArray[Any]) -> NDArray[Any]:
        """Extend a picture of the `covered` size over the partial tiles."""
        beyond = [(0, whole - own) for whole, own in zip(self.size, self.covered, strict=True)]
        return np.pad(covered, [*beyond[::-1], (0, 0)][: covered.ndim], "symmetric")

    def share(self, pixels: Mask | NDArray[np.float32]) -> NDArray[np.float64]:
        """The share of each tile that these pixels cover: (H, W) -> (rows, columns)."""
        (rows, columns), cell = self.kept.shape, self.cell
        return pixels.reshape(rows, cell, columns, cell).sum(1, np.float32).sum(2, float) / cell**2

    def leave_out(self, name: str, tiles: Mask) -> None:
        """Record `tiles` as the layer `name`, and remove them from the kept tiles."""
        self.layers[name] = tiles
        self.kept &= ~tiles
