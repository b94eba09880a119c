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
    def region(self, level: int, corner: tuple[int, int], size: Size) -> Image.Image | Pixels:
        """Read a rectangle, given in the level's own pixels. Unscanned or outside areas are glass.

        Returns RGB as an image or an array, whichever the format has at hand, to spare a copy.
        """

    def block(self, level: int) -> Size:
        """How much to read at once of a large area."""
        return 2048, 2048

    @abstractmethod
    def close(self) -> None: ...


def on_glass(image: Image.Image, glass: str = "white") -> Image.Image:
    """RGB. Transparent areas would turn black if simply converted."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    ground = Image.new("RGB", image.size, glass)
    ground.paste(image, mask=image)
    return ground


def check_size(name: str, size: Size) -> None:
    if size[0] * size[1] > MAX_UNTILED_PIXELS:
        raise SlideError(
            "too_large",
            f"{name} stores {size[0]} × {size[1]} pixels in one piece, and the limit is "
            f"{MAX_UNTILED_PIXELS:,}. To use it, {CONVERT}.",
        )


def not_brightfield(name: str, cause: str = "is not in red, green and blue") -> SlideError:
    return SlideError(
        "not_brightfield", f"{name} {cause}, so it is not a brightfield slide. Leave it out."
    )
