"""A map of factors as contours and a tint, under which the tissue stays readable."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl.fine.map import MICROENVIRONMENT, OTHER, TUMOUR, Labels

_TINTS = {OTHER: 0.3, MICROENVIRONMENT: 0.45, TUMOUR: 0.5}
_DASH_PX = 5


def contoured(
    slide: Image.Image, labels: Labels, colours: Sequence[str], is_hatched: bool = False
) -> Image.Image:
    """Draw `labels` (H, W) over the slide in grey, since red cannot be told from eosin.

    No reader needs colour: the second factor's contour is dashed.
    """
    picture = slide.convert("L").convert("RGB")

    def paint(where: NDArray[np.bool_], colour: str, opacity: float = 1) -> None:
        picture.paste(colour, mask=Image.fromarray(where * np.uint8(255 * opacity)))

    is_dash = np.add.outer(*map(np.arange, labels.shape)) // _DASH_PX % 2 == 0
    for factor, tint in _TINTS.items():
        inside = labels == factor
        colour = colours[factor - 1]
        paint(inside & is_dash if is_hatched else inside, colour, tint)
        if factor == OTHER or not inside.any():
            continue
        edge = inside & ~_shrunk(_shrunk(inside))
        if factor == TUMOUR:  # a pale rim sets the dark line off from dark nuclei
            paint(~_shrunk(~inside) & ~inside, "white")
            paint(edge, colour)
        else:
            paint(edge, "white")
            paint(edge & is_dash, colour)
    return picture


def _shrunk(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Erode by one pixel, but not from the picture's edge."""
    padded = np.pad(mask, 1, "edge")
    return mask & padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2]
