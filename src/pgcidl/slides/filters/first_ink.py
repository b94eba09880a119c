"""The pen filter of the first release, which the models that were trained with it keep."""

import numpy as np
from scipy import ndimage

from pgcidl.slides.filters.tissue import glass_colour
from pgcidl.slides.overview import Overview
from pgcidl.slides.pyramid import Mask, Pixels
from pgcidl.slides.shapes import long_parts

_SHORTEST_MARK_UM = 110  # below this it may be pigment, or one odd patch of tissue
_REMEDY = "If the stain itself is blue or green, use --keep-ink."


def apply(overview: Overview) -> None:
    """Leave out each tile that touches a mark, and paint all ink as glass for later filters."""
    if overview.tiling.keep_ink or overview.mask:
        return
    coloured = _ink_coloured(overview.image)
    marks = ndimage.maximum_filter(long_parts(coloured, _SHORTEST_MARK_UM / overview.mpp), 3)
    overview.image[coloured | marks] = glass_colour(overview.image)
    overview.leave_out("ink", overview.share(marks) > 0)
    if marks.any():
        overview.notices.append(("Slides whose pen marks or black areas are left out", _REMEDY))


def _ink_coloured(image: Pixels) -> Mask:
    """Find the pixels with the colour of green, blue or black ink: (H, W, 3) -> (H, W).

    Haematoxylin, eosin and DAB all leave green below red or near it, and dark tissue is still
    purple or brown. Red pen cannot be told from blood.
    """
    red, green, blue = (image[..., n].astype(np.int16) for n in range(3))
    brightest = np.maximum.reduce([red, green, blue])
    tint = brightest - np.minimum.reduce([red, green, blue])
    margin = 12 + np.maximum(0, red - 150) // 4  # pale glass may be tinted green itself
    greenish = (green - red > margin) & (green >= blue - 10) | (green - red > 35)
    bluish = (blue - red > 60) & (blue - green > 40) & (red - green < 20)
    black = (brightest < 100) & (3 * tint < brightest) | (brightest < 36)
    return greenish | bluish | black
