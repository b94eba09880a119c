"""The low-resolution image of a slide on which the tile filters work, and shapes in its masks."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pgcidl._units import Geometry, Tiling
from pgcidl.slides.pyramid import Mask
from pgcidl.slides.reader import SlideReader

_MPP = 12
_MIN_PX_PER_TILE = 8
_MAX_PIXELS = 8_000_000
_LEAST_SHARE = 0.25  # of a tile that must be tissue
_LEAST_SHARE_IF_FINE = 0.04
_SOLID = 0.6  # of a stroke whose gaps are closed


class Overview:
    """A slide at about 12 µm/px, and what the filters have decided about its tiles so far.

    `image` is (H, W, 3) RGB at `mpp`, with `side` pixels to a tile. The slide covers `extent_px` of
    the grid, which is `covered` in the image, and is mirrored beyond. A filter may paint over it to
    hide something from later filters. `unreadable` (H, W) marks its damaged pixels. `kept` and each
    of `layers` are (rows, columns). `mask` is the user's mask file for this slide, if any.
    """

    def __init__(self, reader: SlideReader, grid: Geometry, tiling: Tiling, mask: Path | None):
        assert grid.mpp
        self.reader = reader
        self.geometry = grid
        self.tiling = tiling
        self.mask = mask
        rows, columns = grid.grid_shape
        side_px = grid.side_px
        wanted = max(_MIN_PX_PER_TILE, round(side_px * grid.mpp / _MPP))
        affordable = max(2, math.isqrt(_MAX_PIXELS // (rows * columns)))
        self.side = min(wanted, affordable, side_px)
        self.mpp = side_px * grid.mpp / self.side
        self.extent_px = min(columns * side_px, grid.width_px), min(rows * side_px, grid.height_px)
        width, height = (max(1, round(length * self.side / side_px)) for length in self.extent_px)
        self.covered = width, height
        self._beyond = [(0, rows * self.side - height), (0, columns * self.side - width), (0, 0)]
        image, unreadable = reader.read_reduced(self.extent_px, self.covered, self.side)
        self.image = self.mirrored(image)
        self.unreadable = self.mirrored(unreadable)
        self.least_share = _LEAST_SHARE_IF_FINE if tiling.fine else _LEAST_SHARE
        self.kept: Mask = np.ones((rows, columns), bool)
        self.has_black_ground = False
        self.layers: dict[str, Mask] = {}
        self.notices = list(reader.notices)

    def mirrored(self, covered: NDArray[Any]) -> NDArray[Any]:
        """Extend a picture of the `covered` size over the partial tiles."""
        return np.pad(covered, self._beyond[: covered.ndim], "symmetric")

    def share(self, pixels: Mask | NDArray[np.float32]) -> NDArray[np.float64]:
        """The share of each tile that these pixels cover: (H, W) -> (rows, columns)."""
        by_tile = pixels.reshape(len(self.kept), self.side, -1, self.side)
        return by_tile.sum(1, np.float32).sum(2, float) / self.side**2

    def leave_out(self, name: str, tiles: Mask) -> None:
        """Record `tiles` as the layer `name`, and remove them from the kept tiles."""
        self.layers[name] = tiles
        self.kept &= ~tiles


def long_parts(mask: Mask, pixels: float) -> Mask:
    """Keep the connected components that are at least `pixels` wide or high."""
    parts, _ = ndimage.label(mask, np.ones((3, 3)))
    lengths = [max(parts[box].shape) for box in ndimage.find_objects(parts)]
    return np.r_[False, np.array(lengths) >= pixels][parts]


def within(mask: Mask, pixels: float) -> Mask:
    """Dilation: all that is at most `pixels` across and down from `mask`."""
    return ndimage.maximum_filter(mask, 2 * round(pixels) + 1) if mask.any() else mask


def opened(mask: Mask, side: int, *, outside: bool = False) -> Mask:
    """Morphological opening: the part of `mask` into which a square of this side fits."""
    padded = np.pad(mask, side, constant_values=outside)
    return ndimage.grey_opening(padded, side)[side:-side, side:-side]


def strokes(mask: Mask, shortest: float, slenderness: float, widest: float, gap: float) -> Mask:
    """The solid parts that are `slenderness` times as long as wide, once their gaps are closed."""
    closed = long_parts(ndimage.grey_closing(mask, round(gap) | 1), shortest)
    parts, _ = ndimage.label(closed, np.ones((3, 3)))
    for number, box in enumerate(ndimage.find_objects(parts), 1):
        part = parts[box] == number
        width = 2 * ndimage.distance_transform_edt(np.pad(part, 1)).max()
        is_slender = width <= min(widest, np.hypot(*part.shape) / slenderness)
        closed[box][part] = is_slender and mask[box][part].mean() >= _SOLID
    return closed
