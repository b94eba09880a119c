"""Tile filters that tell tissue from glass on a brightfield slide.

The thresholds are fixed: one fitted to the slide would split a slide of all tissue, or of none.
"""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from pgcidl.slides.filters.overview import Overview, long_parts, opened, within
from pgcidl.slides.pyramid import Mask, Pixels

# Brightness, of 255.
_USUAL_GLASS = (235, 235, 235)
_BLACK_GROUND = 12
_BLACK = 30
_DIMMEST_TINTED_GLASS = 100
_DIMMEST_GLASS = 150
_PALE_GROUND = 200
_PALE = 205
_UNSCANNED = 254
# Differences in brightness. Tint is that between the channels.
_MIN_TINT = 9  # of tissue, against the glass
_MIN_DARKENING = 7
_SMEAR_DARKENING = 25
_MIN_WALL_CONTRAST = 5
_MIN_GRAIN = 2  # of tissue's texture
_PIXEL_NOISE = 12  # the grain that noise can give glass, before pixels are averaged
_CELL_TINT = 25
_FLAT = 6  # the range among neighbouring pixels of glass
_GLASS_TINT = 24
_LEAST_CAST = 10
_MOST_CAST = 100
_MOST_PINK_CAST = 45  # tissue is pink too, so pink glass must be pale

_TEXTURED_PERCENT = 27  # of the pixels around, that are dark spots
_SMOOTH_PERCENT = 8
_MUCH_GLASS = 0.3  # of the image
_MOST_SMEAR_SHARE = 0.2  # of all that looks like tissue

_SMALLEST_CELL_UM2 = 200
_TEXTURE_UM = 110
_WALL_UM = 36
_FAT_CELL_UM = 150
_WIDEST_PEN_UM = 1500
_NARROWEST_GROUND_UM = 2500  # a narrower black area may be pen
_LARGEST_SMEAR_UM2 = 10e6


def clear_glass(overview: Overview) -> None:
    """Paint black, dim or tinted glass as usual glass, for the later filters."""
    image = overview.image
    if (light := _light(_thinned(image))) is not None:
        for channel, gain in enumerate(_USUAL_GLASS / light):
            corrected = np.minimum(np.arange(256) * gain, _USUAL_GLASS[0]).astype(np.uint8)
            image[..., channel] = corrected[image[..., channel]]
    black = _black_ground(image, overview.mpp)
    if black.any():
        image[black] = glass_colour(image)
        overview.has_black_ground = True


def keep(overview: Overview) -> None:
    """Keep what has the colour or the texture of tissue, and the cells that lie apart."""
    image = overview.image
    stained = _stained(image)
    pixels = _textured(overview, stained)
    if pixels.any() or stained.any():  # or else uneven light could pass for the walls of fat
        coloured = _with_fat(stained, image, overview.mpp)
        pixels = _without_smears(coloured | pixels, coloured, image, overview.mpp)
    tiles = overview.share(pixels) >= overview.least_share
    _keep(overview, tiles | _scattered_cells(overview, stained, tiles))


def keep_by_colour(overview: Overview) -> None:
    """The first filters' rule, which knows no texture, smears or single cells."""
    pixels = _with_fat(_stained(overview.image), overview.image, overview.mpp)
    _keep(overview, overview.share(pixels) >= overview.least_share)


def _keep(overview: Overview, tiles: Mask) -> None:
    """Keep these tiles. With a user's mask, the layer is only recorded."""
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


def is_dense_stain(image: Pixels) -> bool:
    """Whether a dark image is filled with purple or brown. Fluorescence has a black ground."""
    pixels = _thinned(image)
    is_dyed = (pixels.max(2) > _BLACK) & (pixels[..., 0] > pixels[..., 1]) & pixels.all(2)
    return bool(is_dyed.mean() > 0.7)


def is_brown(pixels: Pixels) -> Mask:
    """Which RGB pixels (..., 3) have the hue of DAB."""
    red, green, blue = (pixels[..., n].astype(np.int16) for n in range(3))
    return (red - blue >= _MIN_TINT) & (red > green) & (green >= blue - 2)


def glass_colour(image: Pixels) -> Pixels:
    """Estimate the background colour from the brightest tenth, unless even that is stained."""
    image = _thinned(image)
    luma = luma_of(image)
    lit = luma[luma > _BLACK]
    if len(lit):
        floor = np.percentile(lit, 90, method="higher")
        red, green, blue = colour = np.median(image[luma >= floor], axis=0)
        is_pink = red - green >= _MIN_TINT and blue > green
        if floor >= _DIMMEST_GLASS and np.ptp(colour) <= _GLASS_TINT and not is_pink:
            return colour.astype(np.uint8)
    return np.array(_USUAL_GLASS, np.uint8)


