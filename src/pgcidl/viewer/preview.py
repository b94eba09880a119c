"""A slide's map as a reader's strokes change it: within each, and on tissue like it close by.

Tissue is like a stroke if its features lie on the stroke's side of a boundary between the stroke
and its surroundings. The farther it is from the stroke, the more clearly it must do so.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage

from pgcidl._errors import PgcidlError
from pgcidl.encoders.cell_code import CellCode
from pgcidl.features.bags import BagFile, rows_at
from pgcidl.features.file import read_cells
from pgcidl.fine.map import NOT_ANALYSED, Labels
from pgcidl.outlines.corrections import Stroke
from pgcidl.outlines.shapes import polygon
from pgcidl.results.slide import SlideResult
from pgcidl.runs.slides import SlideOrigin
from pgcidl.viewer.catalogue import Finder

Indices = NDArray[np.int64]
Features = NDArray[np.floating]

_REACH_TILES = 2  # a stroke reaches as far as its own radius, but no farther than this
_SAMPLED_TILES = 100
_SIGMA = 1.0  # in cells
_REMEMBERED_STROKES = 256


class _Places(NamedTuple):
    """Cells or tiles: their `number` in the flat map, their centres, and their tile and cell."""

    number: Indices
    x: NDArray[np.float64]
    y: NDArray[np.float64]
    tile: Indices
    row: Indices
    column: Indices

    def where(self, kept: NDArray[np.bool_]) -> "_Places":
        return _Places._make(values[kept] for values in self)


class Preview:
    """The previews of one slide. Without its features, `notice` says so and no stroke spreads."""

    def __init__(self, slide: SlideResult, origin: SlideOrigin, finder: Finder) -> None:
        self.notice = ""
        features = code = None
        try:
            features, code = _features_of(slide, origin, finder)
        except PgcidlError as error:
            self.notice = f"Only what you painted has changed. {error}"
        assert slide.tile_factors is not None
        self._tiles = _Map(slide, slide.tile_factors + 1, features, None)
        self._cells = slide.fine and _Map(slide, slide.fine.factors, features, code)

    def tile_factors(self, strokes: Sequence[Stroke]) -> Indices:
        """Each tile's index among the factors."""
        return self._tiles.painted(strokes).astype(np.int64) - 1

    def cell_factors(self, strokes: Sequence[Stroke]) -> Labels | None:
        """The fine map's raster of factors, if the slide has one."""
        return self._cells.painted(strokes) if self._cells else None


def _features_of(
    slide: SlideResult, origin: SlideOrigin, finder: Finder
) -> tuple[Features, CellCode | None]:
    stored = next(iter(origin.features.values()))
    path = finder.features(stored)
    if path is None:
        raise PgcidlError(f"To spread it, {stored} is needed: give --slides or --cache its folder.")
    bag = BagFile.checked(path, origin.mpp).read()
    rows = None
    if slide.region and bag.coords is not None:  # the file may be the whole slide's
        rows = rows_at(bag.coords, slide.coords)
        bag = bag.of_tiles(rows)
    if bag.coords is None or not np.array_equal(bag.coords, slide.coords):
        raise PgcidlError(f"{path} no longer has this map's tiles.")
    if not slide.fine:
        return bag.features, None
    code = read_cells(path)
    return bag.features, code if rows is None else code.of_tiles(rows)


