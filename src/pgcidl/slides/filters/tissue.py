"""Tile filters that tell tissue from glass on a brightfield slide.

The thresholds are fixed: one fitted to the slide would split a slide of all tissue, or of none.
"""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from pgcidl.slides.filters.overview import Overview, long_parts, opened, within
from pgcidl.slides.pyramid import Mask, Pixels

# Brightness, of 255.
_USUAL_GLASS = (235, 235, 235)
_BLACK_GROUND = 12
_BLACK = 30
_DIMMEST_TINTED_GLASS = 130
_DIMMEST_GLASS = 150
_PALE_GROUND = 200
_PALE = 205
_UNSCANNED = 254
# Differences in brightness. Tint is that between the channels.
_MIN_TINT = 9  # of tissue, against the glass
_MIN_DARKENING = 7
_SMEAR_DARKENING = 25
_MIN_WALL_CONTRAST = 5
_FLAT = 6  # the range among neighbouring pixels of glass
_GLASS_TINT = 24
_LEAST_CAST = 10
_MOST_CAST = 100
_MOST_PINK_CAST = 45  # tissue is pink too, so pink glass must be pale

_WALL_UM = 36
_FAT_CELL_UM = 150
_WIDEST_PEN_UM = 1500
_NARROWEST_GROUND_UM = 2500  # a narrower black area may be pen
_LARGEST_SMEAR_UM2 = 10e6


def clear_glass(overview: Overview) -> None:
    """Paint black or strongly tinted glass as usual glass, for the later filters."""
    image = overview.image
    if (cast := _cast(_thinned(image))) is not None:
        for channel, gain in enumerate(_USUAL_GLASS / cast):
            corrected = np.minimum(np.arange(256) * gain, _USUAL_GLASS[0]).astype(np.uint8)
            image[..., channel] = corrected[image[..., channel]]
    black = _black_ground(image, overview.mpp)
    if black.any():
        image[black] = glass_colour(image)
        overview.has_black_ground = True


def keep(overview: Overview) -> None:
    pixels = _tissue_pixels(overview.image, overview.mpp)
    _keep(overview, _without_smears(pixels, overview.image, overview.mpp))


def keep_with_smears(overview: Overview) -> None:
    _keep(overview, _tissue_pixels(overview.image, overview.mpp))


def _keep(overview: Overview, pixels: Mask) -> None:
    """Keep the tiles with tissue. With a user's mask, the layer is only recorded."""
    tiles = overview.share(pixels) >= overview.least_share
    overview.layers["tissue"] = tiles
    if "ink" in overview.layers and overview.layers["ink"].any():
        bridged = _closed(tiles, _odd(_WIDEST_PEN_UM / overview.mpp / overview.side))
        overview.layers["tissue under ink"] = overview.layers["ink"] & bridged
    if not overview.mask:
        overview.kept &= tiles


def is_dark_field(image: Pixels) -> bool:
    """Whether the image is light on black, as in fluorescence. Black around glass is not that."""
    pixels = _thinned(image).reshape(-1, 3)
    lit = pixels[pixels.min(1) > _BLACK]
    if len(lit) > 0.2 * len(pixels):
        return False
    return not len(lit) or bool(np.median(lit.mean(1)) < _DIMMEST_GLASS)


def glass_colour(image: Pixels) -> Pixels:
    """Estimate the background colour from the brightest tenth, unless even that is stained."""
    image = _thinned(image)
    luma = _luma(image)
    lit = luma[luma > _BLACK]
    if len(lit):
        floor = np.percentile(lit, 90, method="higher")
        red, green, blue = colour = np.median(image[luma >= floor], axis=0)
        is_pink = red - green >= _MIN_TINT and blue > green
        if floor >= _DIMMEST_GLASS and np.ptp(colour) <= _GLASS_TINT and not is_pink:
            return colour.astype(np.uint8)
    return np.array(_USUAL_GLASS, np.uint8)


def _cast(image: Pixels) -> Pixels | None:
    """The colour of the palest flat area, if that is a tenth of the image, tinted, and glass."""
    luma = _luma(image)
    is_scanned = image.min(2) < _UNSCANNED
    is_flat = ndimage.morphological_gradient(luma, 3) <= _FLAT
    is_flat &= is_scanned & (luma >= _DIMMEST_TINTED_GLASS)
    if is_flat.mean() < 0.1:
        return None
    colour = np.median(image[is_flat & (luma >= np.percentile(luma[is_flat], 75))], axis=0)
    is_pink = colour[1] <= colour.min() + _FLAT
    is_tinted = _LEAST_CAST <= np.ptp(colour) <= (_MOST_PINK_CAST if is_pink else _MOST_CAST)
    flat_luma = np.median(luma[is_flat])
    is_palest = np.percentile(luma[is_scanned], 98) < flat_luma + 2 * _FLAT
    has_tissue = (luma[is_scanned] < flat_luma - 4 * _FLAT).any()
    return colour if is_tinted and is_palest and has_tissue else None