def _light(image: Pixels) -> NDArray[np.float64] | None:
    """The colour of the light, if it is tinted or dim.

    It shows in bare glass, which is the palest area, flat, and a tenth of the image. A field that
    is full of tissue only tells how bright the light is at least.
    """
    luma = luma_of(image)
    is_scanned = (image.min(2) < _UNSCANNED) & (luma > _BLACK)
    if not is_scanned.any():
        return None
    is_flat = ndimage.morphological_gradient(luma, 3) <= _FLAT
    is_flat &= is_scanned & (luma >= _DIMMEST_TINTED_GLASS)
    if is_flat.mean() >= 0.1:
        floor = np.percentile(luma[is_flat], 75)
        colour: NDArray[np.float64] = np.median(image[is_flat & (luma >= floor)], axis=0)
        is_pink = colour[1] <= colour.min() + _FLAT
        most_cast = (_MOST_PINK_CAST if is_pink else _MOST_CAST) * colour.max() / _USUAL_GLASS[0]
        is_palest = np.percentile(luma[is_scanned], 98) < floor + 2 * _FLAT
        # With nothing darker to compare it with, it may be faded tissue, unless most is flat.
        has_tissue = (luma[is_scanned] < floor - 4 * _FLAT).any()
        is_bare = has_tissue or is_flat.sum() > 0.7 * is_scanned.sum()
        if is_palest and is_bare and np.ptp(colour) <= most_cast:
            return colour if np.ptp(colour) >= _LEAST_CAST or floor < _PALE_GROUND else None
    brightest = float(image.max())
    return np.full(3, brightest) if _DIMMEST_TINTED_GLASS <= brightest < _PALE_GROUND else None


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


def _with_fat(stained: Mask, image: Pixels, mpp: float) -> Mask:
    """Add to the stained pixels (H, W) the fat cells and the small holes between them."""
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
    luma = luma_of(image)
    glass = glass_colour(image)
    red, green, blue = (image[..., n].astype(np.int16) - int(glass[n]) for n in range(3))
    tint = np.maximum.reduce([red, green, blue]) - np.minimum.reduce([red, green, blue])
    darker = luma < int(luma_of(glass[None, None])[0, 0]) - _MIN_DARKENING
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
    unscanned = opened(luma_of(image) >= _UNSCANNED, _odd(_FAT_CELL_UM / mpp), outside=True)
    return lines & ~within(unscanned, side)


def _textured(overview: Overview, stained: Mask) -> Mask:
    """Find the areas that are dense with small dark spots, as tissue of any colour is.

    Glass is smooth under any light. Its dust is sparse, or hardly darkens it.
    """
    assert overview.geometry.mpp
    width, height = overview.covered
    luma = luma_of(overview.image[:height, :width])
    # The more of the scan's pixels are averaged into one, the less noise is left.
    grain = max(_MIN_GRAIN, _PIXEL_NOISE * min(0.5, overview.geometry.mpp / overview.mpp))
    spots = ndimage.black_tophat(luma, 3) >= grain
    # Where the light falls off towards the image's edge, the edge itself looks like a dark line.
    spots[[0, -1]] = False
    spots[:, [0, -1]] = False
    side = _odd(max(_TEXTURE_UM / overview.mpp, 7))
    percents = ndimage.uniform_filter(spots * np.uint8(100), side)
    textured = (percents >= _TEXTURED_PERCENT) & _closed(spots, 5)
    is_glass = (percents < _SMOOTH_PERCENT) & ~stained[:height, :width]
    if is_glass.mean() > _MUCH_GLASS:
        textured &= luma < np.percentile(luma[is_glass][::7], 20) - _MIN_DARKENING
    return overview.mirrored(textured)


def _scattered_cells(overview: Overview, stained: Mask, tiles: Mask) -> Mask:
    """The tiles of the clearly stained pieces that `tiles` would mostly lose, as in cytology."""
    pieces, _ = ndimage.label(stained, np.ones((3, 3)))
    rows, columns = np.nonzero(stained)
    numbers = pieces[rows, columns]
    in_tiles = np.bincount(numbers, tiles[rows // overview.side, columns // overview.side])
    is_lost = (2 * in_tiles < np.bincount(numbers))[numbers]
    rows = rows[is_lost]
    columns = columns[is_lost]
    darkening = glass_colour(overview.image) - overview.image[rows, columns].astype(np.int16)
    is_clear = np.ptp(darkening, axis=1) >= _CELL_TINT
    cells = np.zeros_like(stained)
    cells[rows, columns] = is_clear
    fewest_pixels = max(2, _SMALLEST_CELL_UM2 / overview.mpp**2)
    return np.rint(overview.share(cells) * overview.side**2) >= fewest_pixels


def _without_smears(tissue: Mask, coloured: Mask, image: Pixels, mpp: float) -> Mask:
    """Drop the small pieces that have no colour, or are bluish grey and nearly as pale as glass.

    If much of the slide is like that, it is faded tissue, or a counterstain.
    """
    parts, _ = ndimage.label(tissue)
    numbers = parts[tissue]
    colours = image[tissue] - glass_colour(image).astype(np.float32)
    sizes = np.bincount(numbers, minlength=1).clip(1)
    red, green, blue = (np.bincount(numbers, channel, 1) / sizes for channel in colours.T)
    is_smear = (blue > red) & (blue - green < _MIN_TINT) & (green > -_SMEAR_DARKENING)
    is_smear |= np.bincount(numbers, coloured[tissue], 1) == 0
    is_smear &= sizes * mpp**2 < _LARGEST_SMEAR_UM2
    smears = tissue & is_smear[parts]
    return tissue if smears.sum() > _MOST_SMEAR_SHARE * len(numbers) else tissue & ~smears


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


def luma_of(image: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(image).convert("L"))
