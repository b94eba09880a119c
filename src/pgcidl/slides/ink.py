"""Which pixels of a reduced image are pen. Marks are often on the positive slides alone."""

import numpy as np
from scipy import ndimage

from pgcidl.slides.pyramid import Pixels
from pgcidl.slides.tissue import Mask, long_parts

_SHORTEST_MARK_UM = 110  # below this it may be pigment, or one odd patch of tissue


def ink_masks(image: Pixels, mpp: float) -> tuple[Mask, Mask]:
    """All that has the colour of ink, and the marks among it with a margin: (H, W) each.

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
    coloured = greenish | bluish | black
    return coloured, ndimage.maximum_filter(long_parts(coloured, _SHORTEST_MARK_UM / mpp), 3)
