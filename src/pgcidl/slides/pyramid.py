"""What a slide format must offer: rectangles of its stored levels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pgcidl._errors import SlideError

Pixels = NDArray[np.uint8]
Mask = NDArray[np.bool_]
Size = tuple[int, int]  # width, height

MAX_UNTILED_PIXELS = 500_000_000
BLOCK_PX = 2048
CONVERT = "convert it to a tiled, pyramidal TIFF"


class DamageError(Exception):
    """Some pixels cannot be decoded. The rest of the slide still can."""


class Pyramid(ABC):
    """An open file, which threads may share. `sizes` are the levels', the finest first."""

    format: str
    sizes: Sequence[Size]
    factors: Sequence[float]
    stated_mpp: tuple[float, float] | None = None
    bounds_origin: tuple[int, int] = (0, 0)

    @abstractmethod
    def region(self, level: int, corner: tuple[int, int], size: Size) -> Image.Image:
        """RGB, in the level's own pixels. What was not scanned, or lies outside, is glass."""

    def pixels(self, level: int, corner: tuple[int, int], size: Size) -> Pixels:
        """The same as an array, for formats that can spare the detour."""
        return np.asarray(self.region(level, corner, size))

    def block(self, level: int) -> Size:
        """How much to read at once of a large area."""
        return BLOCK_PX, BLOCK_PX

    @abstractmethod
    def close(self) -> None: ...


def factors_of(sizes: Sequence[Size]) -> list[float]:
    """As OpenSlide has them, so that both readers put a pixel in the same place."""
    return [(sizes[0][0] / width + sizes[0][1] / height) / 2 for width, height in sizes]


def on_glass(image: Image.Image, glass: str = "white") -> Image.Image:
    """RGB. Transparent areas would turn black if simply converted."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    ground = Image.new("RGB", image.size, glass)
    ground.paste(image, mask=image)
    return ground


def check_untiled(name: str, size: Size) -> None:
    if size[0] * size[1] > MAX_UNTILED_PIXELS:
        raise SlideError(
            "too_large",
            f"{name} stores {size[0]} × {size[1]} pixels in one piece, and the limit is "
            f"{MAX_UNTILED_PIXELS:,}. To use it, {CONVERT}.",
        )


def unreadable(name: str, cause: object) -> SlideError:
    return SlideError(
        "unreadable",
        f"{name} is cut off, damaged, or not a slide ({cause}). Copy it again, or {CONVERT}.",
    )


def not_brightfield(name: str, cause: str) -> SlideError:
    return SlideError(
        "not_brightfield", f"{name} {cause}, so it is not a brightfield slide. Leave it out."
    )
