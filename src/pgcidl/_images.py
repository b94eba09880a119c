"""Opening plain images, under our own size limit."""

import threading
from pathlib import Path

from PIL import Image, ImageFile

from pgcidl._errors import SlideError

MAX_UNTILED_PIXELS = 500_000_000
CONVERT = "convert it to a tiled, pyramidal TIFF"
# What Pillow raises for a file that it cannot decode.
IMAGE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
_LIMIT_LOCK = threading.Lock()  # Pillow's limit is a global


def check_size(name: str, size: tuple[int, int]) -> None:
    """Refuse an image, strip or tile that is too large to decode in one piece."""
    if size[0] * size[1] > MAX_UNTILED_PIXELS:
        raise SlideError(
            "too_large",
            f"{name} stores {size[0]} × {size[1]} pixels in one piece, and the limit is "
            f"{MAX_UNTILED_PIXELS:,}. To use it, {CONVERT}.",
        )


def open_image(path: Path) -> ImageFile.ImageFile:
    """Open an image without decoding it, under our size limit in place of Pillow's lower one."""
    with _LIMIT_LOCK:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            image = Image.open(path, formats=_FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    try:
        check_size(path.name, image.size)
    except Exception:
        image.close()
        raise
    return image
