"""A pyramid whose reader gives arrays of samples."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl.slides.formats.colours import as_bytes, depth_of
from pgcidl.slides.pyramid import DamageError, Pixels, Pyramid, Size, downsamples

Read = Callable[[int, int, int, int, int], NDArray[Any]]  # level, x, y, width, height -> (h, w, 3)
_SAMPLE_PX = 2048


class ArrayPyramid(Pyramid):
    def __init__(self, sizes: Sequence[Size], read: Read) -> None:
        self.sizes, self._read = sizes, read
        self.factors = downsamples(sizes)

    @functools.cached_property
    def _depth(self) -> int:
        width, height = (min(side, _SAMPLE_PX) for side in self.sizes[-1])
        return depth_of(self._read(len(self.sizes) - 1, 0, 0, width, height))

    def region(self, level: int, corner: tuple[int, int], size: Size) -> Pixels:
        pixels = np.full((size[1], size[0], 3), 255, np.uint8)
        (x, y), (width, height) = corner, self.sizes[level]
        if min(inside := (min(size[0], width - x), min(size[1], height - y))) > 0:
            try:
                samples = self._read(level, x, y, *inside)
                depth = 8 if samples.itemsize == 1 else self._depth
            except Exception as error:  # each codec has its own errors
                raise DamageError(error) from error
            pixels[: inside[1], : inside[0]] = as_bytes(samples, depth)
        return pixels

    def close(self) -> None:
        """The file belongs to the scenes."""
