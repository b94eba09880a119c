"""Tiles as pixels of a small picture. Other tools' tiles may overlap, and lie on no one grid."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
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
    return raster_of(coords * size / extent, (coords + geometry.side_px) * size / extent, size)


def raster_of(
    near: NDArray[np.float64], far: NDArray[np.float64], size: ArrayLike
) -> NDArray[np.int32]:
    """The same for a picture of this width and height, from the tiles' corners (N, 2) in it."""
    starts = np.rint(near).clip(0, (size := np.asarray(size)) - 1).astype(int)
    ends = np.maximum(starts + 1, np.rint(far).astype(int))
    corners = np.full(size, -1, np.int32)
    corners[starts[:, 0], starts[:, 1]] = np.arange(len(near))
    across = _extended(corners, starts[:, 0], ends[:, 0])
    return _extended(across.T, starts[:, 1], ends[:, 1])


def _extended(
    numbers: NDArray[np.int32], starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> NDArray[np.int32]:
    """Repeat each tile's number down the rows, until its end or the next tile."""
    edges = np.unique(np.concatenate([[0, len(numbers)], starts, ends]).clip(max=len(numbers)))
    bands = numbers[edges[:-1]]  # nothing changes between two edges
    for above, band, row in zip(bands, bands[1:], edges[1:], strict=False):
        np.copyto(band, above, where=(band < 0) & (ends[above] > row))
    return bands.repeat(np.diff(edges), 0)


def silhouette(geometry: Geometry, coords: NDArray[np.int64], longest_px: int) -> Image.Image:
    """Grey tiles on white, to stand in for a slide that was not given."""
    covered = tile_raster(geometry, coords, longest_px) >= 0
    return Image.fromarray(np.where(covered, _TILE_GREY, 255).astype(np.uint8)).convert("RGB")
