"""The scanners' own formats, and plain tiled TIFF, through OpenSlide."""

from pathlib import Path
from queue import Empty, SimpleQueue

import openslide
from PIL import Image

from pgcidl.slides.pyramid import DamageError, Pyramid, Size, on_glass

_CACHE_BYTES = 32 * 2**20


class VendorPyramid(Pyramid):
    """One failed read spoils a handle for good, so each read borrows one that no other uses."""

    def __init__(self, path: Path) -> None:
        self._path, self._cache = path, openslide.OpenSlideCache(_CACHE_BYTES)
        self._idle: SimpleQueue[openslide.OpenSlide] = SimpleQueue()
        slide = self._borrow()
        self.sizes, self.factors = slide.level_dimensions, slide.level_downsamples
        properties = slide.properties
        self.format = properties[openslide.PROPERTY_NAME_VENDOR]
        self._glass = "#" + properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")
        self.bounds_origin = (
            int(properties.get(openslide.PROPERTY_NAME_BOUNDS_X, 0)),
            int(properties.get(openslide.PROPERTY_NAME_BOUNDS_Y, 0)),
        )
        x = properties.get(openslide.PROPERTY_NAME_MPP_X)
        y = properties.get(openslide.PROPERTY_NAME_MPP_Y)
        self.stated_mpp = (float(x), float(y)) if x and y else None
        self._idle.put(slide)

    def region(self, level: int, corner: tuple[int, int], size: Size) -> Image.Image:
        x, y = (round(edge * self.factors[level]) for edge in corner)
        try:
            slide = self._borrow()
            region = slide.read_region((x, y), level, size)
        except openslide.OpenSlideError as error:
            raise DamageError(error) from error
        self._idle.put(slide)
        return on_glass(region, self._glass)

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def _borrow(self) -> openslide.OpenSlide:
        try:
            return self._idle.get_nowait()
        except Empty:
            slide = openslide.OpenSlide(self._path)
            slide.set_cache(self._cache)
            return slide
