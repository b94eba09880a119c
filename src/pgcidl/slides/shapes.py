"""Shapes in a mask of the overview: long parts, strokes and surroundings."""

import numpy as np
from scipy import ndimage

from pgcidl.slides.pyramid import Mask

_SOLID = 0.6  # of a stroke whose gaps are closed


def long_parts(mask: Mask, pixels: float) -> Mask:
    """Keep the connected components that are at least `pixels` wide or high."""
    parts, _ = ndimage.label(mask, np.ones((3, 3)))
    reaches = (max(s.stop - s.start for s in spans) for spans in ndimage.find_objects(parts))
    return np.array([False, *(reach >= pixels for reach in reaches)])[parts]


def within(mask: Mask, pixels: float) -> Mask:
    return ndimage.maximum_filter(mask, 2 * round(pixels) + 1) if mask.any() else mask


def opened(mask: Mask, side: int, *, outside: bool = False) -> Mask:
    """Morphological opening: the part of `mask` into which a square of this side fits."""
    padded = np.pad(mask, side, constant_values=outside)
    return ndimage.grey_opening(padded, side)[side:-side, side:-side]


def strokes(mask: Mask, shortest: float, slenderness: float, widest: float, gap: float) -> Mask:
    """The solid parts that are `slenderness` times as long as wide, once their gaps are closed."""
    closed = long_parts(ndimage.grey_closing(mask, round(gap) | 1), shortest)
    parts, _ = ndimage.label(closed, np.ones((3, 3)))
    for number, box in enumerate(ndimage.find_objects(parts), 1):
        part = parts[box] == number
        width = 2 * ndimage.distance_transform_edt(np.pad(part, 1)).max()
        is_slender = width <= min(widest, np.hypot(*part.shape) / slenderness)
        closed[box][part] = is_slender and mask[box][part].mean() >= _SOLID
    return closed
