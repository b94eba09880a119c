"""The interface that every slide format implements, and the checks that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl._errors import SlideError
from pgcidl._notices import Notice

Pixels = NDArray[np.uint8]
Mask = NDArray[np.bool_]
Point = tuple[int, int]  # x, y
Size = tuple[int, int]  # width, height
Box = tuple[float, float, float, float]  # left, top, right, bottom, in level-0 pixels
_LEVEL_TOLERANCE = 1.02  # a level with factor 4.004 serves a request for 4


class DamageError(Exception):
    """Some pixels cannot be decoded. The rest of the slide still can."""


class Pyramid(ABC):
    """Base class of the format readers: an open slide file, which threads may share.

    `sizes` and `factors` give each level's size and downsampling, the finest first. `stated_mpp` is
    the file's µm/px across and down. `bounds_origin` is the top-left corner of the scanned area.
    `scenes` has each one's x, width and height.
    `reading` names whatever makes the pixels differ from the first release's, for the cache.
    """

    format: str
    stated_mpp: tuple[float, float] | None = None
    bounds_origin: Point = (0, 0)
    scenes: tuple[tuple[int, int, int], ...] = ()
    notices: tuple[Notice, ...] = ()
    icc_profile: bytes | None = None
    reading = ""

    def __init__(self, sizes: Sequence[Size], factors: Sequence[float] = ()) -> None:
        """The default factors are OpenSlide's, so that all readers place a pixel alike."""
        self.sizes = sizes
        self.factors = factors or [(sizes[0][0] / w + sizes[0][1] / h) / 2 for w, h in sizes]

    @abstractmethod
    def region(self, level: int, corner: Point, size: Size) -> Image.Image | Pixels:
        """Read a rectangle, given in the level's own pixels. Unscanned or outside areas are glass.

        Returns RGB as an image or an array, whichever the format has at hand, to spare a copy.
        """

    def resampled(self, level: int, box: Box, size: Size) -> Pixels:
        """Read `box` from this level, and resize it to `size`."""
        left, top, right, bottom = [edge / self.factors[level] for edge in box]
        # Start on one of the level's own pixels: OpenSlide blurs at positions between them.
        x, y = math.floor(left), math.floor(top)
        inside = left - x, top - y, right - x, bottom - y
        region = self.region(level, (x, y), (math.ceil(right) - x, math.ceil(bottom) - y))
        if inside == (0, 0, *size):
            return np.asarray(region)
        image = region if isinstance(region, Image.Image) else Image.fromarray(region)
        return np.asarray(image.resize(size, Image.Resampling.BICUBIC, box=inside))

    def level_for(self, reduction: float) -> int:
        """The coarsest level that has enough detail for this downsampling."""
        limit = reduction * _LEVEL_TOLERANCE
        return max((n for n, factor in enumerate(self.factors) if factor <= limit), default=0)

    def block(self, level: int) -> Size:
        """The width and height in which to read a large area, block by block."""
        return 2048, 2048

    def close(self) -> None:  # noqa: B027
        """Let go of any files and decoded pixels."""


def on_glass(image: Image.Image, glass: str = "white") -> Image.Image:
    """Convert to RGB, with transparent areas in the colour `glass` and not black."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    ground = Image.new("RGB", image.size, glass)
    ground.paste(image, mask=image)
    return ground


def not_brightfield(name: str, cause: str = "is not in red, green and blue") -> SlideError:
    return SlideError(
        "not_brightfield", f"{name} {cause}, so it is not a brightfield slide. Leave it out."
    )