@dataclass(eq=False)
class _Map:
    """A fine map's `labels` (H, W) with the cells' `code`, or those of the tiles (N,)."""

    slide: SlideResult
    labels: NDArray[np.integer]
    features: Features | None
    code: CellCode | None

    def __post_init__(self) -> None:
        self._is_fine = self.labels.ndim == 2
        self._tile_px = self.slide.map_geometry.side_px
        self._side = round(self._tile_px / (self.slide.fine_px or 1)) if self._is_fine else 1
        self._cell_px = self._tile_px / self._side
        # The page sends all its strokes with each new one.
        self._reached = functools.lru_cache(_REMEMBERED_STROKES)(self._reach)

    def painted(self, strokes: Sequence[Stroke]) -> Labels:
        """The labels after the strokes. A later one covers an earlier, but its spread does not."""
        labels = self.labels.astype(np.uint8)
        reached = [(stroke, *self._reached(tuple(stroke.points))) for stroke in strokes]
        for stroke, _, alike in reached:
            labels.flat[alike] = stroke.factor_index + 1
        for stroke, within, _ in reached:
            labels.flat[within] = stroke.factor_index + 1
        return labels

    def _reach(self, points: tuple[tuple[float, float], ...]) -> tuple[Indices, Indices]:
        """The places within a stroke, and those close by that are like it."""
        area = polygon(points)
        radius = math.sqrt(area.area / math.pi)
        reach = min(radius, _REACH_TILES * self._tile_px)
        near = self._places_in(area.buffer(2 * max(reach, self._cell_px)))
        distances = np.zeros(len(near.x))
        shapely.prepare(area)
        is_around = ~shapely.contains_xy(area, near.x, near.y)
        around = near.where(is_around)
        distances[is_around] = shapely.distance(area, shapely.points(around.x, around.y))
        if len(distances) and is_around.all():  # a stroke that lies between the places' centres
            is_around = distances > min(distances.min(), self._cell_px)
        within = near.number[~is_around]
        if self.features is None or is_around.all() or not is_around.any():
            return within, within[:0]
        needed = 0.5 + 0.5 * distances / reach
        is_alike = (self._likeness(near, is_around) > needed) & (distances <= reach)
        return within, near.number[is_alike & is_around]

    def _places_in(self, area: shapely.Geometry) -> _Places:
        """The analysed places whose centres lie in an area."""
        shapely.prepare(area)
        corners = self.slide.coords
        squares = shapely.box(*corners.T, *(corners + self._tile_px).T)
        tiles = np.flatnonzero(shapely.intersects(area, squares))
        which, row, column = np.indices((len(tiles), self._side, self._side)).reshape(3, -1)
        tile = tiles[which]
        x = corners[tile, 0] + (column + 0.5) * self._cell_px
        y = corners[tile, 1] + (row + 0.5) * self._cell_px
        places = _Places(tile, x, y, tile, row, column)
        if self._is_fine:
            height, width = self.labels.shape
            across, down = (np.array([x, y]) // self._cell_px).astype(np.int64)
            places = places._replace(number=down * width + across)
            places = places.where((across < width) & (down < height))
        places = places.where(self.labels.flat[places.number] != NOT_ANALYSED)
        return places.where(shapely.contains_xy(area, places.x, places.y))

    def _likeness(self, near: _Places, is_around: NDArray[np.bool_]) -> Features:
        """Each place's position between the stroke's surroundings, at 0, and the stroke, at 1."""
        assert self.features is not None
        painted = self._sampled_vectors(near.where(~is_around))
        others = self._sampled_vectors(near.where(is_around))
        variances = np.concatenate([painted, others]).var(0).clip(1e-12)
        direction = ((painted.mean(0) - others.mean(0)) / variances).astype(np.float32)
        if self.code:
            planes = self.code.evidence(self.features, direction[None])
            values = self._smoothed(near, planes[near.tile, 0, near.row, near.column])
        else:
            values = self.features[near.tile] @ direction
        values = values - values[is_around].mean()
        return values / max(values[~is_around].mean(), 1e-12)

    def _sampled_vectors(self, places: _Places) -> Features:
        """The features (M, D) of the places in some of their tiles."""
        assert self.features is not None
        tiles = np.unique(places.tile)
        tiles = tiles[:: math.ceil(len(tiles) / _SAMPLED_TILES)]
        if not self.code:
            return self.features[tiles].astype(np.float32)
        sample = places.where(np.isin(places.tile, tiles))
        vectors = self.code.vectors(self.features, tiles)
        return vectors[np.searchsorted(tiles, sample.tile), :, sample.row, sample.column]

    def _smoothed(self, cells: _Places, values: Features) -> Features:
        """A Gaussian mean over these cells, across the tiles' borders."""
        rows, columns = np.divmod(cells.number, self.labels.shape[1])
        rows -= rows.min()
        columns -= columns.min()
        planes = np.zeros((2, rows.max() + 1, columns.max() + 1), np.float32)
        planes[:, rows, columns] = values, np.ones(len(values))
        sums, weights = ndimage.gaussian_filter(planes, (0, _SIGMA, _SIGMA))[:, rows, columns]
        return sums / weights
