"""Splitting a model's map of tiles among a slide's cells. docs/fine-maps.md gives the reasons."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from pgcidl._units import Microns
from pgcidl.encoders.cell_code import WHITE
from pgcidl.fine.map import MICROENVIRONMENT, NOT_ANALYSED, OTHER, TUMOUR, FineMap, Labels
from pgcidl.fine.raster import CellRaster, Mask, Plane
from pgcidl.models.abilities import CellRows
from pgcidl.models.classifier import Explanation
from pgcidl.models.maps import Values
from pgcidl.models.pgcidl.number import NEUTRAL_SDS
from pgcidl.models.pgcidl.scores import SlideScores

_SIGMA = 2.0  # in cells
_GLASS_UM = Microns(150)  # a gap between these two widths may be fat, an alveolus or a lumen
_LUMEN_UM = Microns(40)
_DIMMEST_GLASS = 0.85
_GLASS_RANGE = 0.05
# These three are of the retired models.
_PAINTED_SIGMA = 1.0  # in cells
_NEAR = 0.25  # of the interpolated tile map: a quarter of a tile beyond a region
_LEAST_CONTEXT = 0.05  # the chance of tumour in the surroundings, without which a cell is a speck
PAINTED_SCORE = "Log-odds of tumour"


@dataclass(frozen=True)
class Cells:
    """One slide's `planes` (N, R, n, n) of evidence on a model's `rows`, and its `paleness`."""

    raster: CellRaster
    planes: Plane
    paleness: NDArray[np.uint8]
    rows: CellRows
    cell_um: float

    def evidence(self, row: int, sigma: float = _SIGMA) -> Plane:
        plane = self.raster.assembled(self.planes[:, row]) + np.float32(self.rows.offsets[row])
        return self.raster.smoothed(plane, sigma)

    def tile_evidence(self, row: int) -> Plane:
        return self.planes[:, row].mean((1, 2)) + np.float32(self.rows.offsets[row])

    @cached_property
    def is_glass(self) -> Mask:
        return self._empty_wider_than(_GLASS_UM) | ~self.raster.analysed

    @cached_property
    def is_solid(self) -> Mask:
        """The cells that are neither glass nor within a lumen."""
        return ~self._empty_wider_than(_LUMEN_UM) & self.raster.analysed

    def labelled(self, tumour: Mask, microenvironment: Mask) -> Labels:
        """The map of these two groups, which only solid tissue can belong to."""
        conditions = [self.is_glass, ~self.is_solid, tumour, microenvironment]
        values = np.array([NOT_ANALYSED, OTHER, TUMOUR, MICROENVIRONMENT], np.uint8)
        return np.select(conditions, list(values), np.uint8(OTHER))

    @cached_property
    def _is_empty(self) -> Mask:
        """The cells without a tile, and those that are as pale as the slide's palest."""
        paleness = self.paleness.astype(np.float32) / np.float32(WHITE)
        floor = max(_DIMMEST_GLASS, float(np.percentile(paleness, 99.5)) - _GLASS_RANGE)
        return (self.raster.assembled(paleness) > floor) | ~self.raster.analysed

    def _empty_wider_than(self, width_um: Microns) -> Mask:
        width = math.ceil(width_um / self.cell_um) | 1
        return ndimage.grey_opening(self._is_empty, width, mode="nearest")


def fine_map(cells: Cells, tiles: Explanation, reading: SlideScores, shown: int) -> FineMap:
    """Split the default model's map, by the thresholds of its tiles. `shown` is a class."""
    assert tiles.factor_map and tiles.contributions is not None
    mark = reading.mark_of(shown)
    marks = cells.evidence(mark)
    factors = _factors(cells, marks, tiles.factor_map.factors + 1, reading, mark)

    sharpness = reading.settings.sharpness.tolist()
    totals = tiles.contributions.sum(0)
    floors = (reading.floors() * len(tiles.contributions)).tolist()
    contributions = np.zeros((len(totals), *cells.raster.shape), np.float32)
    analysed = cells.raster.analysed
    heatmap = marks
    for lesion, output in enumerate(reading.task.lesion_classes):
        row = reading.layout.lesions.start + lesion
        scores = marks if row == mark else cells.evidence(row)
        # As among tiles, each has an even part of the floor, and of the rest its share of the odds.
        rest = _shares(scores[analysed], sharpness[row]) * (totals[output] - floors[lesion])
        contributions[output][analysed] = floors[lesion] / np.count_nonzero(analysed) + rest
        if output == shown:
            heatmap = (scores + np.float32(float(reading.shifts[lesion]))) * analysed
    return FineMap(factors, heatmap, contributions, _weights(marks, factors, sharpness[mark]))


