"""Tile filter that paints black or strongly tinted glass as usual glass, for the later filters."""

import numpy as np
from scipy import ndimage

from pgcidl.slides.filters.tissue import USUAL_GLASS, glass_colour, luma_of, thinned
from pgcidl.slides.overview import Overview
from pgcidl.slides.pyramid import Mask, Pixels
from pgcidl.slides.shapes import opened

_BLACK, _WHITE, _DIMMEST, _PALE = 12, 254, 130, 200
_WIDEST_PEN_UM = 2500
_FLAT, _LEAST_GLASS = 6, 0.1  # the range among neighbouring pixels, and a share of the image
# The most that glass differs between its channels. Tissue is pink, so pink glass must be pale.
_MOST_CAST, _MOST_PINK, _LEAST_CAST = 100, 45, 10


def apply(overview: Overview) -> None:
    image = overview.image
    if (cast := _cast(image)) is not None:
        for channel, gain in zip(np.moveaxis(image, 2, 0), USUAL_GLASS / cast, strict=True):
            channel[...] = np.minimum(np.arange(256) * gain, USUAL_GLASS[0]).astype(np.uint8)[
                channel
            ]
    if (black := _black_ground(image, overview.mpp)).any():
        image[black] = glass_colour(image)
        overview.has_black_ground = True


def _cast(image: Pixels) -> Pixels | None:
    """The colour of the palest wide and flat area, if that is tinted and can be glass."""
    luma = luma_of(image := thinned(image))
    is_flat = ndimage.morphological_gradient(luma, 3) <= _FLAT
    is_flat &= (luma >= _DIMMEST) & (image.min(2) < _WHITE)
    if is_flat.mean() < _LEAST_GLASS:
        return None
    colour = np.median(image[is_flat & (luma >= np.percentile(luma[is_flat], 75))], axis=0)
    most = _MOST_PINK if colour[1] <= colour.min() + _FLAT else _MOST_CAST
    level, lit = np.median(luma[is_flat]), luma[image.min(2) < _WHITE]
    # Glass is the palest thing that was scanned, and tissue lies on it.
    is_glass = np.percentile(lit, 98) < level + 2 * _FLAT and (lit < level - 4 * _FLAT).any()
    return colour if is_glass and _LEAST_CAST <= np.ptp(colour) <= most else None


def _black_ground(image: Pixels, mpp: float) -> Mask:
    """The black that is no pen: all of it if it has replaced the glass, or else its wide areas."""
    red, green, blue = np.moveaxis(image, 2, 0)
    if not (black := (red | green | blue) <= _BLACK).any():
        return black
    rim = np.concatenate([black[0], black[-1], black[:, 0], black[:, -1]])
    if rim.mean() > 0.5 or black.sum() > (green > _PALE).sum() + 0.1 * black.size:
        return black
    return opened(black, round(_WIDEST_PEN_UM / mpp), outside=True) & black
