"""Tiles as pixels of a small picture. Other tools' tiles may overlap, and lie on no one grid."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl._units import Geometry

_TILE_GREY = 200


def picture_size(geometry: Geometry, longest_px: int) -> tuple[int, int]:
    """The width and height of a picture of the whole slide."""
    scale = longest_px / max(geometry.width_px, geometry.height_px)
    return max(1, round(geometry.width_px * scale)), max(1, round(geometry.height_px * scale))


def tile_raster(
    geometry: Geometry, coords: NDArray[np.int64], longest_px: int
) -> NDArray[np.int32]:
    """The number of the tile at each pixel of the whole slide, or -1: (H, W)."""
    extent = np.array([geometry.width_px, geometry.height_px])
    size = np.array(picture_size(geometry, longest_px))
    starts = np.rint(coords * size / extent).clip(0, size - 1).astype(int)
    ends = np.maximum(starts + 1, np.rint((coords + geometry.side_px) * size / extent).astype(int))
    corners = np.full(size, -1, np.int32)
    corners[starts[:, 0], starts[:, 1]] = np.arange(len(coords))
    return _extended(_extended(corners, ends[:, 0]).T, ends[:, 1])


def _extended(numbers: NDArray[np.int32], ends: NDArray[np.int64]) -> NDArray[np.int32]:
    """Repeat each tile's number down the rows, until its end or the next tile."""
    numbers = np.ascontiguousarray(numbers)
    for row in range(1, len(numbers)):
        above = numbers[row - 1]
        np.copyto(numbers[row], above, where=(numbers[row] < 0) & (ends[above] > row))
    return numbers


def silhouette(geometry: Geometry, coords: NDArray[np.int64], longest_px: int) -> Image.Image:
    """Grey tiles on white, to stand in for a slide that was not given."""
    covered = tile_raster(geometry, coords, longest_px) >= 0
    return Image.fromarray(np.where(covered, _TILE_GREY, 255).astype(np.uint8)).convert("RGB")
