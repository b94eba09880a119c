"""Tile filter that leaves out pen marks, which are often on the positive slides alone."""

import numpy as np
from scipy import ndimage

from pgcidl.slides.filters.tissue import glass_colour
from pgcidl.slides.overview import Overview
from pgcidl.slides.pyramid import Mask, Pixels
from pgcidl.slides.shapes import long_parts, strokes, within

_SHORTEST_MARK_UM = 110  # below this it may be pigment, or one odd patch of tissue
_FRINGE_UM = 150  # how far from sure ink a doubtful colour is ink too
_DEEP, _CROSSING_UM = 55, 1000
_RED_GAP_UM, _RED_STROKE_UM, _RED_STREAK_UM, _WIDEST_RED_UM = 80, 2000, 250, 1500
_NOTICE = "Slides whose pen marks are left out", "If that is the stain itself, use --keep-ink."


def apply(overview: Overview) -> None:
    """Leave out each tile that touches a mark, and paint all ink as glass for later filters."""
    tiling, image, mpp = overview.tiling, overview.image, overview.mpp
    if tiling.keep_ink or overview.mask:
        return
    sure, doubtful, no_stain = _cool_or_dark(image, look_for_dark=not overview.has_black_ground)
    marks = long_parts(sure, _SHORTEST_MARK_UM / mpp)
    if marks.any():  # where a stroke crosses tissue, it may be too dark to have a hue
        is_deep = (
            (image[..., 0] < _DEEP) & (image[..., 1] < _DEEP) & within(marks, _CROSSING_UM / mpp)
        )
        parts, _ = ndimage.label(is_deep | marks)
        marks = np.isin(parts, np.unique(parts[marks]))
    marks |= doubtful & within(marks, _FRINGE_UM / mpp)
    marks = within(marks, 1) | _red_marks(image, mpp)
    image[sure | no_stain | marks] = glass_colour(image)
    overview.leave_out("ink", overview.share(marks) > 0)
    if marks.any():
        overview.notices.append(_NOTICE)


def _cool_or_dark(image: Pixels, look_for_dark: bool) -> tuple[Mask, Mask, Mask]:
    """The pixels that are surely green, blue or black ink, that may be, and that are no stain.

    Haematoxylin, eosin and DAB all leave green below red or near it, and dark tissue is still
    purple or brown. Blue ink over eosin has the colour of haematoxylin, so it is only doubtful.
    """
    red, green, blue = (image[..., n].astype(np.int16) for n in range(3))
    brightest = np.maximum.reduce([red, green, blue])
    tint = brightest - np.minimum.reduce([red, green, blue])
    margin = 12 + np.maximum(0, red - 150) // 4  # pale glass may be tinted green itself
    greenish = (green - red > margin) & (green >= blue - 10) | (green - red > 35)
    bluish = (blue - red > 60) & (blue - green > 40) & (red - green < 20)
    sure = (red < 150) & (green - red > 25) | (red < 70) & (green - red > 10) & (greenish | bluish)
    sure |= (blue - red > 85) & (blue > 160) & (red < 95) & (green > red - 5)
    if look_for_dark:
        sure |= (brightest < 100) & (3 * tint < brightest) | (brightest < 45) & (blue - red < 15)
    dusky = (brightest < 140) & (2 * tint < brightest) | (brightest < 70)
    return sure, greenish | bluish | dusky, greenish


def _red_marks(image: Pixels, mpp: float) -> Mask:
    """Red pen has the colour of blood. It counts only on a slide with a long, solid red stroke."""
    red, green, blue = (image[..., n].astype(np.int16) for n in range(3))
    is_red = (red - green > 55) & (5 * (blue - green) < 2 * (red - green))
    if not (is_vivid := is_red & (red - green > 100) & (red > 140)).any():
        return is_vivid
    shape = _WIDEST_RED_UM / mpp, _RED_GAP_UM / mpp
    if not (drawn := strokes(is_vivid, _RED_STROKE_UM / mpp, 6, *shape)).any():
        return drawn
    streaks = drawn | strokes(is_red, _RED_STREAK_UM / mpp, 2, *shape)
    return streaks | is_vivid & within(streaks, _FRINGE_UM / mpp)
