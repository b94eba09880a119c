"""Decoding a TIFF's JPEG tiles directly, which is several times faster than through OpenSlide."""

import functools
from itertools import product

import numpy as np
import simplejpeg
import tifffile

from pgcidl.slides.pyramid import Pixels, Size

_CACHE_BYTES = 96 * 2**20  # some rows of the file's tiles, so that each is decoded once
_JPEG, _RGB = 7, 2
_START = b"\xff\xd8"
_STORED_AS_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


def read_bytes(page: tifffile.TiffPage, start: int, length: int) -> bytes:
    """Read from the page's file, which threads share."""
    with (file := page.parent.filehandle).lock:
        file.seek(start)
        return file.read(length)


class JpegTiles:
    """A fast reader of the JPEG tiles of one level. What it cannot read is left to OpenSlide."""

    def __init__(self, page: tifffile.TiffPage) -> None:
        self._page, self._piece = page, (page.tilewidth, page.tilelength)
        self._size = page.imagewidth, page.imagelength
        self._columns = -(-page.imagewidth // page.tilewidth)
        colours = _STORED_AS_RGB if page.photometric == _RGB else b""
        self._head = _START + colours + (page.jpegtables or b"")[2:-2]
        kept = max(4, _CACHE_BYTES // (3 * page.tilewidth * page.tilelength))
        self._decoded = functools.lru_cache(kept)(self._decode)

    @classmethod
    def of_level(cls, tiff: tifffile.TiffFile, size: Size) -> "JpegTiles | None":
        """The reader for the level of this size, or None unless that is one JPEG-tiled page."""
        shape = size[1], size[0], 3
        pages = [p for p in tiff.pages if isinstance(p, tifffile.TiffPage) and p.shape == shape]
        usable = len(pages) == 1 and pages[0].is_tiled and pages[0].compression == _JPEG
        return cls(pages[0]) if usable else None

    def first_tile(self) -> tuple[tuple[int, int], Size]:
        """The corner and size of the first tile that the file stores."""
        row, column = divmod(int(np.argmax(np.array(self._page.databytecounts) > 0)), self._columns)
        return (column * self._piece[0], row * self._piece[1]), self._piece

    def pixels(self, corner: tuple[int, int], size: Size) -> Pixels | None:
        """Read a region, white outside the level. None if a tile is absent or at all irregular."""
        (left, top), (across, down) = corner, self._piece
        right, bottom = min(left + size[0], self._size[0]), min(top + size[1], self._size[1])
        if not (0 <= left < right and 0 <= top < bottom):
            return None
        region = np.full((size[1], size[0], 3), 255, np.uint8)
        starts = range(top - top % down, bottom, down), range(left - left % across, right, across)
        for y, x in product(*starts):
            piece = self._decoded(y // down * self._columns + x // across)
            if piece is None:
                return None
            x0, x1 = max(x, left), min(x + across, right)
            y0, y1 = max(y, top), min(y + down, bottom)
            part = piece[y0 - y : y1 - y, x0 - x : x1 - x]
            region[y0 - top : y1 - top, x0 - left : x1 - left] = part
        return region

    def close(self) -> None:
        self._decoded.cache_clear()

    def _decode(self, index: int) -> Pixels | None:
        page = self._page
        try:
            stored = read_bytes(page, page.dataoffsets[index], page.databytecounts[index])
            if not stored.startswith(_START):
                return None
            # Unless it is strict, the decoder paints over damage and says nothing.
            content, piece = self._head + stored[2:], np.empty((*self._piece[::-1], 3), np.uint8)
            found = simplejpeg.decode_jpeg(content, buffer=piece, strict=True)
        except (ValueError, IndexError):
            return None
        return piece if found.shape == piece.shape else None