def _factors(
    cells: Cells, marks: Plane, by_tile: NDArray[np.int64], reading: SlideScores, mark: int
) -> Labels:
    """Trace the tiles' regions: on from their middle, as far as the cells stay above the edge."""
    nearness = cells.raster.interpolated(by_tile == TUMOUR)
    # A partial tile in a corner may have no cell that is nearer to its middle than to others'.
    in_tumour = (nearness > 0.5) | (nearness > 0) & (nearness == nearness.max())
    # A tumour that the answer rests on must show, even if its cells are all pale or low.
    seeds = in_tumour & cells.is_solid
    edge = min(float(reading.edge(mark)), marks[seeds].max(initial=-np.inf))
    tumour = _grown(seeds, (marks >= edge) & cells.is_solid)
    goes_with = cells.evidence(reading.layout.microenvironment.start + mark) > 0
    if not reading.is_taught:
        is_near = cells.raster.interpolated(by_tile != OTHER) > 0
        goes_with = _grown(tumour, tumour | goes_with & is_near)
    factors = cells.labelled(tumour, goes_with)
    if not seeds.any():
        factors[in_tumour] = TUMOUR
    return factors


def _grown(seeds: Mask, allowed: Mask) -> Mask:
    regions, count = ndimage.label(allowed)
    is_seeded = np.zeros(count + 1, bool)
    is_seeded[regions[seeds & allowed]] = True
    return is_seeded[regions]


def _shares(scores: Plane, sharpness: float) -> Plane:
    odds = np.exp(np.float32(sharpness) * (scores - scores.max(initial=-np.inf)))
    return odds / np.float32(odds.sum(dtype=float))


def _weights(marks: Plane, factors: Labels, sharpness: float) -> Values:
    """Each factor's share of the tissue's odds."""
    shares = _shares(marks[factors > 0], sharpness)
    sums = np.bincount(factors[factors > 0], shares, minlength=OTHER + 1)
    return sums[[TUMOUR, MICROENVIRONMENT, OTHER]].astype(float)


def map_by_slopes(
    cells: Cells, tiles: Explanation, gains: Values, shown: int, lesions: list[int]
) -> FineMap:
    """Split any other linear model's map by its logits' slopes.

    `gains` (C, N, R) are from `Ensemble.gains`. The model's first C rows must give the heatmaps.
    """
    assert tiles.contributions is not None
    totals = tiles.contributions.sum(0)
    scores = cells.evidence(shown)
    contributions = _contributions(cells, gains, totals)
    weights = None
    if cells.rows.has_tissue_classifier:
        factors, scores = _painted(cells)
    elif tiles.factor_map is None:
        nowhere = np.zeros(scores.shape, bool)
        factors = cells.labelled(nowhere, nowhere)
    elif len(totals) == 1:
        factors = cells.labelled(scores > NEUTRAL_SDS, scores < -NEUTRAL_SDS)
        effects = np.abs(np.bincount(factors.ravel(), contributions.ravel(), OTHER + 1)[TUMOUR:])
        weights = effects / (effects.sum() or 1)
    else:
        factors = _refined(cells, tiles.factor_map.factors + 1, lesions)
    return FineMap(factors, scores, contributions, weights)


def _contributions(cells: Cells, gains: Values, totals: Values) -> Plane:
    """A cell's evidence times the logit's slope there, less an offset that makes the sum exact."""
    raster = cells.raster
    share = len(cells.planes) / np.count_nonzero(raster.analysed)  # of a tile, for each cell
    planes = np.zeros((len(totals), *raster.shape), np.float32)
    for row in np.flatnonzero(gains.any((0, 1))).tolist():
        evidence = cells.evidence(row) * np.float32(share)
        for plane, slopes in zip(planes, gains[..., row], strict=True):
            if slopes.any():
                plane += raster.interpolated(slopes) * evidence
    for plane, slopes, total in zip(planes, gains, totals, strict=True):
        weights = raster.interpolated(np.linalg.norm(slopes, axis=1) if slopes.any() else 1)
        plane += np.float32((total - plane.sum(dtype=float)) / weights.sum(dtype=float)) * weights
    return planes


def _refined(cells: Cells, factors: NDArray[np.int64], rows: list[int]) -> Labels:
    """Trace the tile map's regions at half their height, where a blurred step has its edge."""
    is_tumour = factors == TUMOUR
    is_around = cells.raster.interpolated(factors != OTHER) > 0.5
    if not is_tumour.any():
        return cells.labelled(np.zeros_like(is_around), is_around)
    height = np.max([cells.tile_evidence(row) for row in rows], axis=0)[is_tumour].mean()
    is_high = np.logical_or.reduce([cells.evidence(row) > height / 2 for row in rows])
    is_near = cells.raster.interpolated(is_tumour) > _NEAR
    return cells.labelled(is_high & is_near, is_around & (factors == MICROENVIRONMENT).any())


def _painted(cells: Cells) -> tuple[Labels, Plane]:
    """The likeliest tissue by the last three rows, and the log-odds of tumour."""
    rows = range(len(cells.rows.offsets))[-3:]
    tumour, around, other = (cells.evidence(row, _PAINTED_SIGMA) for row in rows)
    context = special.softmax([cells.tile_evidence(row) for row in rows], axis=0)[0]
    is_possible = cells.raster.interpolated(context) > _LEAST_CONTEXT
    factors = cells.labelled((tumour > np.maximum(around, other)) & is_possible, around > other)
    return factors, (tumour - np.logaddexp(around, other)) * cells.raster.analysed
