"""Reading regions of a slide at any scale, whatever its format."""

from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from pgcidl._errors import SlideError
from pgcidl._units import SlidePx
from pgcidl.slides.opening import open_pyramid
from pgcidl.slides.pyramid import Box, DamageError, Mask, Pixels, Size

_Block = tuple[int, int, int, int]  # left, top, right and bottom, in pixels of a reduced image

MAX_DAMAGED_SHARE = 0.05
_TILES_IN_A_FILE_TILE = 16
THUMBNAIL_PX = 900
_OVERVIEW_TOLERANCE = 1.45  # accept a little blur, as a finer level has some 8 times the pixels
_DAMAGE_UNIT, _USUAL_FILE_TILE_PX, _MAX_FAILED_READS = 16, 256, 3000


class SlideReader:
    """An open slide. Threads may share it. Every failure is a `SlideError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pyramid = pyramid = open_pyramid(path)
        self.width_px, self.height_px = map(SlidePx, pyramid.sizes[0])
        self.format, self.stated_mpp = pyramid.format, pyramid.stated_mpp
        self.bounds_origin, self.scenes = pyramid.bounds_origin, pyramid.scenes
        self.notices, self.reading = pyramid.notices, pyramid.reading
        self.icc_profile = pyramid.icc_profile

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pyramid.close()

    def read(self, box: Box, size: Size) -> Pixels:
        """Read `box`, in level-0 pixels, and resize it to `size`: (height, width, 3) RGB."""
        try:
            return self._pyramid.resampled(
                self._pyramid.level_for((box[2] - box[0]) / size[0]), box, size
            )
        except DamageError as error:
            raise damaged(self.path.name, str(error)) from error

    def read_tile(self, corner: Size, side_px: int, tile_px: int) -> Pixels:
        """Read a square at `tile_px`. Beyond the right or lower edge, the slide is mirrored."""
        (x, y), scale = corner, tile_px / side_px
        rest = np.array([self.width_px - x, self.height_px - y])
        if rest.min() >= side_px or rest.min() <= 0 or min(corner) < 0:
            return self.read((x, y, x + side_px, y + side_px), (tile_px, tile_px))
        inside = np.rint(rest * scale).astype(int).clip(1, tile_px)
        before = np.minimum(tile_px - 2 * inside, np.multiply(corner, scale).astype(int)).clip(0)
        (left, top), (right, bottom) = corner - before / scale, corner + rest.clip(max=side_px)
        pixels = self.read((left, top, right, bottom), tuple((before + inside).tolist()))
        beyond = [(0, tile_px - length) for length in inside[::-1]]
        return np.pad(pixels, [*beyond, (0, 0)], "symmetric")[before[1] :, before[0] :]

    def read_reduced(
        self, extent_px: Size, size: Size, unit: int = _DAMAGE_UNIT, corner: Size = (0, 0)
    ) -> tuple[Pixels, Mask]:
        """Read a large area at low resolution: (H, W, 3) RGB, and (H, W) true where it is damaged.

        The area spans `extent_px` from `corner`, and is read in blocks to bound the memory. Damaged
        parts are read from a finer level, or else left white in squares of `unit` pixels.
        """
        (width, height), scale = size, np.divide(extent_px, size)
        image, lost = np.full((height, width, 3), 255, np.uint8), np.zeros((height, width), bool)

        def parts(level: int, block: _Block, most_px: ArrayLike) -> list[tuple[int, _Block]]:
            units = np.multiply(most_px, self._pyramid.factors[level]) / scale / unit
            (left, top, right, bottom), (w, h) = block, (unit * units.astype(int).clip(1)).tolist()
            corners = product(range(top, bottom, h), range(left, right, w))
            return [(level, (x, y, min(x + w, right), min(y + h, bottom))) for y, x in corners]

        level, failures = self._pyramid.level_for(scale[0] * _OVERVIEW_TOLERANCE), 0
        pending = parts(level, (0, 0, width, height), self._pyramid.block(level))
        while pending:
            level, block = pending.pop()
            left, top, right, bottom = block
            box = tuple((np.reshape(block, (2, 2)) * scale + corner).ravel())
            try:
                image[top:bottom, left:right] = self._pyramid.resampled(
                    level, box, (right - left, bottom - top)
                )
            except DamageError as error:
                if (failures := failures + 1) > _MAX_FAILED_READS:
                    raise damaged(self.path.name, str(error)) from error
                sides = np.array([right - left, bottom - top])
                sides_px = sides * scale / self._pyramid.factors[level]
                if level and (sides.max() <= unit or sides_px.max() <= _USUAL_FILE_TILE_PX):
                    pending += parts(level - 1, block, self._pyramid.block(level - 1))
                elif sides.max() > unit:
                    pending += parts(level, block, sides_px / 2)
                else:
                    lost[top:bottom, left:right] = True
        return image, lost

    def thumbnail(self, longest_px: int) -> Pixels:
        """Read the whole slide, reduced until its longer side is at most `longest_px`."""
        extent = self.width_px, self.height_px
        shrink = max(1.0, max(extent) / longest_px)
        width, height = (max(1, round(side / shrink)) for side in extent)
        return self.read_reduced(extent, (width, height))[0]


def damaged(name: str, extent: str) -> SlideError:
    message = f"{name} has damaged image data ({extent}). Copy or export it again."
    return SlideError("corrupt", message)


def check_damage(name: str, lost: int, whole: int) -> None:
    """Fail a slide that has lost over 5% of its tiles.

    A small slide may lose 16, which one of the file's own tiles can cover, up to a third.
    """
    if lost > max(MAX_DAMAGED_SHARE * whole, min(_TILES_IN_A_FILE_TILE, whole / 3)):
        raise damaged(name, f"in {lost:,} of {whole:,} tiles; the limit is {MAX_DAMAGED_SHARE:.0%}")
