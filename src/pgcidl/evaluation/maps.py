"""Scoring maps against outlines: by whole tiles, and a fine map pixel by pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from pgcidl._units import Geometry
from pgcidl.evaluation.classification import binary_auc
from pgcidl.evaluation.intervals import Estimate, Indices, Values, estimate, estimate_ratio
from pgcidl.evaluation.regression import pearson_r
from pgcidl.models.maps import FACTORS
from pgcidl.outlines.marks import UNMARKED, Marks

PIXEL_TITLES = {
    "pixel_dice_tumour": "Pixel Dice, tumour",
    "pixel_dice_microenvironment": "Pixel Dice, microenvironment",
    "pixel_dice_background": "Pixel Dice, other tissue",
    "pixel_auc": "Pixel AUC",
    "tumour_share_r": "Tumour share, Pearson r",
    "pixels_analysed": "Marked pixels analysed",
}
_POINTS = 2_000_000  # of a slide, at which it is compared
_SCORES = 4000  # of a slide, that are kept for the AUC
TITLES = {
    "dice": "Dice",
    "dice_all_tissue": "Dice of all tissue",
    "tile_auc": "Tile AUC",
    "tumour_on_normal": "Tumour on normal",
    **PIXEL_TITLES,
}
# The size classes of lymph-node metastases, by greatest extent in mm.
_SIZES = {"up to 0.2 mm": (0, 0.2), "0.2 to 2 mm": (0.2, 2), "over 2 mm": (2, np.inf)}
_FOUND = 0.25  # the share of a lesion that tumour tiles must cover
_INSIDE = 0.5  # the share of a tile that makes it a lesion tile


@dataclass(frozen=True)
class PixelOverlap:
    """How one slide's fine map meets its marks, with areas in level-0 pixels.

    `areas` (3, 4) is by the marked factor, and by the map's value: not analysed, then each factor.
    `scores` and `is_tumour` are a sample of the marked pixels.
    """

    patient: str
    areas: Values
    scores: NDArray[np.float32]
    is_tumour: NDArray[np.bool_]


def measure_pixels(
    patient: str,
    factors: NDArray[np.uint8],
    scores: NDArray[np.float32],
    cell_px: float,
    marks: Marks,
    rest_is_other: bool,
) -> PixelOverlap:
    """Compare at every pixel of a small slide, and on an even grid of points on a large one.

    With `rest_is_other`, analysed tissue that is not marked counts as other tissue.
    """
    step = max(1.0, cell_px * (factors.size / _POINTS) ** 0.5)
    y, x = (np.arange(step / 2, cells * cell_px, step) for cells in factors.shape)
    rows = (y / cell_px).astype(int)
    columns = (x / cell_px).astype(int)
    truth = marks.on_grid(x, y)
    found = factors.take(rows, axis=0).take(columns, axis=1)
    if rest_is_other:
        truth[(truth == UNMARKED) & (found > 0)] = len(FACTORS) - 1
    pairs = 4 * truth + found.view(np.int8)
    areas = np.reshape([np.count_nonzero(pairs == pair) for pair in range(12)], (3, 4)) * step**2
    marked = np.flatnonzero(truth != UNMARKED)
    np.random.default_rng(0).shuffle(marked)
    down, across = np.divmod(marked[:_SCORES], len(x))
    ranked = scores[rows[down], columns[across]]
    ranked[found[down, across] == 0] = -np.inf
    return PixelOverlap(patient, areas, ranked, truth[down, across] == 0)


def summarise_pixels(slides: Sequence[PixelOverlap], has_factors: bool) -> dict[str, Any]:
    """A factor has a Dice only if some slide marks it."""
    slides = [slide for slide in slides if slide.areas.any()]
    if not slides:
        return {}
    weights = [np.full(len(s.scores), s.areas.sum() / len(s.scores)) for s in slides]
    is_tumour = np.hstack([s.is_tumour for s in slides])
    scores = np.hstack([s.scores for s in slides])
    auc = float(binary_auc(np.hstack(weights)[None], is_tumour, scores.astype(float))[0])
    summary: dict[str, Any] = {
        "pixel_auc": Estimate(value=None if np.isnan(auc) else auc, ci=None),
        "pixels_analysed": estimate_ratio(
            [(s.patient, s.areas[:, 1:].sum(), s.areas.sum()) for s in slides]
        ),
    }
    if not has_factors:
        return summary
    for index, name in enumerate(FACTORS):
        by_slide = [(s.patient, s.areas[index], s.areas[:, index + 1]) for s in slides]
        if any(marked.any() for _, marked, _ in by_slide):
            rows = [
                (p, 2 * marked[index + 1], marked.sum() + found.sum())
                for p, marked, found in by_slide
            ]
            summary[f"pixel_dice_{name}"] = estimate_ratio([row for row in rows if row[2]])
    shares = np.array(
        [np.divide([s.areas[0].sum(), s.areas[:, 1].sum()], s.areas.sum()) for s in slides]
    )
    patients = np.unique([slide.patient for slide in slides], return_inverse=True)[1]
    return summary | estimate({"tumour_share_r": pearson_r}, shares[:, 0], shares[:, 1:], patients)


@dataclass(frozen=True)
class Overlap:
    """How one slide's tiles meet its outline, with areas in tiles.

    `covered` (N,) is each tile's share inside the outline. `lesions` has each separate lesion's
    extent in mm, and the share of it under tumour tiles. `tumour` is None for a baseline.
    """

    patient: str
    tumour: NDArray[np.bool_] | None
    scores: Values
    covered: Values
    lesion_area: float
    lesions: list[tuple[float, float]]

    def dice(self, tiles: NDArray[np.bool_]) -> float:
        return float(2 * self.covered[tiles].sum() / (tiles.sum() + self.lesion_area))

    def tile_auc(self) -> float:
        once = np.ones((1, len(self.scores)))
        return float(binary_auc(once, self.covered >= _INSIDE, self.scores)[0])


def measure_overlap(
    patient: str,
    geometry: Geometry,
    coords: Indices,
    tumour: NDArray[np.bool_] | None,
    scores: Values,
    outline: BaseGeometry,
) -> Overlap:
    side = geometry.side_px
    tiles = shapely.box(coords[:, 0], coords[:, 1], coords[:, 0] + side, coords[:, 1] + side)
    index, covered, lesions = shapely.STRtree(tiles), np.zeros(len(coords)), []
    for lesion in shapely.get_parts(outline):
        if not lesion.area:
            continue
        shapely.prepare(lesion)
        near = index.query(lesion, "intersects")
        shares = np.ones(len(near))
        at_edge = ~shapely.contains_properly(lesion, tiles[near])
        shares[at_edge] = shapely.area(shapely.intersection(tiles[near][at_edge], lesion)) / side**2
        covered[near] += shares
        under_tumour = 0 if tumour is None else shares[tumour[near]].sum() * side**2
        extent_mm = 2 * shapely.minimum_bounding_radius(lesion) * (geometry.mpp or np.nan) / 1000
        lesions.append((float(extent_mm), float(under_tumour / lesion.area)))
    return Overlap(patient, tumour, scores, covered, outline.area / side**2, lesions)


def summarise_maps(overlaps: Sequence[Overlap]) -> dict[str, Any]:
    """The map scores of a cohort. A slide without a lesion counts as normal."""
    with_lesion = [slide for slide in overlaps if slide.lesion_area]
    normal = [slide for slide in overlaps if not slide.lesion_area]
    mapped = [(slide, slide.tumour) for slide in overlaps if slide.tumour is not None]
    aucs = [(slide.patient, slide.tile_auc(), 1.0) for slide in with_lesion]
    return {
        "n_with_lesion": len(with_lesion),
        "n_without_lesion": len(normal),
        "dice": estimate_ratio([(s.patient, s.dice(red), 1) for s, red in mapped if s.lesion_area]),
        "dice_all_tissue": estimate_ratio(
            [(s.patient, s.dice(np.ones(len(s.covered), bool)), 1) for s in with_lesion]
        ),
        "tile_auc": estimate_ratio([row for row in aucs if not np.isnan(row[1])]),
        "tumour_on_normal": estimate_ratio(
            [(s.patient, float(red.sum()), len(red)) for s, red in mapped if not s.lesion_area]
        ),
        "lesions_found": {
            name: _found([slide for slide, _ in mapped], *limits) for name, limits in _SIZES.items()
        },
    }


def _found(slides: list[Overlap], above_mm: float, up_to_mm: float) -> dict[str, Any]:
    lesions = [
        (slide.patient, float(share >= _FOUND), 1.0)
        for slide in slides
        for extent_mm, share in slide.lesions
        if above_mm < extent_mm <= up_to_mm
    ]
    return {"n": len(lesions), **estimate_ratio(lesions)}
