"""Tiles as pixels of a small picture. Other tools' tiles may overlap, and lie on no one grid."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl._units import Geometry

_TILE_GREY = 200


def tile_raster(
    geometry: Geometry, coords: NDArray[np.int64], longest_px: int
) -> NDArray[np.int32]:
    """The number of the tile at each pixel of the whole slide, or -1: (H, W)."""
    extent = np.array([geometry.width_px, geometry.height_px])
    size = np.maximum(1, np.rint(extent * longest_px / extent.max())).astype(int)
    starts = np.rint(coords * size / extent).clip(0, size - 1).astype(int)
    ends = np.maximum(starts + 1, np.rint((coords + geometry.side_px) * size / extent).astype(int))
    numbers = np.full(size[::-1], -1, np.int32)
    for number, (left, top, right, bottom) in enumerate(np.hstack([starts, ends]).tolist()):
        numbers[top:bottom, left:right] = number
    return numbers


def silhouette(geometry: Geometry, coords: NDArray[np.int64], longest_px: int) -> Image.Image:
    """Grey tiles on white, to stand in for a slide that was not given."""
    covered = tile_raster(geometry, coords, longest_px) >= 0
    return Image.fromarray(np.where(covered, _TILE_GREY, 255).astype(np.uint8)).convert("RGB")
