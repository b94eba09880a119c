"""Splitting a slide's explanation among its cells. docs/fine-maps.md gives the reasons."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from pgcidl.fine.map import MICROENVIRONMENT, NOT_ANALYSED, OTHER, TUMOUR, FineMap, Labels
from pgcidl.fine.raster import CellRaster, Plane
from pgcidl.models.contract import CellRows
from pgcidl.models.ensemble import Explanation, Values
from pgcidl.models.pgcidl.v2_number import NEUTRAL_SDS

# In cells. Rows that learnt from slide labels are noisier on a cell than those from outlines.
_SIGMA, _OUTLINED_SIGMA = 2.0, 1.0
_NEAR = 0.25  # of the interpolated tile map: a quarter of a tile beyond a region
_LEAST_CONTEXT = 0.05  # the chance of tumour in the surroundings, without which a cell is a speck
_GLASS_UM, _LUMEN_UM = 150, 40  # a gap between these widths may be fat, an alveolus or a lumen
_DIMMEST_GLASS, _GLASS_RANGE = 0.85, 0.05
PAINTED_SCORE = "Log-odds of tumour"


@dataclass(frozen=True)
class Cells:
    """One slide's `planes` (N, R + 1, n, n) from `CellEvidence`, for a model's `rows`."""

    raster: CellRaster
    planes: Plane
    rows: CellRows
    cell_um: float

    def evidence(self, row: int, sigma: float = _SIGMA) -> Plane:
        plane = self.raster.assembled(self.planes[:, row]) + np.float32(self.rows.offsets[row])
        return self.raster.smoothed(plane, sigma)

    def tile_evidence(self, row: int) -> Plane:
        return self.planes[:, row].mean((1, 2)) + np.float32(self.rows.offsets[row])


def fine_map(
    cells: Cells, tiles: Explanation, gains: Values, shown: int, normal: int | None
) -> FineMap:
    """Split the `tiles`' explanation. `gains` (C, N, R) are from `Ensemble.gains`."""
    assert tiles.contributions is not None
    totals, scores = tiles.contributions.sum(0), cells.evidence(shown)
    contributions = _contributions(cells, gains, totals)
    if cells.rows.paints:
        factors, scores = _painted(cells)
    elif tiles.factor_map is None:
        factors = np.full(scores.shape, OTHER, np.uint8)
    elif len(totals) == 1:
        factors = _by_conditions(scores > NEUTRAL_SDS, scores < -NEUTRAL_SDS)
    else:
        lesions = [row for row in range(len(totals)) if row != normal]
        factors = _refined(cells, tiles.factor_map.factors + 1, lesions)
    is_empty = _is_empty(cells)
    factors[_where_wider(is_empty, _LUMEN_UM, cells)] = OTHER
    factors[_where_wider(is_empty, _GLASS_UM, cells) | ~cells.raster.analysed] = NOT_ANALYSED
    return FineMap(factors, scores, contributions)


def _contributions(cells: Cells, gains: Values, totals: Values) -> Plane:
    """A cell's evidence times the logit's slope there, less one level that makes the sum exact."""
    raster = cells.raster
    share = len(cells.planes) / np.count_nonzero(raster.analysed)  # of a tile, for each cell
    planes = np.zeros((len(totals), *raster.shape), np.float32)
    for row in np.flatnonzero(gains.any((0, 1))).tolist():
        evidence = cells.evidence(row) * np.float32(share)
        for plane, own in zip(planes, gains[..., row], strict=True):
            if own.any():
                plane += raster.interpolated(own) * evidence
    for plane, own, total in zip(planes, gains, totals, strict=True):
        weights = raster.interpolated(
            np.linalg.norm(own, axis=1) if own.any() else np.ones(len(own))
        )
        plane += np.float32((total - plane.sum(dtype=float)) / weights.sum(dtype=float)) * weights
    return planes


def _refined(cells: Cells, factors: NDArray[np.int64], rows: list[int]) -> Labels:
    """Trace the tile map's regions at half their height, where a blurred step has its edge."""
    raster, is_tumour = cells.raster, factors == TUMOUR
    if not is_tumour.any():
        return _by_conditions(
            np.zeros(raster.shape, bool), raster.interpolated(factors != OTHER) > 0.5
        )
    height = np.max([cells.tile_evidence(row) for row in rows], axis=0)[is_tumour].mean()
    is_high = np.logical_or.reduce([cells.evidence(row) > height / 2 for row in rows])
    is_around = raster.interpolated(factors != OTHER) > 0.5
    return _by_conditions(
        is_high & (raster.interpolated(is_tumour) > _NEAR),
        is_around & (factors == MICROENVIRONMENT).any(),
    )


def _painted(cells: Cells) -> tuple[Labels, Plane]:
    """The likeliest tissue by the last three rows, and the log-odds of tumour."""
    rows = range(len(cells.rows.offsets))[-3:]
    tumour, around, other = (cells.evidence(row, _OUTLINED_SIGMA) for row in rows)
    context = special.softmax([cells.tile_evidence(row) for row in rows], axis=0)[0]
    is_possible = cells.raster.interpolated(context) > _LEAST_CONTEXT
    factors = _by_conditions((tumour > np.maximum(around, other)) & is_possible, around > other)
    return factors, (tumour - np.logaddexp(around, other)) * cells.raster.analysed


def _by_conditions(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> Labels:
    values = np.uint8(TUMOUR), np.uint8(MICROENVIRONMENT)
    return np.select([first, second], values, np.uint8(OTHER))


def _is_empty(cells: Cells) -> NDArray[np.bool_]:
    """The cells without a tile, and those that are as pale as the slide's palest."""
    raster = cells.raster
    floor = max(_DIMMEST_GLASS, float(np.percentile(cells.planes[:, -1], 99.5)) - _GLASS_RANGE)
    return (raster.assembled(cells.planes[:, -1]) > floor) | ~raster.analysed


def _where_wider(mask: NDArray[np.bool_], microns: float, cells: Cells) -> NDArray[np.bool_]:
    return ndimage.grey_opening(mask, math.ceil(microns / cells.cell_um) | 1, mode="nearest")
