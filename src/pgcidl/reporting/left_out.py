"""Drawing the tiles that the quality filters left out."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from pgcidl._units import Geometry
from pgcidl.fine.tile_raster import tile_raster
from pgcidl.slides.left_out import REASONS, LeftOut

COLOURS = {"ink": "#e69f00", "blur": "#56b4e9", "folds": "#004d40"}
_OPACITY = 150


def legend_of(name: str, own: LeftOut) -> str:
    return f"{REASONS[name]}: {own.share:.1%} left out"


def draw_left_out(
    picture: Image.Image, geometry: Geometry, left_out: Mapping[str, LeftOut]
) -> dict[str, str]:
    """Tint them on a picture of the whole slide, and return each legend with its colour."""
    found = {name: own for name, own in left_out.items() if own.runs}
    for name, own in found.items():
        where = tile_raster(geometry, own.coords(geometry), max(picture.size)) >= 0
        mask = Image.fromarray(where * np.uint8(_OPACITY)).resize(picture.size)
        picture.paste(COLOURS[name], mask=mask)
    return {legend_of(name, own): COLOURS[name] for name, own in found.items()}
