"""Other tools' tile positions, as top-left corners in level-0 pixels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgcidl._units import Geometry, SlidePx
from pgcidl.features.arrays import spacing
from pgcidl.features.foreign import Foreign


@dataclass(frozen=True)
class Placed:
    """Corners (N, 2), and each tile's (column, row) for finding its neighbours."""

    geometry: Geometry
    coords: NDArray[np.int64]
    cells: NDArray[np.int64]
    is_moved: bool = False  # because some tiles lay wholly before the origin


def place_tiles(bag: Foreign, mpp: float | None) -> Placed | None:
    """Position the tiles, if possible. An unstated tile size is the step between neighbours."""
    if bag.points is None:
        return None
    step = spacing(bag.points)
    side = bag.side or (bag.tile_um / mpp if bag.tile_um and mpp else step)
    if side is None or (step is None and len(bag.points) > 1):
        return None
    corners = bag.points - side / 2 if bag.centres else bag.points
    before = np.where(corners.min(0) <= -side, corners.min(0), 0)
    corners = corners - before
    # Overlapping tiles are closer than their side. A third of a step absorbs rounding.
    step = max(1, min(step or side, side))
    cells = np.floor((corners - corners.min(0)) / step + 1 / 3).astype(np.int64)
    stays_in_microns = bag.in_microns and mpp is None
    scale = 1 / mpp if bag.in_microns and mpp else 1
    coords, side_px = np.rint(corners * scale).astype(np.int64), max(1, round(side * scale))
    width, height = np.maximum(
        bag.extent or coords.max(0) + side_px, coords.max(0).clip(0) + 1
    ).tolist()
    known_mpp = 1.0 if stays_in_microns else mpp
    return Placed(
        Geometry(width, height, known_mpp, SlidePx(side_px), stays_in_microns),
        coords,
        cells,
        bool(before.any()),
    )
