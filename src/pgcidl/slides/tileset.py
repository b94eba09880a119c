"""The tiles chosen from one slide, as a grid with named boolean layers."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from pgcidl._notices import Notice
from pgcidl._units import Geometry, SlidePx, Tiling
from pgcidl.formats import tiles_digest
from pgcidl.outlines.regions import Region
from pgcidl.slides.colour import StainMap
from pgcidl.slides.pyramid import Mask, Point
from pgcidl.slides.stream import Tiles

REASONS = {"ink": "Pen", "blur": "Out of focus", "folds": "Folded"}  # by the layer's name


@dataclass(frozen=True)
class LeftOut:
    """What one quality filter left out: its `share` of the tissue's tiles, and all that it marks.

    `runs` has the first tile of each run and the one after its last, counted along the grid's rows.
    """

    share: float
    runs: str

    def coords(self, geometry: Geometry) -> NDArray[np.int64]:
        rows, columns = geometry.grid_shape
        edges = np.array(self.runs.split(), np.int64)
        numbers = np.flatnonzero(np.searchsorted(edges, np.arange(rows * columns), "right") % 2)
        return np.c_[numbers % columns, numbers // columns] * geometry.side_px


@dataclass(frozen=True, eq=False)
class TileSet:
    """A slide's grid of tiles: which are used, and what each filter found.

    The layer "kept" marks the tiles that are used, and each filter that ran adds its own layer.
    `bits` packs them at one bit a tile, so that a whole cohort fits in memory. `notices` are the
    filters' warnings, as (what, remedy). A tile folder has no `geometry`, and its grid is one row.
    The tiles of a `region` are some of those of its `whole` slide, on the same grid.
    """

    path: Path
    tiling: Tiling
    geometry: Geometry | None
    side_px: SlidePx
    bits: dict[str, bytes]
    notices: tuple[Notice, ...] = ()
    stain: StainMap | None = None
    bounds_origin: Point = (0, 0)
    reading: str = ""
    states: dict[Path, str] = field(default_factory=dict)  # of the slide and mask, before tiling
    region: Region | None = None
    whole: "TileSet | None" = None

    def within(self, region: Region, corners: NDArray[np.int64]) -> "TileSet":
        """The region's part: the kept tiles at `corners`, and what the filters found inside it."""
        assert self.geometry
        rows, columns = self.geometry.grid_shape
        across, down = ((np.arange(count) + 0.5) * self.side_px for count in (columns, rows))
        inside = np.packbits(shapely.contains_xy(region.area, across[None], down[:, None]))
        bits = {
            name: (np.frombuffer(layer, np.uint8) & inside).tobytes()
            for name, layer in self.bits.items()
        }
        kept = np.zeros((rows, columns), bool)
        kept[corners[:, 1] // self.side_px, corners[:, 0] // self.side_px] = True
        bits["kept"] = np.packbits(kept).tobytes()
        return replace(self, bits=bits, region=region, whole=self)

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
        return {
            name: np.resize(np.unpackbits(np.frombuffer(bits, np.uint8)), shape).view(bool)
            for name, bits in self.bits.items()
        }

    @property
    def left_out(self) -> dict[str, LeftOut]:
        """An entry for each quality filter that ran, even if it left nothing out."""
        layers = self.layers
        lost = {}
        for name in REASONS:
            if name in layers:  # pen on bare glass is drawn, but is no share of the tissue
                lost[name] = layers.get(f"tissue under {name}", layers[name]).sum()
        tissue = len(self) + sum(lost.values())
        entries = {}
        for name, count in lost.items():
            edges = np.flatnonzero(np.diff(layers[name].ravel(), prepend=False, append=False))
            entries[name] = LeftOut(round(float(count / tissue), 4), " ".join(map(str, edges)))
        return entries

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
        placed = self.geometry is not None
        tile_px = self.tiling.tile_px
        icc = self.tiling.icc
        return Tiles(self.path, self.side_px, tile_px, placed, self.coords, self.stain, icc)
