"""Tile filter that leaves out folds: streaks where the section lies double."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pgcidl.slides.filters.tissue import glass_colour
from pgcidl.slides.overview import Overview
from pgcidl.slides.shapes import strokes, within

_DENSER, _STAINED = 1.55, 0.1  # times the tissue around, and the least optical density of tissue
_RIDGE = 1.4
_SAME_HUE = 0.99  # the cosine of two densities. A band of nuclei is bluer than its stroma
_GRAIN_UM, _AROUND_UM, _SHORTEST_UM, _WIDEST_UM = 50, 1000, 800, 400
_SLENDERNESS, _COVERED = 5, 0.25  # of a fold, and the share of a tile that it may cover


def apply(overview: Overview) -> None:
    if overview.tiling.keep_folds or overview.mask:
        return
    mpp, cell, grain = overview.mpp, overview.cell, round(_GRAIN_UM / overview.mpp) | 1
    levels = np.log(glass_colour(overview.image).mean() / np.arange(1, 257)).clip(0).astype("f4")
    is_stained = levels[overview.image[..., 1]] > _STAINED
    rows, columns = np.nonzero(is_stained)

    def around(values: NDArray[np.float32] | NDArray[np.bool_]) -> NDArray[np.float32]:
        side = round(_AROUND_UM / mpp / cell) | 1
        means = ndimage.uniform_filter(overview.share(values), side).astype(np.float32)
        return means[rows // cell, columns // cell]

    own, usual = np.empty((2, 3, len(rows)), np.float32)
    for channel in range(3):
        densities = levels[overview.image[..., channel]] * is_stained
        own[channel] = ndimage.uniform_filter(densities, grain)[rows, columns]
        usual[channel] = around(densities)
    # The rim of a wide dense area is denser than its surroundings too, but it is no ridge.
    green = ndimage.uniform_filter(levels[overview.image[..., 1]], grain)
    is_ridge = (
        own[1] > _RIDGE * ndimage.grey_opening(green, round(_WIDEST_UM / mpp) + 1)[rows, columns]
    )
    usual /= around(is_stained)
    size, usual_size = np.linalg.norm(own, axis=0), np.linalg.norm(usual, axis=0)
    is_alike = (own * usual).sum(0) > _SAME_HUE * size * usual_size
    is_double = np.zeros_like(is_stained)
    is_double[rows, columns] = is_alike & is_ridge & (size > _DENSER * usual_size)
    folds = strokes(is_double, _SHORTEST_UM / mpp, _SLENDERNESS, _WIDEST_UM / mpp, grain)
    overview.leave_out("folds", overview.kept & (overview.share(within(folds, 1)) >= _COVERED))
