"""Drawing over a picture of a slide: a map as contours and a tint, outlines, and left-out tiles."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw

from pgcidl._units import Geometry
from pgcidl.fine.map import MICROENVIRONMENT, OTHER, TUMOUR, Labels
from pgcidl.fine.raster import tile_raster
from pgcidl.slides.tileset import REASONS, LeftOut

Mask = NDArray[np.bool_]
Coat = tuple[Mask, str, float]  # where, in which colour, and how opaque

_TINTS = {OTHER: 0.3, MICROENVIRONMENT: 0.45, TUMOUR: 0.5}
_DASH_PX = 5
LEFT_OUT_COLOURS = {"ink": "#e69f00", "blur": "#56b4e9", "folds": "#004d40"}
_LEFT_OUT_OPACITY = 150


def contoured(
    slide: Image.Image, labels: Labels, colours: Sequence[str], is_hatched: bool = False
) -> Image.Image:
    """Draw `labels` (H, W) over the slide in grey, since red cannot be told from eosin.

    No reader needs colour: the second factor's contour is dashed.
    """
    is_dash = _dashes(*labels.shape)
    coats: list[Coat] = []
    for factor, tint in _TINTS.items():
        inside = labels == factor
        colour = colours[factor - 1]
        coats.append((inside & is_dash if is_hatched else inside, colour, tint))
        if factor == OTHER or not inside.any():
            continue
        edge = inside & _grown(_grown(~inside))
        if factor == TUMOUR:  # a pale rim sets the dark line off from dark nuclei
            coats += [(_grown(inside) & ~inside, "white", 1), (edge, colour, 1)]
        else:
            coats += [(edge, "white", 1), (edge & is_dash, colour, 1)]
    picture = slide.convert("L").convert("RGB")
    overlay = _overlay(coats)
    picture.paste(overlay, mask=overlay)
    return picture


def draw_outline(
    panels: Sequence[Image.Image], rings: Sequence[NDArray[np.float64]], colour: str
) -> None:
    """Draw closed lines (n, 2), in pixels, on panels of one size: 2 pixels wide, edged in black."""
    thin = Image.new("1", panels[0].size)
    draw = ImageDraw.Draw(thin)
    last = np.subtract(thin.size, 1)
    for ring in rings:
        # An outline along the slide's right or lower edge would fall just outside the picture.
        corners = np.where(ring < last + 1.5, ring.clip(max=last), ring)
        draw.line(corners.ravel().tolist(), "white")
    line = np.array(thin)
    line[:-1] |= line[1:]
    line[:, :-1] |= line[:, 1:]
    overlay = _overlay([(_grown(line), "black", 1), (line, colour, 1)])
    for panel in panels:
        panel.paste(overlay, mask=overlay)


def _overlay(coats: Sequence[Coat]) -> Image.Image:
    """An RGBA image in which each pixel has the last coat that covers it, or is clear."""
    numbers = np.zeros(coats[0][0].shape, np.uint8)
    palette = [0, 0, 0, 0]
    for number, (where, colour, opacity) in enumerate(coats, 1):
        np.maximum(numbers, where * np.uint8(number), out=numbers)
        palette += [*ImageColor.getrgb(colour), int(255 * opacity)]
    overlay = Image.fromarray(numbers)
    overlay.putpalette(palette, "RGBA")
    return overlay.convert("RGBA")


@functools.lru_cache(maxsize=8)
def _dashes(height: int, width: int) -> Mask:
    """Diagonal stripes."""
    return np.add.outer(np.arange(height), np.arange(width)) // _DASH_PX % 2 == 0


def _grown(mask: Mask) -> Mask:
    """Dilate by one pixel, to each one's four neighbours."""
    padded = np.pad(mask, 1)
    return mask | padded[2:, 1:-1] | padded[:-2, 1:-1] | padded[1:-1, 2:] | padded[1:-1, :-2]


def legend_of(name: str, lost: LeftOut) -> str:
    return f"{REASONS[name]}: {lost.share:.1%} left out"


def draw_left_out(
    picture: Image.Image, geometry: Geometry, left_out: Mapping[str, LeftOut]
) -> dict[str, str]:
    """Tint them on a picture of the whole slide, and return each legend with its colour."""
    found = {name: lost for name, lost in left_out.items() if lost.runs}
    for name, lost in found.items():
        where = tile_raster(geometry, lost.coords(geometry), max(picture.size)) >= 0
        mask = Image.fromarray(where * np.uint8(_LEFT_OUT_OPACITY)).resize(picture.size)
        picture.paste(LEFT_OUT_COLOURS[name], mask=mask)
    return {legend_of(name, lost): LEFT_OUT_COLOURS[name] for name, lost in found.items()}
