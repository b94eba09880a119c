"""Rasters of a slide: of its cells for fine maps, and of its tiles for small pictures."""

import math
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from scipy import ndimage
from shapely.geometry.base import BaseGeometry

from pgcidl._units import Geometry

Plane = NDArray[np.float32]
Mask = NDArray[np.bool_]
_TILE_GREY = 200


class CellRaster:
    """The cells of tiles at `coords` (N, 2), `side` to a tile. It starts at the slide's (0, 0)."""

    def __init__(self, geometry: Geometry, coords: NDArray[np.int64], side: int) -> None:
        self.side = side
        self.cell_px = geometry.side_px / side
        extent = geometry.height_px, geometry.width_px
        self.shape = tuple(math.ceil(length * side / geometry.side_px) for length in extent)
        self._grid = tuple(math.ceil(cells / side) for cells in self.shape)
        self._columns, self._rows = (coords // geometry.side_px).T
        self.analysed = self.assembled(np.ones((len(coords), side, side), np.float32)) > 0
        self._coverage: dict[float, Plane] = {}

    def cut_to(self, outline: BaseGeometry) -> None:
        """Leave out the cells whose centres lie outside an outline, unless none would be left."""
        rows, columns = np.nonzero(self.analysed)
        centres = (columns + 0.5) * self.cell_px, (rows + 0.5) * self.cell_px
        inside = shapely.contains_xy(outline, *centres)
        if inside.any():
            self.analysed[rows, columns] = inside

    def assembled(self, cells: Plane) -> Plane:
        """Lay each tile's cells (N, n, n) side by side. Those beyond the slide's edge are cut."""
        rows, columns = self._grid
        plane = np.zeros((rows, self.side, columns, self.side), np.float32)
        plane[self._rows, :, self._columns] = cells
        return plane.reshape(rows * self.side, -1)[: self.shape[0], : self.shape[1]]

    def smoothed(self, plane: Plane, sigma: float) -> Plane:
        """A Gaussian mean over the analysed cells, across the tiles' borders."""
        if sigma not in self._coverage:
            self._coverage[sigma] = _blurred(self.analysed.astype(np.float32), sigma).clip(1e-9)
        return _blurred(plane * self.analysed, sigma) / self._coverage[sigma] * self.analysed

    def interpolated(self, values: ArrayLike) -> Plane:
        """Each tile's value (N,) at its centre, and linear between the centres."""
        return self._enlarged(values) / self._nearness * self.analysed

    @cached_property
    def _nearness(self) -> Plane:
        return self._enlarged(np.ones(len(self._rows))).clip(1e-9)

    def _enlarged(self, values: ArrayLike) -> Plane:
        grid = np.zeros(self._grid, np.float32)
        grid[self._rows, self._columns] = values
        height, width = self.shape
        box = 0, 0, width / self.side, height / self.side
        enlarged = Image.fromarray(grid).resize((width, height), Image.Resampling.BILINEAR, box)
        return np.asarray(enlarged)


def _blurred(plane: Plane, sigma: float) -> Plane:
    return ndimage.gaussian_filter(plane, sigma, mode="constant", truncate=3)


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


def raster_of(near: ArrayLike, far: ArrayLike, size: ArrayLike) -> NDArray[np.int32]:
    """The same for a picture of this size, from corners (N, 2) that may lie on no one grid."""
    size = np.asarray(size)
    starts = np.rint(near).clip(0, size - 1).astype(int)
    ends = np.maximum(starts + 1, np.rint(far).astype(int))
    corners = np.full(size, -1, np.int32)
    corners[starts[:, 0], starts[:, 1]] = np.arange(len(starts))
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
