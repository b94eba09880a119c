"""The tiles chosen from one slide, as a grid with named boolean layers."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl._units import Geometry, SlidePx, Tiling
from pgcidl.formats import tiles_digest
from pgcidl.slides.left_out import LeftOut
from pgcidl.slides.pyramid import Mask
from pgcidl.slides.stain import StainMap
from pgcidl.slides.stream import Tiles


@dataclass(frozen=True, eq=False)
class TileSet:
    """A slide's grid of tiles: which are used, and what each filter found.

    The layer "kept" marks the tiles that are used, and each filter that ran adds its own layer.
    `bits` packs them at one bit a tile, so that a whole cohort fits in memory. `notices` are the
    filters' warnings, as (what, remedy). A tile folder has no `geometry`, and its grid is one row.
    """

    path: Path
    tiling: Tiling
    geometry: Geometry | None
    side_px: SlidePx
    bits: dict[str, bytes]
    notices: tuple[tuple[str, str], ...] = ()
    stain: StainMap | None = None
    bounds_origin: tuple[int, int] = (0, 0)
    reading: str = ""

    def __len__(self) -> int:
        return self.count("kept")

    def count(self, name: str) -> int:
        """The number of tiles in a layer; 0 if this slide has no such layer."""
        return int.from_bytes(self.bits.get(name, b"")).bit_count()

    @property
    def damaged(self) -> int:
        return self.count("damage")

    @property
    def layers(self) -> dict[str, Mask]:
        """Each layer by name, unpacked to (rows, columns)."""
        shape = self.geometry.grid_shape if self.geometry else (1, len(self))
        flat = {name: np.unpackbits(np.frombuffer(b, np.uint8)) for name, b in self.bits.items()}
        return {name: np.resize(bits, shape).view(bool) for name, bits in flat.items()}

    @property
    def left_out(self) -> dict[str, LeftOut]:
        return LeftOut.of(self.layers)

    @property
    def coords(self) -> NDArray[np.int64]:
        """The kept tiles' top-left corners (N, 2), x then y, in level-0 pixels and raster order."""
        rows, columns = np.nonzero(self.layers["kept"])
        return np.stack([columns, rows], 1) * (self.side_px if self.geometry else 1)

    @property
    def sha256(self) -> str:
        """A digest of the grid and of which tiles are kept. Cached features are keyed by it."""
        grid = asdict(self.geometry) if self.geometry else None
        return tiles_digest(grid, self.side_px, self.bits["kept"], self.reading)

    @property
    def tiles(self) -> Tiles:
        placed, tiling = self.geometry is not None, self.tiling
        return Tiles(
            self.path, self.side_px, tiling.tile_px, placed, self.coords, self.stain, tiling.icc
        )
