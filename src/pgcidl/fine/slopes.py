"""Splitting any other linear model's explanation among a slide's cells, by its logits' slopes."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from pgcidl.fine.cells import Cells
from pgcidl.fine.map import MICROENVIRONMENT, OTHER, TUMOUR, FineMap, Labels
from pgcidl.fine.raster import Plane
from pgcidl.models.classifier import Explanation
from pgcidl.models.maps import Values
from pgcidl.models.pgcidl.number import NEUTRAL_SDS

# These three are of the retired models.
_PAINTED_SIGMA = 1.0  # in cells
_NEAR = 0.25  # of the interpolated tile map: a quarter of a tile beyond a region
_LEAST_CONTEXT = 0.05  # the chance of tumour in the surroundings, without which a cell is a speck
PAINTED_SCORE = "Log-odds of tumour"


def map_by_slopes(
    cells: Cells, tiles: Explanation, gains: Values, shown: int, lesions: list[int]
) -> FineMap:
    """Split the `tiles`' explanation. `gains` (C, N, R) are from `Ensemble.gains`.

    The model's first C rows must give the heatmaps.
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
        return cells.labelled(
            np.zeros(raster.shape, bool), raster.interpolated(factors != OTHER) > 0.5
        )
    height = np.max([cells.tile_evidence(row) for row in rows], axis=0)[is_tumour].mean()
    is_high = np.logical_or.reduce([cells.evidence(row) > height / 2 for row in rows])
    is_around = raster.interpolated(factors != OTHER) > 0.5
    return cells.labelled(
        is_high & (raster.interpolated(is_tumour) > _NEAR),
        is_around & (factors == MICROENVIRONMENT).any(),
    )


def _painted(cells: Cells) -> tuple[Labels, Plane]:
    """The likeliest tissue by the last three rows, and the log-odds of tumour."""
    rows = range(len(cells.rows.offsets))[-3:]
    tumour, around, other = (cells.evidence(row, _PAINTED_SIGMA) for row in rows)
    context = special.softmax([cells.tile_evidence(row) for row in rows], axis=0)[0]
    is_possible = cells.raster.interpolated(context) > _LEAST_CONTEXT
    factors = cells.labelled((tumour > np.maximum(around, other)) & is_possible, around > other)
    return factors, (tumour - np.logaddexp(around, other)) * cells.raster.analysed
