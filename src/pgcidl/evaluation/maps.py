"""Scoring maps against outlines: Dice, tile AUC and the share of lesions found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from pgcidl._units import Geometry
from pgcidl.evaluation.intervals import estimate_ratio
from pgcidl.evaluation.metrics import Indices, Values, binary_auc

TITLES = {
    "dice": "Dice",
    "dice_all_tissue": "Dice of all tissue",
    "tile_auc": "Tile AUC",
    "tumour_on_normal": "Tumour on normal",
}
# The size classes of lymph-node metastases, by greatest extent in mm.
_SIZES = {"up to 0.2 mm": (0, 0.2), "0.2 to 2 mm": (0.2, 2), "over 2 mm": (2, np.inf)}
_FOUND = 0.25  # the share of a lesion that tumour tiles must cover
_INSIDE = 0.5  # the share of a tile that makes it a lesion tile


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
