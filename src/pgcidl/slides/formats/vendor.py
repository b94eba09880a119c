"""Reading scanners' formats (SVS, NDPI, MRXS and others) and tiled TIFF through OpenSlide."""

import functools
import math
import threading
from contextlib import suppress
from itertools import product
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np
import openslide
import simplejpeg
import tifffile
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

from pgcidl.slides.formats.tiff_level import first_stored, read_bytes
from pgcidl.slides.pyramid import DamageError, Pixels, Point, Pyramid, Size, on_glass

_OPENSLIDE_CACHE_BYTES = 64 * 2**20
_JPEG_CACHE_BYTES = 96 * 2**20  # some rows of the file's tiles, so that each is decoded once
_PLAIN_TIFF = ("aperio", "generic-tiff")  # whose tiles lie on one grid, with no overlap
_MAX_COLOUR_GAP = 2
_WITHOUT_BOUNDS = ("generic-tiff",)  # the OpenSlide in QuPath gives them none, whatever they lack
_JPEG_START = b"\xff\xd8"
_STORED_AS_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


class VendorPyramid(Pyramid):
    """A slide read through OpenSlide, or directly where it has regular JPEG tiles.

    One failed read spoils an OpenSlide handle for good, so each read borrows one for itself.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cache = openslide.OpenSlideCache(_OPENSLIDE_CACHE_BYTES)
        self._idle: SimpleQueue[openslide.OpenSlide] = SimpleQueue()
        slide = self._borrow()
        super().__init__(slide.level_dimensions, slide.level_downsamples)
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
        self._direct: dict[int, _JpegTiles | None] = {}
        self._opening = threading.Lock()

    def region(self, level: int, corner: Point, size: Size) -> Image.Image | Pixels:
        with self._opening:
            if self.format in _PLAIN_TIFF and level not in self._direct:
                self._direct[level] = None
                with suppress(ValueError, DamageError):
                    self._direct[level] = self._jpeg_tiles(level)
            tiles = self._direct.get(level)
        pixels = tiles.pixels(corner, size) if tiles else None
        return self._read_openslide(level, corner, size) if pixels is None else pixels

    def _jpeg_tiles(self, level: int) -> "_JpegTiles | None":
        """A direct reader, if it gives OpenSlide's colours: files can misstate their encoding."""
        if not self._tiff:
            self._tiff = tifffile.TiffFile(self._path, _multifile=False)
            self._tiff.filehandle.set_lock(True)
        width, height = self.sizes[level]
        with self._tiff.filehandle.lock:
            pages = [page for page in self._tiff.pages if isinstance(page, tifffile.TiffPage)]
        pages = [page for page in pages if page.shape == (height, width, 3)]
        if len(pages) != 1 or not pages[0].is_tiled or pages[0].compression != COMPRESSION.JPEG:
            return None
        tiles = _JpegTiles(pages[0])
        corner, size = tiles.first_tile()
        ours = tiles.pixels(corner, size)
        if ours is None:
            return None
        theirs = np.asarray(self._read_openslide(level, corner, size))
        gap = (ours.mean(0) - theirs.mean(0)).mean(0)
        return tiles if np.abs(gap).max() <= _MAX_COLOUR_GAP else None

    def _read_openslide(self, level: int, corner: Point, size: Size) -> Image.Image:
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
            tiles.decoded.cache_clear()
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


class _JpegTiles:
    """One level's JPEG tiles, decoded directly, which is several times faster than OpenSlide."""

    def __init__(self, page: tifffile.TiffPage) -> None:
        self._page = page
        self._columns = math.ceil(page.imagewidth / page.tilewidth)
        colours = _STORED_AS_RGB if page.photometric == PHOTOMETRIC.RGB else b""
        self._head = _JPEG_START + colours + (page.jpegtables or b"")[2:-2]
        kept = max(4, _JPEG_CACHE_BYTES // (3 * page.tilewidth * page.tilelength))
        self.decoded = functools.lru_cache(kept)(self._decode)

    def first_tile(self) -> tuple[Point, Size]:
        """The corner and size of the first tile that the file stores."""
        row, column = divmod(first_stored(self._page), self._columns)
        across, down = self._page.tilewidth, self._page.tilelength
        return (column * across, row * down), (across, down)

    def pixels(self, corner: Point, size: Size) -> Pixels | None:
        """Read a region, white outside the level. None if a tile is absent or at all irregular."""
        left, top = corner
        right = min(left + size[0], self._page.imagewidth)
        bottom = min(top + size[1], self._page.imagelength)
        if not (0 <= left < right and 0 <= top < bottom):
            return None
        across, down = self._page.tilewidth, self._page.tilelength
        region = np.full((size[1], size[0], 3), 255, np.uint8)
        tops = range(top - top % down, bottom, down)
        for y, x in product(tops, range(left - left % across, right, across)):
            piece = self.decoded(y // down * self._columns + x // across)
            if piece is None:
                return None
            x0, x1 = max(x, left), min(x + across, right)
            y0, y1 = max(y, top), min(y + down, bottom)
            part = piece[y0 - y : y1 - y, x0 - x : x1 - x]
            region[y0 - top : y1 - top, x0 - left : x1 - left] = part
        return region

    def _decode(self, index: int) -> Pixels | None:
        page = self._page
        piece = np.empty((page.tilelength, page.tilewidth, 3), np.uint8)
        try:
            stored = read_bytes(page, page.dataoffsets[index], page.databytecounts[index])
            if not stored.startswith(_JPEG_START):
                return None
            # Unless it is strict, the decoder paints over damage and says nothing.
            found = simplejpeg.decode_jpeg(self._head + stored[2:], buffer=piece, strict=True)
        except (ValueError, IndexError):
            return None
        return piece if found.shape == piece.shape else None