def _black_ground(image: Pixels, mpp: float) -> Mask:
    """The black that is no pen: all of it if it has replaced the glass, or else its wide areas."""
    red, green, blue = np.moveaxis(image, 2, 0)
    black = (red | green | blue) <= _BLACK_GROUND
    if not black.any():
        return black
    rim = np.concatenate([black[0], black[-1], black[:, 0], black[:, -1]])
    if rim.mean() > 0.5 or black.sum() > (green > _PALE_GROUND).sum() + 0.1 * black.size:
        return black
    return opened(black, round(_NARROWEST_GROUND_UM / mpp), outside=True) & black


def _tissue_pixels(image: Pixels, mpp: float) -> Mask:
    """Find tissue, which is stained pixels and the fat cells between them: (H, W, 3) -> (H, W)."""
    stained = _stained(image)
    wall = _odd(_WALL_UM / mpp)
    fat_cell = _odd(_FAT_CELL_UM / mpp)
    near_solid = within(opened(stained, wall), wall // 2 + 1)
    # Walls join up, where specks of dust do not.
    walls = long_parts(stained | _faint_lines(image, stained, mpp), fat_cell) & ~near_solid
    fat = _closed(walls, fat_cell)
    return _small_holes_filled(stained | fat, math.pi * (_FAT_CELL_UM / mpp / 2) ** 2)


def _stained(image: Pixels) -> Mask:
    """Find stained pixels: those that are tinted, and darker than the glass.

    Tint rules out shadows and dust. Darkness rules out the colour that JPEG smears onto the glass
    beside tissue. Pale yellow is old mounting medium: no stain is pale in that hue.
    """
    luma = _luma(image)
    glass = glass_colour(image)
    red, green, blue = (image[..., n].astype(np.int16) - int(glass[n]) for n in range(3))
    tint = np.maximum.reduce([red, green, blue]) - np.minimum.reduce([red, green, blue])
    darker = luma < int(_luma(glass[None, None])[0, 0]) - _MIN_DARKENING
    yellowed = (luma > _PALE) & (blue < green)
    lit = np.maximum.reduce(np.moveaxis(image, 2, 0)) > _BLACK
    return (tint >= _MIN_TINT) & darker & lit & ~yellowed


def _faint_lines(image: Pixels, stained: Mask, mpp: float) -> Mask:
    """Find the walls of fat cells, which at this scale are only a little pinker than the cells."""
    side = _odd(_FAT_CELL_UM / 2 / mpp)
    red, green, blue = (ndimage.black_tophat(image[..., n], side) for n in range(3))
    unstained = green[~stained][::7]
    noise = float(np.percentile(unstained, 25)) if len(unstained) else 0
    lines = (green >= max(_MIN_WALL_CONTRAST, 3 * noise)) & (green > np.minimum(red, blue))
    # A strip of glass between tissue and an unscanned area looks like such a line.
    unscanned = opened(_luma(image) >= _UNSCANNED, _odd(_FAT_CELL_UM / mpp), outside=True)
    return lines & ~within(unscanned, side)


def _without_smears(tissue: Mask, image: Pixels, mpp: float) -> Mask:
    """Drop the small pieces that are bluish grey and nearly as pale as glass, unless all are."""
    parts, _ = ndimage.label(tissue)
    numbers = parts[tissue]
    colours = image[tissue] - glass_colour(image).astype(np.float32)
    sizes = np.bincount(numbers, minlength=1).clip(1)
    red, green, blue = (np.bincount(numbers, channel, 1) / sizes for channel in colours.T)
    is_smear = (blue > red) & (blue - green < _MIN_TINT) & (green > -_SMEAR_DARKENING)
    is_smear &= sizes * mpp**2 < _LARGEST_SMEAR_UM2
    return tissue if is_smear[1:].all() else tissue & ~is_smear[parts]


def _small_holes_filled(mask: Mask, most_pixels: float) -> Mask:
    """Fill the holes of at most this area that do not touch the image's edge."""
    holes, _ = ndimage.label(~mask)
    small = np.bincount(holes.ravel()) <= most_pixels
    for edge in (holes[0], holes[-1], holes[:, 0], holes[:, -1]):
        small[edge] = False
    return mask | small[holes]


def _closed(mask: Mask, side: int) -> Mask:
    """Morphological closing: fill the gaps into which no square of this side fits."""
    return ~opened(~mask, side, outside=True)


def _thinned(image: Pixels) -> Pixels:
    """Subsample the image, leaving enough pixels for statistics of the whole."""
    step = max(1, math.isqrt(image.size // 3) // 500)
    return np.ascontiguousarray(image[::step, ::step])


def _odd(pixels: float) -> int:
    return max(3, round(pixels) | 1)


def _luma(image: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(image).convert("L"))
