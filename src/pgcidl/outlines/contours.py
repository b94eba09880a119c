"""The outline of a raster's cells, as polygons."""

from typing import Any

import contourpy
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry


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
    rings = (np.split(points, ends[1:-1]) for points, ends in zip(*filled, strict=True))
    return shapely.MultiPolygon([shapely.Polygon(outer, holes) for outer, *holes in rings])
