"""Tile filter that leaves out pen marks, which are often on the positive slides alone.

Every colour of ink is also that of some stain. So a colour counts as ink only where it looks drawn.
"""

import numpy as np
from scipy import ndimage

from pgcidl._notices import Notice
from pgcidl.slides.filters.overview import Overview, long_parts, strokes, within
from pgcidl.slides.filters.tissue import glass_colour, is_brown, luma_of
from pgcidl.slides.pyramid import Mask, Pixels

_SHORTEST_MARK_UM = 110  # below this it may be pigment, or one odd patch of tissue
_SHORTEST_COOL_STROKE_UM = 250
_SHORTEST_BLACK_STROKE_UM = 400  # a fold is black in places
_SPOT = 10  # how much lighter than its neighbours a gap in tissue is
_MOST_SPOTS = 0.15  # as a share of a long mark. A shorter one must be evener, in proportion
_LONG_MARK_UM = 1500
_MIN_CONTRAST = 45  # in brightness, against what lies beside it
_BESIDE_UM = 60
_LEAST_DRAWN_SHARE = 0.25  # of a colour's area, for all of it to be ink
_FRINGE_UM = 150  # how far from sure ink a doubtful colour is ink too
_CROSSING_UM = 1000  # how far a stroke is followed across tissue
_DEEP = 55  # the most red and green there
_RED_STROKE_UM = 2000
_RED_STREAK_UM = 250
_RED_GAP_UM = 80
_WIDEST_RED_UM = 1500
_SPATTER_TINT = 25
_SPATTER_DARKENING = 12  # of the glass around it, on average
_NOTICE = Notice(
    "pen", "Slides whose pen marks are left out", "If that is the stain itself, use --keep-ink."
)
_FIRST_NOTICE = Notice(
    "pen",
    "Slides whose pen marks or black areas are left out",
    "If the stain itself is blue or green, use --keep-ink.",
)


class _Colours:
    """An image's channels (H, W), and its pixels in the hues of green, blue and black ink.

    Haematoxylin, eosin and DAB all leave green below red or near it, and dark tissue is still
    purple or brown. Blue ink over eosin has the colour of haematoxylin.
    """

    def __init__(self, image: Pixels) -> None:
        red, green, blue = self.rgb = [image[..., n].astype(np.int16) for n in range(3)]
        self.brightest = np.maximum.reduce(self.rgb)
        self.tint = self.brightest - np.minimum.reduce(self.rgb)
        margin = 12 + np.maximum(0, red - 150) // 4  # pale glass may be tinted green itself
        self.greenish = (green - red > margin) & (green >= blue - 10) | (green - red > 35)
        bluish = (blue - red > 60) & (blue - green > 40) & (red - green < 20)
        self.cool = self.greenish | bluish
        self.blackish = (self.brightest < 100) & (3 * self.tint < self.brightest)


def leave_out_pen(overview: Overview) -> None:
    """Leave out the marks of green, blue, black and red pens."""
    if overview.tiling.keep_ink or overview.mask:
        return
    mpp = overview.mpp
    colours = _Colours(overview.image)
    red, green, blue = colours.rgb
    brightest = colours.brightest
    cool = (red < 150) & (green - red > 25) | (red < 70) & (green - red > 10) & colours.cool
    cool |= (blue - red > 85) & (blue > 160) & (red < 95) & (green > red - 5)
    ink = _ink(cool, overview, _SHORTEST_COOL_STROKE_UM)
    is_all_cool_ink = ink.any() and np.array_equal(ink, cool)
    if not overview.has_black_ground:
        black = colours.blackish | (brightest < 45) & (blue - red < 15)
        black[black] = ~is_brown(overview.image[black])
        ink |= _ink(black, overview, _SHORTEST_BLACK_STROKE_UM)
    marks = long_parts(ink, _SHORTEST_MARK_UM / mpp)
    if is_all_cool_ink:  # then no stain has its paler shades either
        ink |= colours.greenish
    if marks.any():  # where a stroke crosses tissue, it may be too dark to have a hue
        is_deep = (red < _DEEP) & (green < _DEEP) & within(marks, _CROSSING_UM / mpp)
        marks = ndimage.binary_propagation(marks, mask=is_deep)
    dusky = (brightest < 140) & (2 * colours.tint < brightest) | (brightest < 70)
    marks |= (colours.cool | dusky) & within(marks, _FRINGE_UM / mpp)
    red_marks = _red_marks(colours, mpp)
    if red_marks.any():
        ink |= _red_spatter(colours, overview)
    _leave_out(overview, within(marks, 1) | red_marks, ink, _NOTICE)


