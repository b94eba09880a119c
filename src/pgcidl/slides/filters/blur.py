"""Tile filter that leaves out tissue that is so far out of focus that its nuclei merge.

Blur takes away fine detail faster than coarse detail, whatever the stain's strength. So a tile's
curvature over a distance is compared with that over twice the distance, from 2 µm to 16 µm.
"""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import SlideError
from pgcidl.slides.overview import Overview
from pgcidl.slides.pyramid import Mask

_MPP, _FEWEST_PX, _BLOCK_PX = 4, 12, 512
_BLURRED, _DOUBTFUL = 0.155, 0.3  # a smooth curve has 1/16, and sharp tissue 0.2 to 0.7
_NOISE, _FLAT = 1.2, 9  # in squared grey levels


def apply(overview: Overview) -> None:
    tiling, slide = overview.tiling, overview.geometry
    if tiling.keep_blur or overview.mask:
        return
    assert slide.mpp
    side, cell = slide.side_px, round(slide.side_px * slide.mpp / _MPP)
    if slide.mpp > _MPP / 1.9 or cell < _FEWEST_PX:
        return
    whole = overview.kept[: slide.height_px // side, : slide.width_px // side]
    shares, step = np.ones(overview.kept.shape), max(1, _BLOCK_PX // cell)

    def measured(row: int, column: int, kept: Mask, px: int, reaches: int) -> NDArray[np.float32]:
        rows, columns = kept.shape
        box = column * side, row * side, (column + columns) * side, (row + rows) * side
        try:
            green = overview.reader.read(box, (columns * px, rows * px))[..., 1]
        except SlideError:  # the damage filter counts it
            return np.ones(kept.sum(), np.float32)
        return _fine_share(
            green.reshape(rows, px, columns, px).swapaxes(1, 2)[kept],
            reaches,
            _NOISE * (px / cell) ** 2,
        )

    for row, column in product(*(range(0, count, step) for count in whole.shape)):
        if (kept := whole[row : row + step, column : column + step]).any():
            own = shares[row : row + len(kept), column : column + kept.shape[1]]
            own[kept] = measured(row, column, kept, cell, 3)
    # Only the doubtful tiles are read in more detail, which takes four times the pixels.
    if slide.mpp < _MPP / 3.6:
        for row, column in np.argwhere((shares >= _BLURRED) & (shares < _DOUBTFUL)).tolist():
            (shares[row, column],) = measured(row, column, np.ones((1, 1), bool), 2 * cell, 2)
    overview.leave_out("blur", shares < _BLURRED)


def _fine_share(tiles: NDArray[np.uint8], reaches: int, noise: float) -> NDArray[np.float32]:
    """The least ratio of two curvatures in each tile (N, n, n). A flat tile has no focus."""
    values = tiles.astype(np.float32)
    both = values, values.swapaxes(1, 2)
    bends = np.array([sum(_curvature(own, 2**n) for own in both) for n in range(reaches)])
    return np.where(bends[1:] > _FLAT, (bends[:-1] - noise) / bends[1:].clip(_FLAT), 1).min(0)


def _curvature(values: NDArray[np.float32], reach: int) -> NDArray[np.float32]:
    bends = 2 * values[:, reach:-reach] - values[:, 2 * reach :] - values[:, : -2 * reach]
    return np.square(bends).mean((1, 2))
