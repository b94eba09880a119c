"""Reading regions of a slide at any scale, whatever its format, and finding its own scale."""

import math
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from pgcidl._errors import SlideError
from pgcidl._units import MAX_MPP, MIN_MPP, SlidePx, TilePx
from pgcidl.slides.opening import open_pyramid
from pgcidl.slides.pyramid import Box, DamageError, Mask, Pixels, Point, Size

_Block = tuple[int, int, int, int]  # left, top, right and bottom, in pixels of a reduced image

MAX_DAMAGED_SHARE = 0.05
_TILES_IN_A_FILE_TILE = 16
THUMBNAIL_PX = 900
_OVERVIEW_TOLERANCE = 1.45  # accept a little blur, as a finer level has some 8 times the pixels
_USUAL_FILE_TILE_PX = 256
_MAX_FAILED_READS = 3000
_SQUARE_TOLERANCE = 0.02


class SlideReader:
    """An open slide. Threads may share it. Every failure is a `SlideError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pyramid = pyramid = open_pyramid(path)
        self.width_px, self.height_px = map(SlidePx, pyramid.sizes[0])
        self.format = pyramid.format
        self.stated_mpp = pyramid.stated_mpp
        self.bounds_origin = pyramid.bounds_origin
        self.scenes = pyramid.scenes
        self.notices = pyramid.notices
        self.reading = pyramid.reading
        self.icc_profile = pyramid.icc_profile

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pyramid.close()

    def read(self, box: Box, size: Size) -> Pixels:
        """Read `box`, in level-0 pixels, and resize it to `size`: (height, width, 3) RGB."""
        level = self._pyramid.level_for((box[2] - box[0]) / size[0])
        try:
            return self._pyramid.resampled(level, box, size)
        except DamageError as error:
            raise damaged(self.path.name, str(error)) from error

    def read_tile(self, corner: Point, side_px: SlidePx, tile_px: TilePx) -> Pixels:
        """Read a square at `tile_px`. Beyond the right or lower edge, the slide is mirrored."""
        x, y = corner
        rest = np.array([self.width_px - x, self.height_px - y])
        if rest.min() >= side_px or rest.min() <= 0 or min(corner) < 0:
            return self.read((x, y, x + side_px, y + side_px), (tile_px, tile_px))
        scale = tile_px / side_px
        inside = np.rint(rest * scale).astype(int).clip(1, tile_px)
        # Where under half of the tile is inside, the mirror also shows what lies before it.
        before = np.minimum(tile_px - 2 * inside, np.multiply(corner, scale).astype(int)).clip(0)
        left, top = corner - before / scale
        right, bottom = corner + rest.clip(max=side_px)
        pixels = self.read((left, top, right, bottom), tuple((before + inside).tolist()))
        beyond = [(0, tile_px - length) for length in inside[::-1]]
        return np.pad(pixels, [*beyond, (0, 0)], "symmetric")[before[1] :, before[0] :]

    def read_reduced(
        self, extent_px: Size, size: Size, unit: int = 16, corner: Point = (0, 0)
    ) -> tuple[Pixels, Mask]:
        """Read a large area at low resolution: (H, W, 3) RGB, and (H, W) true where it is damaged.

        The area spans `extent_px` from `corner`, and is read in blocks to bound the memory. Damaged
        parts are read from a finer level, or else left white in squares of `unit` pixels.
        """
        pyramid = self._pyramid
        scale = np.divide(extent_px, size)
        image = np.full((size[1], size[0], 3), 255, np.uint8)
        lost = np.zeros(image.shape[:2], bool)

        def split(level: int, block: _Block, most_px: ArrayLike) -> list[tuple[int, _Block]]:
            """Split a block into whole units, of at most this size in the level's pixels."""
            units = np.multiply(most_px, pyramid.factors[level]) / scale / unit
            w, h = (unit * units.astype(int).clip(1)).tolist()
            left, top, right, bottom = block
            corners = product(range(top, bottom, h), range(left, right, w))
            return [(level, (x, y, min(x + w, right), min(y + h, bottom))) for y, x in corners]

        level = pyramid.level_for(scale[0] * _OVERVIEW_TOLERANCE)
        pending = split(level, (0, 0, *size), pyramid.block(level))
        failures = 0
        while pending:
            level, block = pending.pop()
            left, top, right, bottom = block
            sides = right - left, bottom - top
            box = tuple((np.reshape(block, (2, 2)) * scale + corner).ravel())
            try:
                image[top:bottom, left:right] = pyramid.resampled(level, box, sides)
            except DamageError as error:
                failures += 1
                if failures > _MAX_FAILED_READS:
                    raise damaged(self.path.name, str(error)) from error
                sides_px = np.multiply(sides, scale) / pyramid.factors[level]
                if level and (max(sides) <= unit or sides_px.max() <= _USUAL_FILE_TILE_PX):
                    pending += split(level - 1, block, pyramid.block(level - 1))
                elif max(sides) > unit:
                    pending += split(level, block, sides_px / 2)
                else:
                    lost[top:bottom, left:right] = True
        return image, lost

    def thumbnail(self, longest_px: int) -> Pixels:
        """Read the whole slide, reduced until its longer side is at most `longest_px`."""
        extent = self.width_px, self.height_px
        shrink = max(1.0, max(extent) / longest_px)
        width, height = (max(1, round(side / shrink)) for side in extent)
        return self.read_reduced(extent, (width, height))[0]


def resolve_mpp(
    name: str, stated: tuple[float, float] | None, override: float | None, fallback: float | None
) -> float:
    """Return `override` if given, else the `stated` µm/px if plausible, else `fallback`."""
    if override is not None:
        return override
    if stated is not None and all(MIN_MPP <= value <= MAX_MPP for value in stated):
        x, y = stated
        if not math.isclose(x, y, rel_tol=_SQUARE_TOLERANCE):
            raise SlideError(
                "bad_scale",
                f"{name} states {x:.4g} µm/px across and {y:.4g} down. Export it with square "
                "pixels or, if one figure is wrong, give the true value in an mpp column.",
            )
        return (x + y) / 2
    if fallback is not None:
        return fallback
    remedy = "Give the true value with --slide-mpp or an mpp column."
    if stated is None:
        raise SlideError("no_scale", f"{name} does not state its µm/px. {remedy}")
    value = next(value for value in stated if not MIN_MPP <= value <= MAX_MPP)
    kind = "a print resolution" if value > MAX_MPP else "finer than any light microscope"
    raise SlideError("bad_scale", f"{name} states {value:.4g} µm/px, which is {kind}. {remedy}")


def damaged(name: str, extent: str) -> SlideError:
    message = f"{name} has damaged image data ({extent}). Copy or export it again."
    return SlideError("corrupt", message)


def check_damage(name: str, lost: int, whole: int) -> None:
    """Fail a slide that has lost over 5% of its tiles.

    A small slide may lose 16, which one of the file's own tiles can cover, up to a third.
    """
    if lost > max(MAX_DAMAGED_SHARE * whole, min(_TILES_IN_A_FILE_TILE, whole / 3)):
        raise damaged(name, f"in {lost:,} of {whole:,} tiles; the limit is {MAX_DAMAGED_SHARE:.0%}")