def leave_out_pen_by_hue(overview: Overview) -> None:
    """The first filters' rule, which takes every cool or black area for pen, and no red one."""
    if overview.tiling.keep_ink or overview.mask:
        return
    colours = _Colours(overview.image)
    ink = colours.cool | colours.blackish | (colours.brightest < 36)
    marks = within(long_parts(ink, _SHORTEST_MARK_UM / overview.mpp), 1)
    _leave_out(overview, marks, ink, _FIRST_NOTICE)


def _leave_out(overview: Overview, marks: Mask, ink: Mask, notice: Notice) -> None:
    """Leave out each tile that touches a mark, and paint all ink as glass for later filters."""
    overview.image[ink | marks] = glass_colour(overview.image)
    overview.leave_out("ink", overview.share(marks) > 0)
    if marks.any():
        overview.notices.append(notice)


def _ink(coloured: Mask, overview: Overview, shortest_um: float) -> Mask:
    """The ink among the pixels of one colour: the drawn patches, or all if much of it is drawn.

    A stain is riddled with light spots, and fades into its surroundings. Ink is even, and stands
    out.
    """
    drawn = np.zeros_like(coloured)
    if not coloured.any():
        return drawn
    luma = luma_of(overview.image)
    parts, _ = ndimage.label(coloured, np.ones((3, 3)))
    margin = max(3, round(_BESIDE_UM / overview.mpp))
    for number, box in enumerate(ndimage.find_objects(parts), 1):
        length_um = max(parts[box].shape) * overview.mpp
        if length_um < shortest_um:
            continue
        around = tuple(slice(max(0, side.start - margin), side.stop + margin) for side in box)
        part = parts[around] == number
        spots = ndimage.white_tophat(luma[around], 3)[part] >= _SPOT
        is_even = spots.mean() <= _MOST_SPOTS * min(1, length_um / _LONG_MARK_UM)
        if is_even and _contrast(part, luma[around], margin) >= _MIN_CONTRAST:
            drawn[around] |= part
    return coloured.copy() if drawn.sum() >= _LEAST_DRAWN_SHARE * coloured.sum() else drawn


def _contrast(part: Mask, luma: Pixels, margin: int) -> float:
    """How much darker a patch is than what lies within `margin` pixels of it."""
    beside = luma[within(part, margin) & ~within(part, 1)]
    return float(np.median(beside) - np.median(luma[part])) if len(beside) else 0


def _red_marks(colours: _Colours, mpp: float) -> Mask:
    """Red pen has the colour of blood. It counts only on a slide with a long, solid red stroke."""
    red, green, blue = colours.rgb
    is_red = (red - green > 55) & (5 * (blue - green) < 2 * (red - green))
    is_vivid = is_red & (red - green > 100) & (red > 140)
    if not is_vivid.any():
        return is_vivid
    drawn = strokes(is_vivid, _RED_STROKE_UM / mpp, 6, _WIDEST_RED_UM / mpp, _RED_GAP_UM / mpp)
    if drawn.any():
        drawn |= strokes(is_red, _RED_STREAK_UM / mpp, 2, _WIDEST_RED_UM / mpp, _RED_GAP_UM / mpp)
    return drawn | is_vivid & within(drawn, _FRINGE_UM / mpp)


def _red_spatter(colours: _Colours, overview: Overview) -> Mask:
    """The red specks that lie alone on the glass. They would pass for single cells."""
    red, green, _ = colours.rgb
    around = ndimage.uniform_filter(green, round(_FRINGE_UM / overview.mpp) | 1)
    is_on_glass = around > int(glass_colour(overview.image)[1]) - _SPATTER_DARKENING
    return is_on_glass & (red - green >= _SPATTER_TINT)
