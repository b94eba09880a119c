"""Reading a mask image, which spans its slide at any size."""

from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from pgcidl._errors import PgcidlError
from pgcidl._images import IMAGE_ERRORS, open_image

SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
_MAX_PIXELS = 100_000_000  # a pyramid's finest level of at most this size is taken
_SHAPE_TOLERANCE = 0.02


def open_mask(path: Path, width_px: int, height_px: int) -> Image.Image:
    """Decode the mask of a slide of this size."""
    try:
        if (image := _pyramid_level(path)) is None:
            with open_image(path) as image:
                image.load()
    except (*IMAGE_ERRORS, RuntimeError, MemoryError) as error:
        raise PgcidlError(
            f"The mask {path.name} cannot be read ({error}). Save it as PNG."
        ) from error
    misfit = abs(image.width * height_px / width_px - image.height)
    if misfit > 1 + height_px / width_px + _SHAPE_TOLERANCE * image.height:
        raise PgcidlError(
            f"The mask {path.name} has {image.width} × {image.height} pixels, not the shape of its "
            f"slide of {width_px} × {height_px}. Check that it is this slide's, and spans all of "
            "it."
        )
    return image


def _pyramid_level(path: Path) -> Image.Image | None:
    if path.suffix.lower() not in (".tif", ".tiff"):
        return None
    with tifffile.TiffFile(path) as tiff:
        levels = tiff.series[0].levels
        small = [level for level in levels if level.keyframe.size <= _MAX_PIXELS]
        if len(levels) == 1 or not small:
            return None
        page = small[0].keyframe
        values = page.asarray()
        return Image.fromarray(np.moveaxis(values, 0, -1) if page.axes == "SYX" else values)


def mask_values(path: Path, width_px: int, height_px: int) -> NDArray[np.integer]:
    """A mask's number at each of its pixels (H, W). With a palette, that is the index."""
    image = open_mask(path, width_px, height_px)
    values = np.asarray(image)
    if values.ndim == 2:
        return (values > 0).astype(np.uint8) if image.mode == "1" else values
    colours = values[..., : 3 if values.shape[2] > 2 else 1]
    if (colours != colours[..., :1]).any():
        raise PgcidlError(
            f"The mask {path.name} is in colours, which have no one number. Save it as grey "
            "values, or with a palette."
        )
    return colours[..., 0]
