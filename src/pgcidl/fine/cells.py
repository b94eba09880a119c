"""A slide's cells: their evidence on a model's rows, and which of them are glass."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pgcidl.encoders.cell_code import WHITE
from pgcidl.fine.map import MICROENVIRONMENT, NOT_ANALYSED, OTHER, TUMOUR, Labels
from pgcidl.fine.raster import CellRaster, Plane
from pgcidl.models.abilities import CellRows

Mask = NDArray[np.bool_]
_SIGMA = 2.0  # in cells
_GLASS_UM, _LUMEN_UM = 150, 40  # a gap between these widths may be fat, an alveolus or a lumen
_DIMMEST_GLASS, _GLASS_RANGE = 0.85, 0.05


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

    def _empty_wider_than(self, microns: float) -> Mask:
        width = math.ceil(microns / self.cell_um) | 1
        return ndimage.grey_opening(self._is_empty, width, mode="nearest")
