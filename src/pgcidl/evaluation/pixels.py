"""Scoring fine maps against outlines, pixel by pixel and pooled over the slides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl.evaluation.intervals import Estimate, estimate, estimate_ratio
from pgcidl.evaluation.metrics import Values, binary_auc
from pgcidl.evaluation.number_metrics import pearson_r
from pgcidl.models.maps import FACTORS
from pgcidl.outlines.marks import UNMARKED, Marks

TITLES = {
    "pixel_dice_tumour": "Pixel Dice, tumour",
    "pixel_dice_microenvironment": "Pixel Dice, microenvironment",
    "pixel_dice_background": "Pixel Dice, other tissue",
    "pixel_auc": "Pixel AUC",
    "tumour_share_r": "Tumour share, Pearson r",
    "pixels_analysed": "Marked pixels analysed",
}
_POINTS = 2_000_000  # of a slide, at which it is compared
_SCORES = 4000  # of a slide, that are kept for the AUC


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
    if not (slides := [slide for slide in slides if slide.areas.any()]):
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
        own = [(s.patient, s.areas[index], s.areas[:, index + 1]) for s in slides]
        if any(marked.any() for _, marked, _ in own):
            rows = [
                (p, 2 * marked[index + 1], marked.sum() + found.sum()) for p, marked, found in own
            ]
            summary[f"pixel_dice_{name}"] = estimate_ratio([row for row in rows if row[2]])
    shares = np.array(
        [np.divide([s.areas[0].sum(), s.areas[:, 1].sum()], s.areas.sum()) for s in slides]
    )
    patients = np.unique([slide.patient for slide in slides], return_inverse=True)[1]
    return summary | estimate({"tumour_share_r": pearson_r}, shares[:, 0], shares[:, 1:], patients)
