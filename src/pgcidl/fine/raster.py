"""A slide's cells as one raster, and moving values between it and the tiles."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from pgcidl._units import Geometry

Plane = NDArray[np.float32]


class CellRaster:
    """The cells of tiles at `coords` (N, 2), `side` to a tile. It starts at the slide's (0, 0)."""

    def __init__(self, geometry: Geometry, coords: NDArray[np.int64], side: int) -> None:
        self.side, self.cell_px = side, geometry.side_px / side
        extent = geometry.height_px, geometry.width_px
        self.shape = tuple(math.ceil(length * side / geometry.side_px) for length in extent)
        self._grid = tuple(-(-cells // side) for cells in self.shape)
        self._columns, self._rows = (coords // geometry.side_px).T
        self.analysed = self.assembled(np.ones((len(coords), side, side), np.float32)) > 0
        self._coverage: dict[float, Plane] = {}

    def assembled(self, cells: Plane) -> Plane:
        """Lay each tile's cells (N, n, n) side by side. Those beyond the slide's edge are cut."""
        (rows, columns), side = self._grid, self.side
        plane = np.zeros((rows, side, columns, side), np.float32)
        plane[self._rows, :, self._columns] = cells
        return plane.reshape(rows * side, -1)[: self.shape[0], : self.shape[1]]

    def smoothed(self, plane: Plane, sigma: float) -> Plane:
        """A Gaussian mean over the analysed cells, across the tiles' borders."""
        if sigma not in self._coverage:
            self._coverage[sigma] = _blurred(self.analysed.astype(np.float32), sigma).clip(1e-9)
        return _blurred(plane * self.analysed, sigma) / self._coverage[sigma] * self.analysed

    def interpolated(self, values: NDArray[np.floating] | NDArray[np.bool_]) -> Plane:
        """Each tile's value (N,) at its centre, and linear between the centres."""
        return self._enlarged(values) / self._nearness * self.analysed

    @cached_property
    def _nearness(self) -> Plane:
        return self._enlarged(np.ones(len(self._rows))).clip(1e-9)

    def _enlarged(self, values: NDArray[np.floating] | NDArray[np.bool_]) -> Plane:
        grid = np.zeros(self._grid, np.float32)
        grid[self._rows, self._columns] = values
        (height, width), size = self.shape, (self.shape[1], self.shape[0])
        box = 0, 0, width / self.side, height / self.side
        return np.asarray(Image.fromarray(grid).resize(size, Image.Resampling.BILINEAR, box))


def _blurred(plane: Plane, sigma: float) -> Plane:
    return ndimage.gaussian_filter(plane, sigma, mode="constant", truncate=3)
