"""Micrometres on the glass, pixels of the scan, and pixels as the encoder sees them."""

from dataclasses import dataclass, field
from math import ceil
from typing import Literal, NewType

Microns = NewType("Microns", float)
SlidePx = NewType("SlidePx", int)
TilePx = NewType("TilePx", int)
StainMethod = Literal["macenko", "reinhard"]

# From beyond a 100× oil objective to below a 1× one. A stated scale outside is not a scanner's.
MIN_MPP = 0.05
MAX_MPP = 16.0
FIRST_FILTERS = 1
NEWEST_FILTERS = 2
MAX_TILES = 4_000_000  # of one slide's grid, folder or feature file


@dataclass(frozen=True)
class Tiling:
    """A tile's side on the glass, and after resizing for the encoder.

    Tile images may have no `tile_um`. Each `keep_` turns off a filter. `fine` also keeps the
    partial tiles at a slide's edges, and those with little tissue. `filters` is their version,
    which a stored model keeps. It only chooses tiles, so features of two versions can be mixed.
    """

    tile_um: Microns | None
    tile_px: TilePx
    keep_ink: bool = False
    stain: StainMethod | None = None
    fine: bool = False
    keep_blur: bool = False
    keep_folds: bool = False
    icc: bool = False
    filters: int = field(default=NEWEST_FILTERS, compare=False)

    def __str__(self) -> str:
        if self.tile_um is not None:
            mpp = self.tile_um / self.tile_px
            size = f"{self.tile_um:g} µm at {self.tile_px} px ({mpp:.3g} µm/px)"
        elif self.tile_px:
            size = f"unstated size at {self.tile_px} px"
        else:
            return "another tool"
        details = {
            f"normalised by {str(self.stain).title()}'s method": self.stain,
            "with those at the edges": self.fine,
            "by their colour profiles": self.icc,
            "keeping pen": self.keep_ink,
            "keeping blur": self.keep_blur,
            "keeping folds": self.keep_folds,
        }
        return ", ".join([size, *(words for words, applies in details.items() if applies)])


OTHER_TOOLS_TILING = Tiling(None, TilePx(0))


@dataclass(frozen=True)
class Geometry:
    """One slide's level 0: its size, its scale, and the side of a tile in it.

    Other tools' features may lack the scale, or be `in_microns` until it is known.
    """

    width_px: SlidePx
    height_px: SlidePx
    mpp: float | None
    side_px: SlidePx
    in_microns: bool = False
    has_partial_tiles: bool = False

    @property
    def grid_shape(self) -> tuple[int, int]:
        """Rows and columns of tiles, counted from (0, 0)."""
        if self.has_partial_tiles:
            return ceil(self.height_px / self.side_px), ceil(self.width_px / self.side_px)
        return self.height_px // self.side_px, self.width_px // self.side_px
