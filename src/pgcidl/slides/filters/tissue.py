"""Tile filter that detects tissue on a brightfield slide, and keeps the tiles that hold some.

The thresholds are fixed, because one fitted to the slide would split a slide of all tissue, or of
none.
"""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from pgcidl.slides.overview import Overview
from pgcidl.slides.pyramid import Mask, Pixels
from pgcidl.slides.shapes import long_parts, opened

_MIN_TINT, _MIN_DARKENING = 9, 7  # from the glass, of 255
_BLACK, _PALE, _UNSCANNED = 30, 205, 254
_GLASS_PERCENTILE, _DIMMEST_GLASS, _GLASS_TINT = 90, 150, 24
USUAL_GLASS = (235, 235, 235)
_MIN_WALL_CONTRAST = 5
_SMEAR_DARKENING, _LARGEST_SMEAR_UM2 = 25, 10e6
_WALL_UM, _FAT_CELL_UM, _WIDEST_PEN_UM = 36, 150, 1500


def apply(overview: Overview) -> None:
    """Keep the tiles with tissue. With a user's mask, the layer is only recorded."""
    pixels = _tissue_pixels(overview.image, overview.mpp)
    _keep(overview, _without_smears(pixels, overview.image, overview.mpp))


def apply_with_smears(overview: Overview) -> None:
    _keep(overview, _tissue_pixels(overview.image, overview.mpp))


def _keep(overview: Overview, pixels: Mask) -> None:
    tiles = overview.share(pixels) >= overview.least_share
    overview.layers["tissue"] = tiles
    if "ink" in overview.layers and overview.layers["ink"].any():
        overview.layers["tissue under ink"] = _bridged(tiles, overview.layers["ink"], overview)
    if not overview.mask:
        overview.kept &= tiles


def _without_smears(tissue: Mask, image: Pixels, mpp: float) -> Mask:
    """Drop the small pieces that are bluish grey and nearly as pale as glass, unless all are."""
    parts, _ = ndimage.label(tissue)
    numbers, colours = parts[tissue], image[tissue] - glass_colour(image).astype(np.float32)
    sizes = np.bincount(numbers, minlength=1).clip(1)
    red, green, blue = (np.bincount(numbers, own, 1) / sizes for own in colours.T)
    is_smear = (blue > red) & (blue - green < _MIN_TINT) & (green > -_SMEAR_DARKENING)
    is_smear &= sizes * mpp**2 < _LARGEST_SMEAR_UM2
    return tissue if is_smear[1:].all() else tissue & ~is_smear[parts]


def _bridged(tissue: Mask, ink: Mask, overview: Overview) -> Mask:
    """The inked tiles that lie between tiles of tissue."""
    side = _odd(_WIDEST_PEN_UM / overview.mpp / overview.cell)
    return ink & (tissue | ndimage.grey_closing(np.pad(tissue, side), side)[side:-side, side:-side])


def _tissue_pixels(image: Pixels, mpp: float) -> Mask:
    """Find tissue, which is stained pixels and the fat cells between them: (H, W, 3) -> (H, W)."""
    stained = _stained(image)
    wall, cell = _odd(_WALL_UM / mpp), _odd(_FAT_CELL_UM / mpp)
    near_solid = ndimage.maximum_filter(opened(stained, wall), wall + 2)
    # Walls join up, where specks of dust do not.
    walls = long_parts(stained | _faint_lines(image, stained, mpp), cell) & ~near_solid
    fat = ~opened(~walls, cell, outside=True)
    return _small_holes_filled(stained | fat, math.pi * (_FAT_CELL_UM / mpp / 2) ** 2)


def is_dark_field(image: Pixels) -> bool:
    """Whether the image is light on black, as in fluorescence. Black around glass is not that."""
    pixels = thinned(image).reshape(-1, 3)
    if len(lit := pixels[pixels.min(1) > _BLACK]) > 0.2 * len(pixels):
        return False
    return not len(lit) or bool(np.median(lit.mean(1)) < _DIMMEST_GLASS)


def _stained(image: Pixels) -> Mask:
    """Find stained pixels: those that are tinted, and darker than the glass.

    Tint rules out shadows and dust. Darkness rules out the colour that JPEG smears onto the glass
    beside tissue. Pale yellow is old mounting medium: no stain is pale in that hue.
    """
    luma = luma_of(image)
    glass = glass_colour(image)
    red, green, blue = (image[..., n].astype(np.int16) - int(glass[n]) for n in range(3))
    tint = np.maximum.reduce([red, green, blue]) - np.minimum.reduce([red, green, blue])
    darker = luma < int(luma_of(glass[None, None])[0, 0]) - _MIN_DARKENING
    yellowed = (luma > _PALE) & (blue < green)
    lit = np.maximum.reduce(np.moveaxis(image, 2, 0)) > _BLACK
    return (tint >= _MIN_TINT) & darker & lit & ~yellowed


def glass_colour(image: Pixels) -> Pixels:
    """Estimate the background colour from the brightest pixels, unless even those are stained."""
    luma = luma_of(image := thinned(image))
    lit = luma[luma > _BLACK]
    if len(lit):
        floor = np.percentile(lit, _GLASS_PERCENTILE, method="higher")
        red, green, blue = colour = np.median(image[luma >= floor], axis=0)
        is_pink = red - green >= _MIN_TINT and blue > green
        if floor >= _DIMMEST_GLASS and np.ptp(colour) <= _GLASS_TINT and not is_pink:
            return colour.astype(np.uint8)
    return np.array(USUAL_GLASS, np.uint8)


def _faint_lines(image: Pixels, stained: Mask, mpp: float) -> Mask:
    """Find the walls of fat cells, which at this scale are only a little pinker than the cells."""
    side = _odd(_FAT_CELL_UM / 2 / mpp)
    red, green, blue = (ndimage.black_tophat(image[..., n], side) for n in range(3))
    unstained = green[~stained][::7]
    noise = float(np.percentile(unstained, 25)) if len(unstained) else 0
    lines = (green >= max(_MIN_WALL_CONTRAST, 3 * noise)) & (green > np.minimum(red, blue))
    # A strip of glass between tissue and an unscanned area looks like such a line.
    unscanned = opened(luma_of(image) >= _UNSCANNED, _odd(_FAT_CELL_UM / mpp), outside=True)
    return lines & ~ndimage.maximum_filter(unscanned, 2 * side + 1)


def _small_holes_filled(mask: Mask, most_pixels: float) -> Mask:
    """Fill the holes of at most this area that do not touch the image's edge."""
    holes, _ = ndimage.label(~mask)
    small = np.bincount(holes.ravel()) <= most_pixels
    for edge in (holes[0], holes[-1], holes[:, 0], holes[:, -1]):
        small[edge] = False
    return mask | small[holes]


def thinned(image: Pixels) -> Pixels:
    """Subsample the image, leaving enough pixels for statistics of the whole."""
    step = max(1, math.isqrt(image.size // 3) // 500)
    return np.ascontiguousarray(image[::step, ::step])


def _odd(pixels: float) -> int:
    return max(3, round(pixels) | 1)


def luma_of(image: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(image).convert("L"))
