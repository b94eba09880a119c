"""The shape that every outline format is read into, and operations on polygons."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import ArrayLike
from shapely.geometry.base import BaseGeometry

UNCLASSIFIED = "unclassified"
_FARTHEST_PX = 1e9


@dataclass(frozen=True)
class Shape:
    """One drawn object, in level-0 pixels. `area` is empty for a point or a line."""

    class_name: str
    area: BaseGeometry


def polygon(vertices: Sequence[Sequence[float]]) -> BaseGeometry:
    """Make a valid polygon of all that a ring encloses, even if a freehand line crosses itself."""
    points = np.array([vertex[:2] for vertex in vertices], float)
    if not (np.abs(points) < _FARTHEST_PX).all():
        raise ValueError("a coordinate is not a number, or lies on no slide")
    if len(points) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)


def ellipse(centre: ArrayLike, radii: ArrayLike) -> BaseGeometry:
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return polygon((centre + np.c_[np.cos(angles), np.sin(angles)] * radii).tolist())


def joined(areas: Iterable[BaseGeometry], without: Iterable[BaseGeometry] = ()) -> BaseGeometry:
    return shapely.union_all(list(areas)).difference(shapely.union_all(list(without)))
