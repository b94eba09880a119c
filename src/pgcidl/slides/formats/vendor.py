"""Reading scanners' formats (SVS, NDPI, MRXS and others) and tiled TIFF through OpenSlide."""

import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np
import openslide
import tifffile
from PIL import Image

from pgcidl.slides.formats.jpeg_tiles import JpegTiles
from pgcidl.slides.pyramid import DamageError, Pixels, Pyramid, Size, on_glass

_CACHE_BYTES = 64 * 2**20
_PLAIN_TIFF = ("aperio", "generic-tiff")  # whose tiles lie on one grid, with no overlap
_MAX_COLOUR_GAP = 2
_WITHOUT_BOUNDS = ("generic-tiff",)  # the OpenSlide in QuPath gives them none, whatever they lack


class VendorPyramid(Pyramid):
    """A slide read through OpenSlide, or directly where it has regular JPEG tiles.

    One failed read spoils an OpenSlide handle for good, so each read borrows one for itself.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._cache = path, openslide.OpenSlideCache(_CACHE_BYTES)
        self._idle: SimpleQueue[openslide.OpenSlide] = SimpleQueue()
        slide = self._borrow()
        self.sizes, self.factors = slide.level_dimensions, slide.level_downsamples
        properties = slide.properties
        self.format = properties["openslide.vendor"]
        self._glass = "#" + properties.get("openslide.background-color", "ffffff")
        left, top = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.bounds_origin = (0, 0) if self.format in _WITHOUT_BOUNDS else (left, top)
        self.icc_profile = slide.color_profile.tobytes() if slide.color_profile else None
        x, y = (properties.get(f"openslide.mpp-{axis}") for axis in "xy")
        self.stated_mpp = (float(x), float(y)) if x and y else None
        self._idle.put(slide)
        self._tiff: tifffile.TiffFile | None = None
        self._direct: dict[int, JpegTiles | None] = {}
        self._opening = threading.Lock()

    def region(self, level: int, corner: tuple[int, int], size: Size) -> Image.Image | Pixels:
        with self._opening:
            if level not in self._direct:
                self._direct[level] = self._jpeg_tiles(level)
        tiles = self._direct[level]
        pixels = tiles.pixels(corner, size) if tiles else None
        return self._read_openslide(level, corner, size) if pixels is None else pixels

    def _jpeg_tiles(self, level: int) -> JpegTiles | None:
        """A direct reader, if it gives OpenSlide's colours: files can misstate their encoding."""
        if self.format not in _PLAIN_TIFF:
            return None
        with suppress(ValueError, DamageError):
            if not self._tiff:
                self._tiff = tifffile.TiffFile(self._path, _multifile=False)
                self._tiff.filehandle.set_lock(True)
            with self._tiff.filehandle.lock:
                tiles = JpegTiles.of_level(self._tiff, self.sizes[level])
            if tiles and (ours := tiles.pixels(*(first := tiles.first_tile()))) is not None:
                theirs = np.asarray(self._read_openslide(level, *first))
                gap = (ours.mean(0) - theirs.mean(0)).mean(0)
                return tiles if np.abs(gap).max() <= _MAX_COLOUR_GAP else None
        return None

    def _read_openslide(self, level: int, corner: tuple[int, int], size: Size) -> Image.Image:
        x, y = (round(edge * self.factors[level]) for edge in corner)
        try:
            slide = self._borrow()
            region = slide.read_region((x, y), level, size)
        except openslide.OpenSlideError as error:
            raise DamageError(error) from error
        self._idle.put(slide)
        return on_glass(region, self._glass)

    def close(self) -> None:
        for tiles in filter(None, self._direct.values()):
            tiles.close()
        if self._tiff:
            self._tiff.close()
        while not self._idle.empty():
            self._idle.get().close()

    def _borrow(self) -> openslide.OpenSlide:
        try:
            return self._idle.get_nowait()
        except Empty:
            slide = openslide.OpenSlide(self._path)
            slide.set_cache(self._cache)
            return slide
