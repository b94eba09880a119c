"""Splitting the default model's map among a slide's cells. docs/fine-maps.md gives the reasons."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pgcidl.fine.cells import Cells, Mask
from pgcidl.fine.map import MICROENVIRONMENT, OTHER, TUMOUR, FineMap, Labels
from pgcidl.fine.raster import Plane
from pgcidl.models.classifier import Explanation
from pgcidl.models.maps import Values
from pgcidl.models.pgcidl.reading import SlideScores


def fine_map(cells: Cells, tiles: Explanation, reading: SlideScores, shown: int) -> FineMap:
    """Read the cells by the rules that read the `tiles`. `shown` is the heatmap's class."""
    assert tiles.factor_map and tiles.contributions is not None
    layout = reading.layout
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
        row = layout.lesions.start + lesion
        scores = marks if row == mark else cells.evidence(row)
        # As among tiles, each has an even part of the floor, and of the rest its share of the odds.
        contributions[output][analysed] = floors[lesion] / np.count_nonzero(analysed) + (
            _shares(scores[analysed], sharpness[row]) * (totals[output] - floors[lesion])
        )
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
