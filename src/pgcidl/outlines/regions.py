"""Regions: the named outlines of a slide that are cases of their own, such as cores or levels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from pgcidl._names import spelling_key
from pgcidl._units import Geometry
from pgcidl.formats import digest
from pgcidl.outlines.shapes import UNCLASSIFIED, Shape, joined

_LEAST_SHARE = 0.5  # of a tile that must be inside
_LEAST_SHARE_IF_FINE = 0.04
_MARK = "@"  # between the parts of a region's fingerprint


@dataclass(frozen=True)
class Region:
    """A named part of a slide. `wkt` is its outline in the slide's level-0 pixels."""

    name: str
    wkt: str

    @classmethod
    def of(cls, name: str, shapes: Iterable[Shape]) -> "Region":
        return cls(name, shapely.to_wkt(joined(shape.area for shape in shapes), -1))

    @cached_property
    def area(self) -> BaseGeometry:
        return shapely.from_wkt(self.wkt)

    def window(self, slide: Geometry) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of the whole tiles around it, within the slide."""
        side = slide.side_px
        corners = np.reshape(self.area.bounds, (2, 2)) / side
        extent = np.array([slide.width_px, slide.height_px])
        left, top = (np.floor(corners[0]) * side).clip(0, (extent - 1) // side * side)
        right, bottom = (np.ceil(corners[1]) * side).clip((left + 1, top + 1), extent)
        return int(left), int(top), int(right), int(bottom)

    def fingerprint(self, slide: str) -> str:
        """Its slide's fingerprint, its place and its shape. The name is no part of it."""
        box = ",".join(f"{edge:.0f}" for edge in self.area.bounds)
        return _MARK.join([slide, box, digest(self.wkt)[:16]])


def slide_of(fingerprint: str) -> str:
    """The fingerprint of the whole slide, given its own or that of one of its regions."""
    return fingerprint.partition(_MARK)[0]


def shares_tissue(fingerprint: str, others: Iterable[str]) -> bool:
    """Whether any of the others is this slide, or a region in much the same place on it."""
    slide = slide_of(fingerprint)
    for other in others:
        if slide_of(other) != slide:
            continue
        if slide in (fingerprint, other) or mostly_overlap(_box(fingerprint), _box(other)):
            return True
    return False


def _box(fingerprint: str) -> BaseGeometry:
    left, top, right, bottom = map(float, fingerprint.split(_MARK)[1].split(","))
    return shapely.box(left, top, right, bottom)


def mostly_overlap(first: BaseGeometry, second: BaseGeometry) -> bool:
    return bool(first.intersection(second).area >= min(first.area, second.area) / 2)


def candidates(shapes: Sequence[Shape]) -> list[Shape]:
    """The shapes that may be cases. Beside a microarray's cores, others mark what is in them."""
    drawn = [shape for shape in shapes if not shape.area.is_empty]
    cores = [shape for shape in drawn if shape.is_core]
    return cores or [shape for shape in drawn if spelling_key(shape.class_name) != "ignore*"]


def by_name(shapes: Sequence[Shape]) -> dict[str, list[Shape]]:
    """Group the candidates by name, or by class if none has a name. The others are under ""."""
    shapes = candidates(shapes)
    has_names = any(shape.name.strip() for shape in shapes)
    spellings: dict[str, str] = {}
    groups = defaultdict(list)
    for shape in shapes:
        name = " ".join(shape.name.split())
        if not has_names and shape.class_name != UNCLASSIFIED:
            name = " ".join(shape.class_name.split())
        groups[spellings.setdefault(spelling_key(name), name)].append(shape)
    return dict(groups)


def tiles_of(
    regions: Mapping[str, Region], corners: NDArray[np.int64], slide: Geometry
) -> dict[str, NDArray[np.intp]]:
    """For each region, the rows of the tiles at `corners` (N, 2) that are at least half inside.

    A fine map is cut to the outline, so it also takes the rim's tiles, unless another has more.
    """
    far = np.minimum(corners + slide.side_px, (slide.width_px, slide.height_px))
    tiles = np.asarray(shapely.box(*corners.T, *far.T))
    tree = shapely.STRtree(tiles)
    touched = {}
    most = np.zeros(len(tiles))
    for name, region in regions.items():
        rows = np.sort(tree.query(region.area, "intersects"))
        inside = shapely.area(shapely.intersection(tiles[rows], region.area))
        shares = inside / shapely.area(tiles[rows]).clip(1)
        most[rows] = np.maximum(most[rows], shares)
        touched[name] = rows, shares
    least = _LEAST_SHARE_IF_FINE if slide.has_partial_tiles else _LEAST_SHARE
    needed = most.clip(least, _LEAST_SHARE)
    return {name: rows[shares >= needed[rows]] for name, (rows, shares) in touched.items()}
