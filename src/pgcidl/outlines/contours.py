"""The outline of a raster's cells, as polygons."""

from typing import Any

import contourpy
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

_ROUNDING_PX = 1e-6


def traced(cells: NDArray[np.bool_], cell_px: tuple[float, float]) -> BaseGeometry:
    """The area of the true cells (H, W), of this width and height, with its corners cut."""
    rows, columns = np.flatnonzero(cells.any(1)), np.flatnonzero(cells.any(0))
    if not len(rows):
        return shapely.Polygon()
    top, left = rows[0], columns[0]
    padded = np.pad(cells[top : rows[-1] + 1, left : columns[-1] + 1], 1)
    x, y = (
        (np.arange(n) + at - 0.5) * px
        for n, at, px in zip(padded.shape[::-1], (left, top), cell_px, strict=True)
    )
    # Just under a half, so that cells whose corners touch are joined, and not left to rounding.
    generator = contourpy.contour_generator(x, y, padded, fill_type="OuterOffset")
    filled: Any = generator.filled(0.499, 2)
    polygons = []
    for points, ends in zip(*filled, strict=True):
        outer, *holes = map(_corners, np.split(points, ends[1:-1]))
        polygons.append(shapely.Polygon(outer, holes))
    return shapely.MultiPolygon(polygons)


def _corners(ring: NDArray[np.float64]) -> NDArray[np.float64]:
    """A closed ring's points (M, 2), without the third or so that lie on a straight run."""
    steps = np.diff(ring, axis=0)
    turns = np.abs(steps - np.roll(steps, 1, 0)).sum(1)
    return ring[:-1][turns > _ROUNDING_PX]
