"""A map of factors as contours and a light tint, under which the tissue stays readable."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl.fine.map import MICROENVIRONMENT, NOT_ANALYSED, TUMOUR, Labels

_TINT = 0.22
_DASH_PX = 5


def contoured(slide: Image.Image, labels: Labels, colours: Sequence[str]) -> Image.Image:
    """Draw `labels` (H, W) over the slide. No reader needs colour: the second factor is dashed."""
    picture = slide.copy()

    def paint(where: NDArray[np.bool_], colour: str, opacity: float = 1) -> None:
        picture.paste(colour, mask=Image.fromarray(where * np.uint8(255 * opacity)))

    analysed = labels != NOT_ANALYSED
    paint(analysed & ~_shrunk(_shrunk(analysed)), colours[2])
    is_dash = np.add.outer(*map(np.arange, labels.shape)) // _DASH_PX % 2 == 0
    for factor, colour in ((MICROENVIRONMENT, colours[1]), (TUMOUR, colours[0])):
        if (inside := labels == factor).any():
            edge = inside & ~_shrunk(_shrunk(inside))
            paint(inside, colour, _TINT)
            if factor == TUMOUR:  # a pale rim sets the dark line off from dark nuclei
                paint(~_shrunk(~inside) & ~inside, "white")
            else:
                paint(edge, "white")
            paint(edge & (is_dash | (factor == TUMOUR)), colour)
    return picture


def _shrunk(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Erode by one pixel, but not from the picture's edge."""
    padded = np.pad(mask, 1, "edge")
    return mask & padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2]
