"""Areas, shares and lengths of a map of factors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.distance import pdist

from pgcidl.fine.map import MICROENVIRONMENT, NOT_ANALYSED, OTHER, TUMOUR, Labels
from pgcidl.fine.raster import Mask

Counts = tuple[float, float, float]
GAP_UM = 200  # a gap in the tumour up to this wide is within it
MARGIN_UM = 250  # the band around it
_MAX_DISTANCES = 4_000_000  # the cells whose distance from the tumour is found


@dataclass(frozen=True)
class Measurements:
    """A slide's or a patient's amount of each factor: in all, `within` and `around` the tumour.

    Amounts are in mm² if `is_scaled`, and else in tiles. What needs positions or a scale is None
    without them.
    """

    amounts: Counts
    is_scaled: bool
    regions: int | None = None
    largest_region_mm: float | None = None
    within: Counts | None = None
    around: Counts | None = None

    @classmethod
    def of_map(cls, factors: Labels, cell_um: float | None, tile_cells: float = 1) -> Self:
        """Measure a raster with `tile_cells` cells to a tile. Corners that touch join regions."""
        parts, regions = ndimage.label(factors == TUMOUR, np.ones((3, 3)))
        if cell_um is None:
            return cls(_counts(factors, 1 / tile_cells), False, regions)
        amounts = _counts(factors, (cell_um / 1000) ** 2)
        zones = _zones(factors, cell_um) if regions else (None, None)
        return cls(amounts, True, regions, _longest(parts) * cell_um / 1000, *zones)

    @classmethod
    def total(cls, slides: Sequence[Self]) -> Self:
        """A patient's total. A scale or position that one slide lacks is unknown for all."""
        if len({slide.is_scaled for slide in slides}) > 1:
            return cls((0, 0, 0), False)
        counts = [slide.regions for slide in slides if slide.regions is not None]
        lengths = [s.largest_region_mm for s in slides if s.largest_region_mm is not None]
        return cls(
            _added([slide.amounts for slide in slides]) or (0, 0, 0),
            slides[0].is_scaled,
            sum(counts) if len(counts) == len(slides) else None,
            max(lengths) if len(lengths) == len(slides) else None,
            _added([slide.within for slide in slides if slide.within]),
            _added([slide.around for slide in slides if slide.around]),
        )


def _added(counts: Sequence[Counts]) -> Counts | None:
    return tuple(np.sum(counts, axis=0).tolist()) if counts else None


def _counts(factors: Labels, unit: float) -> Counts:
    def amount(factor: int) -> float:
        return unit * int(np.count_nonzero(factors == factor))

    return amount(TUMOUR), amount(MICROENVIRONMENT), amount(OTHER)


def _longest(parts: NDArray[np.int32]) -> float:
    """The greatest distance between two points of one region, in cells."""
    boxes = dict(enumerate(ndimage.find_objects(parts), 1))
    bounds = {n: math.hypot(*parts[box].shape) for n, box in boxes.items()}
    longest = 0.0
    for number in sorted(bounds, key=bounds.__getitem__, reverse=True):
        if bounds[number] <= longest:
            break
        inside = parts[boxes[number]] == number
        rows = np.arange(len(inside))
        starts = inside.argmax(1)
        ends = inside.shape[1] - inside[:, ::-1].argmax(1)
        corners = np.vstack([np.c_[x, y] for x in (starts, ends) for y in (rows, rows + 1)])
        hull = shapely.get_coordinates(shapely.convex_hull(shapely.linestrings(corners)))
        longest = max(longest, float(pdist(hull).max()))
    return longest


def _zones(factors: Labels, cell_um: float) -> tuple[Counts, Counts]:
    """The factors in the tumour with its gaps and holes closed, and in a band around that."""
    reach = math.ceil((GAP_UM + MARGIN_UM) / cell_um)
    (box,) = ndimage.find_objects((factors == TUMOUR).view(np.uint8))
    near = factors[tuple(slice(max(0, side.start - reach), side.stop + reach) for side in box)]
    step = math.ceil(math.sqrt(near.size / _MAX_DISTANCES))
    rim = math.ceil(reach / step)
    tumour = np.pad(ndimage.maximum_filter(near == TUMOUR, step)[::step, ::step], rim)
    near = np.pad(near[::step, ::step], rim, constant_values=NOT_ANALYSED)

    def within(mask: Mask, distance_um: float) -> Mask:
        return ndimage.distance_transform_edt(~mask) * (step * cell_um) <= distance_um

    closed = ~within(~within(tumour, GAP_UM / 2), GAP_UM / 2)
    bed = ndimage.binary_fill_holes(closed | tumour)
    unit = (step * cell_um / 1000) ** 2
    return _counts(near[bed], unit), _counts(near[within(bed, MARGIN_UM) & ~bed], unit)
