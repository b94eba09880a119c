"""Tile filters that leave out tissue that is folded, out of focus, or damaged in the file."""

from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pgcidl._errors import SlideError
from pgcidl.slides.filters.overview import Overview, strokes, within
from pgcidl.slides.filters.tissue import glass_colour
from pgcidl.slides.pyramid import Mask, Pixels
from pgcidl.slides.reader import check_damage, damaged

_Values = NDArray[np.float32]

_STAINED = 0.1  # the least optical density of tissue
_FOLD_DENSER = 1.55  # times the tissue around it
_FOLD_RIDGE = 1.4  # times the tissue at its sides
_SAME_HUE = 0.99  # the cosine of two densities. A band of nuclei is bluer than its stroma
_SLENDERNESS = 5
_FOLDED_SHARE = 0.25  # of a tile
_GRAIN_UM = 50
_AROUND_UM = 1000
_SHORTEST_FOLD_UM = 800
_WIDEST_FOLD_UM = 400

_FOCUS_MPP = 4
_FEWEST_FOCUS_PX = 12  # along a tile
_BLOCK_PX = 512
_BLURRED = 0.155  # a smooth curve has a sharpness of 1/16, and sharp tissue 0.2 to 0.7
_DOUBTFUL = 0.3
_NOISE = 1.2  # in squared grey levels
_FLAT = 9


def leave_out_folds(overview: Overview) -> None:
    """Leave out folds: streaks where the section lies double."""
    if overview.tiling.keep_folds or overview.mask:
        return
    mpp = overview.mpp
    grain = round(_GRAIN_UM / mpp) | 1
    doubled = _doubled(overview, grain)
    folds = strokes(doubled, _SHORTEST_FOLD_UM / mpp, _SLENDERNESS, _WIDEST_FOLD_UM / mpp, grain)
    overview.leave_out("folds", overview.kept & (overview.share(within(folds, 1)) >= _FOLDED_SHARE))


def leave_out_blur(overview: Overview) -> None:
    """Leave out tissue that is so far out of focus that its nuclei merge.

    Blur takes away fine detail faster than coarse detail, whatever the stain's strength. So a
    tile's curvature over a distance is compared with that over twice the distance, from 2 to 16 µm.
    """
    slide = overview.geometry
    assert slide.mpp
    side_px = slide.side_px
    usual_px = round(side_px * slide.mpp / _FOCUS_MPP)
    can_be_judged = slide.mpp <= _FOCUS_MPP / 1.9 and usual_px >= _FEWEST_FOCUS_PX
    if overview.tiling.keep_blur or overview.mask or not can_be_judged:
        return
    sharpness = np.ones(overview.kept.shape)

    def measure(row: int, column: int, kept: Mask, zoom: int, reaches: int) -> None:
        """Set the sharpness of the `kept` tiles of the block that starts at this tile."""
        rows, columns = kept.shape
        px = zoom * usual_px
        box = column * side_px, row * side_px, (column + columns) * side_px, (row + rows) * side_px
        block = sharpness[row : row + rows, column : column + columns]
        try:
            green = overview.reader.read(box, (columns * px, rows * px))[..., 1]
        except SlideError:  # the damage filter counts it
            block[kept] = 1
            return
        tiles = green.reshape(rows, px, columns, px).swapaxes(1, 2)[kept]
        block[kept] = _sharpness(tiles, reaches, _NOISE * zoom**2)

    whole = overview.kept[: slide.height_px // side_px, : slide.width_px // side_px]
    step = max(1, _BLOCK_PX // usual_px)
    for row, column in product(range(0, whole.shape[0], step), range(0, whole.shape[1], step)):
        kept = whole[row : row + step, column : column + step]
        if kept.any():
            measure(row, column, kept, zoom=1, reaches=3)
    # Only the doubtful tiles are read in more detail, which takes four times the pixels.
    if slide.mpp < _FOCUS_MPP / 3.6:
        for row, column in np.argwhere((sharpness >= _BLURRED) & (sharpness < _DOUBTFUL)).tolist():
            measure(row, column, np.ones((1, 1), bool), zoom=2, reaches=2)
    overview.leave_out("blur", sharpness < _BLURRED)


def leave_out_damage(overview: Overview) -> None:
    """Leave out the tiles with undecodable pixels, and fail a slide with too many."""
    tiles = overview.share(overview.unreadable) > 0
    if overview.mask:  # without one, nothing says which of them held tissue, so all count
        tiles &= overview.kept
    overview.leave_out("damage", tiles)
    lost = int(tiles.sum())
    if lost and not overview.kept.any():
        raise damaged(overview.reader.path.name, "wherever it may have tissue")
    check_damage(overview.reader.path.name, lost, int(overview.kept.sum()) + lost)


def _doubled(overview: Overview, grain: int) -> Mask:
    """The stained pixels that have the hue of the tissue around them, but are much denser."""
    image = overview.image
    density_of = np.log(glass_colour(image).mean() / np.arange(1, 257)).clip(0).astype(np.float32)
    green = density_of[image[..., 1]]
    is_stained = green > _STAINED
    rows, columns = np.nonzero(is_stained)

    def around(values: _Values | Mask) -> _Values:
        tiles = round(_AROUND_UM / overview.mpp / overview.side) | 1
        means = ndimage.uniform_filter(overview.share(values), tiles).astype(np.float32)
        return means[rows // overview.side, columns // overview.side]

    local, usual = np.empty((2, 3, len(rows)), np.float32)
    for channel in range(3):
        densities = density_of[image[..., channel]] * is_stained
        local[channel] = ndimage.uniform_filter(densities, grain)[rows, columns]
        usual[channel] = around(densities)
    usual /= around(is_stained)
    # The rim of a wide dense area is denser than its surroundings too, but it is no ridge.
    widest = round(_WIDEST_FOLD_UM / overview.mpp) + 1
    sides = ndimage.grey_opening(ndimage.uniform_filter(green, grain), widest)
    is_ridge = local[1] > _FOLD_RIDGE * sides[rows, columns]
    density = np.linalg.norm(local, axis=0)
    usual_density = np.linalg.norm(usual, axis=0)
    is_alike = (local * usual).sum(0) > _SAME_HUE * density * usual_density
    doubled = np.zeros_like(is_stained)
    doubled[rows, columns] = is_alike & is_ridge & (density > _FOLD_DENSER * usual_density)
    return doubled


def _sharpness(tiles: Pixels, reaches: int, noise: float) -> _Values:
    """The least ratio of two curvatures in each tile (N, n, n). A flat tile has no focus."""
    values = tiles.astype(np.float32)
    turned = values.swapaxes(1, 2)
    bends = np.array([_curvature(values, 2**n) + _curvature(turned, 2**n) for n in range(reaches)])
    return np.where(bends[1:] > _FLAT, (bends[:-1] - noise) / bends[1:].clip(_FLAT), 1).min(0)


def _curvature(values: _Values, reach: int) -> _Values:
    bends = 2 * values[:, reach:-reach] - values[:, 2 * reach :] - values[:, : -2 * reach]
    return np.square(bends).mean((1, 2))
