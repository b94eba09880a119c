"""Choosing a slide's tiles: a grid of one physical size, kept where there is tissue."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import SlideError
from pgcidl._units import Geometry, SlidePx, Tiling
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tissue import is_dark_field, tissue_mask

MAX_GRID_CELLS = 4_000_000
_MIN_SIDE_PX = 4
_MIN_TISSUE_SHARE = 0.25
_MASK_PX_PER_TILE = 8
_MASK_PIXELS = 16_000_000


@dataclass(frozen=True, eq=False)
class TiledSlide:
    """A slide file and the cells of its grid that hold tissue, as a (rows, columns) mask."""

    path: Path
    tiling: Tiling
    geometry: Geometry
    kept: NDArray[np.bool_]

    def __len__(self) -> int:
        return int(self.kept.sum())

    @property
    def coords(self) -> NDArray[np.int64]:
        """(N, 2) top-left corners, x then y, in level-0 pixels and raster order."""
        return np.argwhere(self.kept)[:, ::-1].astype(np.int64) * self.geometry.side_px


def tile_slide(reader: SlideReader, mpp: float, tiling: Tiling) -> TiledSlide:
    name = reader.path.name
    side_px = SlidePx(round(tiling.tile_um / mpp))
    geometry = Geometry(reader.width_px, reader.height_px, mpp, side_px)
    _check_size(name, geometry, tiling)
    rows, columns = geometry.grid_shape
    cell = min(_MASK_PX_PER_TILE, side_px, int((_MASK_PIXELS / (rows * columns)) ** 0.5))
    image = reader.read_reduced((columns * side_px, rows * side_px), (columns * cell, rows * cell))
    if is_dark_field(image):
        raise SlideError(
            "not_brightfield",
            f"{name} is mostly black, so it is not a brightfield slide. Leave it out.",
        )
    share = tissue_mask(image).reshape(rows, cell, columns, cell).mean(axis=(1, 3))
    kept = share >= _MIN_TISSUE_SHARE
    if not kept.any():
        raise SlideError(
            "no_tissue", f"{name} shows no stained tissue. Check the scan, or leave it out."
        )
    return TiledSlide(reader.path, tiling, geometry, kept)


def _check_size(name: str, geometry: Geometry, tiling: Tiling) -> None:
    size = f"{name} ({geometry.width_px} × {geometry.height_px} px at {geometry.mpp:.4g} µm/px)"
    tile = f"{tiling.tile_um:g} µm"
    if geometry.side_px < _MIN_SIDE_PX:
        raise SlideError(
            "too_coarse",
            f"{size} has under {_MIN_SIDE_PX} pixels to a tile of {tile}. Raise --tile-um.",
        )
    rows, columns = geometry.grid_shape
    if rows * columns == 0:
        raise SlideError(
            "too_small", f"{size} is smaller than a tile of {tile}. Check its scale and --tile-um."
        )
    if rows * columns > MAX_GRID_CELLS:
        raise SlideError(
            "too_large",
            f"{size} spans {rows * columns:,} tiles of {tile}, and the limit is "
            f"{MAX_GRID_CELLS:,}. Check its scale, or raise --tile-um.",
        )
