"""Which pixels of a reduced brightfield image are tissue."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl.slides.reader import Pixels

_MIN_CHROMA = 12
_MIN_DARKENING = 8
_GLASS_PERCENTILE = 90
_DARKEST_GLASS = 225
_BLACK = 30
_DARK_SHARE_OF_FLUORESCENCE = 0.8


def tissue_mask(image: Pixels) -> NDArray[np.bool_]:
    """Coloured, and darker than the glass: (H, W, 3) -> (H, W).

    Colour rules out shadows and dust. Darkness rules out tinted glass, and the colour that JPEG
    smears onto the glass beside tissue. The margins are fixed, because a threshold fitted to the
    slide would split a slide of all tissue, or of none.
    """
    brightest, darkest = image.max(axis=2), image.min(axis=2)
    luma = np.asarray(Image.fromarray(image).convert("L"))
    glass = max(float(np.percentile(luma, _GLASS_PERCENTILE)), _DARKEST_GLASS)
    coloured = (brightest - darkest >= _MIN_CHROMA) & (brightest > _BLACK)
    return coloured & (luma < glass - _MIN_DARKENING)


def is_dark_field(image: Pixels) -> bool:
    """Whether the image is light on black, as in fluorescence."""
    return bool((image.min(axis=2) <= _BLACK).mean() > _DARK_SHARE_OF_FLUORESCENCE)
