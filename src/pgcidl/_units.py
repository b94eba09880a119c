"""Micrometres on the glass, pixels of the scan, and pixels as the encoder sees them."""

from dataclasses import dataclass
from typing import NewType

Microns = NewType("Microns", float)
SlidePx = NewType("SlidePx", int)
TilePx = NewType("TilePx", int)

# From beyond a 100× oil objective to below a 1× one. A stated scale outside is not a scanner's.
MIN_MPP, MAX_MPP = 0.05, 16.0


@dataclass(frozen=True)
class Tiling:
    """A tile's side on the glass, and after resizing for the encoder."""

    tile_um: Microns
    tile_px: TilePx

    @property
    def mpp(self) -> float:
        return self.tile_um / self.tile_px

    def __str__(self) -> str:
        return f"{self.tile_um:g} µm at {self.tile_px} px ({self.mpp:.3g} µm/px)"


@dataclass(frozen=True)
class Geometry:
    """One slide's level 0: its size, its scale, and the side of a tile in it."""

    width_px: SlidePx
    height_px: SlidePx
    mpp: float
    side_px: SlidePx

    @property
    def grid_shape(self) -> tuple[int, int]:
        """Rows and columns of whole tiles, counted from (0, 0)."""
        return self.height_px // self.side_px, self.width_px // self.side_px

    @property
    def tile_area_mm2(self) -> float:
        return (self.side_px * self.mpp / 1000) ** 2
