"""Regions of a slide at any scale, through OpenSlide."""

import math
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
import openslide
from numpy.typing import NDArray
from PIL import Image

from pgcidl._errors import SlideError
from pgcidl._names import UNSUPPORTED_SUFFIXES
from pgcidl._units import SlidePx

Pixels = NDArray[np.uint8]
Box = tuple[float, float, float, float]  # left, top, right, bottom, in level-0 pixels

_LEVEL_TOLERANCE = 1.02  # a level with factor 4.004 serves a request for 4
_BLOCK_PX = 2048
_CONVERT = "convert it to a tiled, pyramidal TIFF"


class SlideReader:
    """An open slide. Threads may share it. Every failure is a `SlideError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._slide = _open(path)
        self.width_px, self.height_px = map(SlidePx, self._slide.dimensions)
        self._factors = self._slide.level_downsamples
        properties = self._slide.properties
        self.vendor = properties[openslide.PROPERTY_NAME_VENDOR]
        self._glass = "#" + properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")
        self.bounds_origin = (
            int(properties.get(openslide.PROPERTY_NAME_BOUNDS_X, 0)),
            int(properties.get(openslide.PROPERTY_NAME_BOUNDS_Y, 0)),
        )
        x = properties.get(openslide.PROPERTY_NAME_MPP_X)
        y = properties.get(openslide.PROPERTY_NAME_MPP_Y)
        self.stated_mpp = (float(x), float(y)) if x and y else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._slide.close()

    def read(self, box: Box, size: tuple[int, int]) -> Pixels:
        """`box` resized to `size` (width, height), as (height, width, 3) RGB."""
        level = self._level_for((box[2] - box[0]) / size[0])
        factor = self._factors[level]
        left, top, right, bottom = (edge / factor for edge in box)
        # Start on one of the level's own pixels: OpenSlide blurs at positions between them.
        x, y = math.floor(left), math.floor(top)
        extent = math.ceil(right) - x, math.ceil(bottom) - y
        try:
            region = self._slide.read_region((round(x * factor), round(y * factor)), level, extent)
        except openslide.OpenSlideError as error:
            raise SlideError(
                "corrupt",
                f"{self.path.name} has damaged image data ({error}). Copy or export it again.",
            ) from error
        # Unscanned areas are transparent, and would turn black if simply converted.
        image = Image.new("RGB", extent, self._glass)
        image.paste(region, mask=region)
        inside = left - x, top - y, right - x, bottom - y
        return np.asarray(image.resize(size, Image.Resampling.BICUBIC, box=inside))

    def read_reduced(self, extent_px: tuple[int, int], size: tuple[int, int]) -> Pixels:
        """The area from (0, 0) to `extent_px` at `size`, read in blocks to bound the memory."""
        width, height = size
        scale_x, scale_y = extent_px[0] / width, extent_px[1] / height
        step = max(1, int(_BLOCK_PX * self._factors[self._level_for(scale_x)] / scale_x))
        image = np.empty((height, width, 3), np.uint8)
        for top, left in product(range(0, height, step), range(0, width, step)):
            right, bottom = min(left + step, width), min(top + step, height)
            box = left * scale_x, top * scale_y, right * scale_x, bottom * scale_y
            image[top:bottom, left:right] = self.read(box, (right - left, bottom - top))
        return image

    def thumbnail(self, longest_px: int) -> Pixels:
        extent = self.width_px, self.height_px
        shrink = max(1.0, max(extent) / longest_px)
        width, height = (max(1, round(side / shrink)) for side in extent)
        return self.read_reduced(extent, (width, height))

    def _level_for(self, reduction: float) -> int:
        limit = reduction * _LEVEL_TOLERANCE
        return max((i for i, factor in enumerate(self._factors) if factor <= limit), default=0)


def companion_folder(path: Path) -> Path | None:
    """The folder that holds a MIRAX slide's pixels."""
    return path.with_suffix("") if path.suffix.lower() == ".mrxs" else None


def _open(path: Path) -> openslide.OpenSlide:
    if path.name.lower().endswith(UNSUPPORTED_SUFFIXES):
        raise SlideError(
            "unsupported", f"{path.name}: pgcidl does not read {path.suffix} slides; {_CONVERT}."
        )
    if (folder := companion_folder(path)) and not folder.is_dir():
        raise SlideError(
            "unreadable",
            f"{path.name} needs its data folder, {folder.name}. Put the folder beside the file.",
        )
    try:
        # OpenSlide reports a missing or forbidden file as an unknown format.
        path.open("rb").close()
        return openslide.OpenSlide(path)
    except OSError as error:
        raise SlideError(
            "unreadable",
            f"{path.name} cannot be opened ({error.strerror}). Check its path and permissions.",
        ) from error
    except openslide.OpenSlideError as error:
        raise SlideError(
            "unreadable",
            f"{path.name} is cut off, damaged, or in a form that OpenSlide does not read "
            f"({error}). Copy it again, or {_CONVERT}.",
        ) from error
