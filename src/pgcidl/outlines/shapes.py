"""The shape that every outline format is read into, operations on polygons, and tracing."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import contourpy
import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from shapely.geometry.base import BaseGeometry

from pgcidl._errors import PgcidlError

UNCLASSIFIED = "unclassified"
MAX_CROSSINGS = 10_000
_SIDES_AT_ONCE = 16  # each may cross all the others
_FARTHEST_PX = 1e9
_ROUNDING = 1e-6


class TangledOutlineError(PgcidlError):
    """A ring crosses itself so often that merging it with others would take minutes."""


@dataclass(frozen=True)
class Shape:
    """One drawn object, in level-0 pixels. `area` is empty for a point or a line.

    `name` is the object's own, if it has one. A core of a microarray may be marked as missing.
    """

    class_name: str
    area: BaseGeometry
    name: str = ""
    is_core: bool = False
    is_missing: bool = False


def polygon(vertices: Sequence[Sequence[float]]) -> BaseGeometry:
    """Make a valid polygon of all that a ring encloses, even if a freehand line crosses itself."""
    points = np.array([vertex[:2] for vertex in vertices], float)
    if not (np.abs(points) < _FARTHEST_PX).all():
        raise ValueError("a coordinate is not a number, or lies on no slide")
    if len(points) < 3:
        return shapely.Polygon()
    area = shapely.Polygon(points)
    if math.comb(len(points), 2) > MAX_CROSSINGS and not area.exterior.is_simple:
        _check_crossings(shapely.get_coordinates(area))
    return shapely.make_valid(area, method="structure", keep_collapsed=False)


def _check_crossings(ring: NDArray[np.float64]) -> None:
    """Refuse a closed ring (M, 2) if too many pairs of its sides meet, other than neighbours."""
    ends = np.stack([ring[:-1], ring[1:]], 1)
    sides = np.asarray(shapely.linestrings(ends[(ring[:-1] != ring[1:]).any(1)]))
    tree = shapely.STRtree(sides)
    crossings = 0
    for first in range(0, len(sides), _SIDES_AT_ONCE):
        these, others = tree.query(sides[first : first + _SIDES_AT_ONCE], "intersects")
        apart = others - (first + these)
        crossings += int(np.count_nonzero((apart > 1) & (apart < len(sides) - 1)))
        if crossings > MAX_CROSSINGS:
            raise TangledOutlineError(
                f"An outline is over the limit of {MAX_CROSSINGS:,} self-crossings. Simplify it, "
                "or draw it again."
            )


def ellipse(centre: ArrayLike, radii: ArrayLike) -> BaseGeometry:
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return polygon((centre + np.c_[np.cos(angles), np.sin(angles)] * radii).tolist())


def joined(areas: Iterable[BaseGeometry], without: Iterable[BaseGeometry] = ()) -> BaseGeometry:
    return _union(list(areas)).difference(_union(list(without)))


def _union(areas: list[BaseGeometry]) -> BaseGeometry:
    # GEOS would take even a single area apart and join its parts again, which is slow.
    return areas[0] if len(areas) == 1 else shapely.union_all(areas)


def traced(cells: NDArray[np.bool_], cell_px: tuple[float, float]) -> BaseGeometry:
    """The area of the true cells (H, W), of this width and height, with its corners cut."""
    rows = np.flatnonzero(cells.any(1))
    columns = np.flatnonzero(cells.any(0))
    if not len(rows):
        return shapely.Polygon()
    padded = np.pad(cells[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    x = (np.arange(padded.shape[1]) + columns[0] - 0.5) * cell_px[0]
    y = (np.arange(padded.shape[0]) + rows[0] - 0.5) * cell_px[1]
    # Just under a half, so that cells whose corners touch are joined, and not left to rounding.
    generator = contourpy.contour_generator(x, y, padded, fill_type="OuterOffset")
    filled: Any = generator.filled(0.499, 2)
    polygons = []
    for points, ends in zip(*filled, strict=True):
        outer, *holes = map(_corners, np.split(points, ends[1:-1]))
        polygons.append(shapely.Polygon(outer, holes))
    return shapely.MultiPolygon(polygons)


def _corners(ring: NDArray[np.float64]) -> NDArray[np.float64]:
    """A closed ring's points (M, 2), without those that lie on a straight or diagonal run."""
    after = np.diff(ring, axis=0)
    before = np.roll(after, 1, 0)
    turns = before[:, 0] * after[:, 1] - before[:, 1] * after[:, 0]
    return ring[:-1][np.abs(turns) > _ROUNDING]
