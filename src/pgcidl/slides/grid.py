"""Choosing a slide's tiles: a grid of one physical size, kept where there is tissue."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import SlideError
from pgcidl._units import MAX_TILES, Geometry, SlidePx, Tiling
from pgcidl.slides.ink import ink_masks
from pgcidl.slides.pyramid import Size, not_brightfield
from pgcidl.slides.reader import SlideReader, check_damage, damaged
from pgcidl.slides.stain import StainMap
from pgcidl.slides.stream import Tiles
from pgcidl.slides.tile_folder import TileFolder
from pgcidl.slides.tissue import Mask, glass_colour, is_dark_field, tissue_mask

# The user's own tissue, at a size (width, height) that spans the grid's whole tiles.
OwnMask = Callable[[Geometry, Size], Mask]

_MIN_SIDE_PX = 4
_MIN_TISSUE_SHARE = 0.25
_MASK_MPP, _MASK_PX_PER_TILE, _MASK_PIXELS = 12, 8, 8_000_000


@dataclass(frozen=True, eq=False)
class TiledSlide:
    """A slide file and its chosen tiles, a bit for each cell of the grid, so that a cohort's fit.

    A tile folder has no `geometry`, and its grid is one row. `inked` and `damaged` count tiles
    that were left out. `blank` is the share of a user's mask in which the detector finds nothing.
    """

    path: Path
    tiling: Tiling
    geometry: Geometry | None
    side_px: SlidePx
    bits: bytes
    count: int
    inked: int = 0
    damaged: int = 0
    blank: float = 0.0
    stain: StainMap | None = None

    def __len__(self) -> int:
        return self.count

    @property
    def coords(self) -> NDArray[np.int64]:
        """(N, 2) top-left corners, x then y, in level-0 pixels and raster order."""
        numbers = np.flatnonzero(np.unpackbits(np.frombuffer(self.bits, np.uint8)))
        if self.geometry is None:
            return np.stack([numbers, np.zeros_like(numbers)], 1)
        rows, columns = np.divmod(numbers, self.geometry.grid_shape[1])
        return np.stack([columns, rows], 1) * self.side_px

    @property
    def sha256(self) -> str:
        """Of where the tiles lie."""
        return hashlib.sha256(f"{self.geometry}{self.side_px}".encode() + self.bits).hexdigest()

    @property
    def tiles(self) -> Tiles:
        placed = self.geometry is not None
        return Tiles(self.path, self.side_px, self.tiling.tile_px, placed, self.coords, self.stain)


def tile_slide(
    reader: SlideReader, mpp: float, tiling: Tiling, own_mask: OwnMask | None = None
) -> TiledSlide:
    name = reader.path.name
    geometry = _geometry(reader, mpp, tiling)
    (rows, columns), side_px = geometry.grid_shape, geometry.side_px
    wanted = max(_MASK_PX_PER_TILE, round(side_px * mpp / _MASK_MPP))
    cell = min(wanted, side_px, max(2, math.isqrt(_MASK_PIXELS // (rows * columns))))
    size, mask_mpp = (columns * cell, rows * cell), side_px * mpp / cell

    def share(mask: Mask) -> NDArray[np.float64]:
        return mask.reshape(rows, cell, columns, cell).sum(1, np.int32).sum(2) / cell**2

    image, lost = reader.read_reduced((columns * side_px, rows * side_px), size, cell)
    if is_dark_field(image):
        raise not_brightfield(name, "is mostly black")
    inked = np.zeros((rows, columns), bool)
    if not (tiling.keep_ink or own_mask):
        coloured, marks = ink_masks(image, mask_mpp)
        inked = share(marks) > 0
        image[coloured | marks] = glass_colour(image)
    kept = detected = share(tissue_mask(image, mask_mpp)) >= _MIN_TISSUE_SHARE
    if own_mask:
        kept = share(own_mask(geometry, size)) >= _MIN_TISSUE_SHARE
    spoilt = (share(lost) > 0) & (kept if own_mask else True)
    kept, count = kept & ~inked & ~spoilt, int(spoilt.sum())
    if count and not kept.any():
        raise damaged(name, "wherever it may have tissue")
    check_damage(name, count, int(kept.sum()) + count)
    if not kept.any():
        cause = "has no whole tile in its mask" if own_mask else "shows no stained tissue"
        raise SlideError("no_tissue", f"{name} {cause}. Check it with `inspect --preview`.")
    return TiledSlide(
        reader.path,
        tiling,
        geometry,
        side_px,
        np.packbits(kept).tobytes(),
        int(kept.sum()),
        inked=int(inked.sum()),
        damaged=count,
        blank=float((~detected)[kept].mean()),
    )


def tile_folder(path: Path, tiling: Tiling) -> TiledSlide:
    folder = TileFolder(path)
    if len(folder) > MAX_TILES:
        raise SlideError(
            "too_large", f"{path.name} holds over {MAX_TILES:,} images. Give each slide a folder."
        )
    bits = np.packbits(np.ones(len(folder), bool)).tobytes()
    return TiledSlide(path, tiling, None, SlidePx(folder.side_px()), bits, len(folder))


def _geometry(reader: SlideReader, mpp: float, tiling: Tiling) -> Geometry:
    name = reader.path.name
    if tiling.tile_um is None:
        raise SlideError(
            "no_scale",
            f"{name} cannot be cut into tiles, because the model learnt from tile images of "
            "unstated size. Give tile folders, or train again with --tile-um.",
        )
    side_px = SlidePx(round(tiling.tile_um / mpp))
    geometry = Geometry(reader.width_px, reader.height_px, mpp, side_px)
    size = f"{name} ({geometry.width_px} × {geometry.height_px} px at {mpp:.4g} µm/px)"
    tile = f"{tiling.tile_um:g} µm"
    if side_px < _MIN_SIDE_PX:
        raise SlideError(
            "too_coarse",
            f"{size} has under {_MIN_SIDE_PX} pixels to a tile of {tile}. Raise --tile-um.",
        )
    rows, columns = geometry.grid_shape
    if rows * columns == 0:
        raise SlideError(
            "too_small", f"{size} is smaller than a tile of {tile}. Check its scale and --tile-um."
        )
    if rows * columns > MAX_TILES:
        raise SlideError(
            "too_large",
            f"{size} spans {rows * columns:,} tiles of {tile}, and the limit is "
            f"{MAX_TILES:,}. Check its scale, or raise --tile-um.",
        )
    return geometry
