"""Reading TIFFs that OpenSlide refuses or misreads: strips, sub-IFDs, OME and other codecs."""

import functools
import math
import re
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree
from PIL import Image

from pgcidl._images import check_size
from pgcidl.slides.formats.jpeg_tiles import read_bytes
from pgcidl.slides.pyramid import DamageError, Pyramid, Size, not_brightfield, on_glass

_CACHE_BYTES = 128 * 2**20
_RAW_STRIP_ROWS = 32
_GREY, _RGB, _PALETTE, _YCBCR = 1, 2, 3, 6
_JPEG = (6, 7, 33007, 34892)  # tifffile turns their YCbCr into RGB
_APERIO_YCBCR = 33003
_MICRONS_IN = {
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns", r"\u00b5m"), 1.0),
    **{"pm": 1e-6, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25400.0, "inch": 25400.0},
}
_TAG_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "um"}


def misleads_openslide(path: Path) -> bool:
    """Whether a tiled TIFF keeps levels, a scale or channels where OpenSlide does not look."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        return bool(page.is_ome or page.is_imagej or page.subifds or page.bitspersample != 8)


class TiffPyramid(Pyramid):
    """A TIFF or OME-TIFF, read through tifffile."""

    def __init__(self, path: Path) -> None:
        # With _multifile, an OME file's metadata could name other files to open.
        self._tiff = tiff = tifffile.TiffFile(path, _multifile=False)
        try:
            if tiff.ome_metadata:  # refuses entities, before tifffile would expand them
                ElementTree.fromstring(tiff.ome_metadata)
            tiff.filehandle.set_lock(True)
            self._levels = [_Level(path.name, pages) for pages in _pages_by_level(tiff)]
            self.stated_mpp = _stated_mpp(tiff, self._levels[0].page)
        except Exception:
            tiff.close()
            raise
        self.format = "ome-tiff" if tiff.is_ome else "tiff"
        self.sizes = [level.size for level in self._levels]
        # As OpenSlide computes them, so that both readers put a pixel in the same place.
        self.factors = [(self.sizes[0][0] / w + self.sizes[0][1] / h) / 2 for w, h in self.sizes]

    def region(self, level: int, corner: tuple[int, int], size: Size) -> Image.Image:
        image, source = Image.new("RGB", size, "white"), self._levels[level]
        (left, top), (width, height), (columns, rows) = corner, source.piece_size, source.grid
        across = range(max(0, left // width), min(columns, math.ceil((left + size[0]) / width)))
        down = range(max(0, top // height), min(rows, math.ceil((top + size[1]) / height)))
        for column, row in product(across, down):
            if (piece := source.piece(column, row)) is not None:
                image.paste(piece, (column * width - left, row * height - top))
        return image

    def block(self, level: int) -> Size:
        """Read wide strips whole, so that each is decoded once."""
        width, usual = self._levels[level].piece_size[0], super().block(level)
        return (width, max(1, math.prod(usual) // width)) if width > usual[0] else usual

    def close(self) -> None:
        for level in self._levels:
            level.piece.cache_clear()
        self._tiff.close()


def _stated_mpp(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> tuple[float, float] | None:
    """The full-size `page`'s µm/px across and down, from OME, Aperio, ImageJ or TIFF tags."""
    if tiff.ome_metadata and (found := _ome_mpp(tiff.ome_metadata, page)):
        return found
    if aperio := re.match(r"Aperio.*\| *MPP *= *(\d+(?:[.,]\d+)?)", page.description, re.DOTALL):
        mpp = float(aperio[1].replace(",", "."))
        return mpp, mpp
    unit = (tiff.imagej_metadata or {}).get("unit") or _TAG_UNITS.get(page.resolutionunit, "")
    microns = _MICRONS_IN.get(str(unit).lower())
    if not microns or "XResolution" not in page.tags or not all(page.resolution):
        return None
    across, down = page.resolution
    return microns / across, microns / down


def _ome_mpp(xml: str, page: tifffile.TiffPage) -> tuple[float, float] | None:
    size = str(page.imagewidth), str(page.imagelength)
    for pixels in ElementTree.fromstring(xml).iterfind(".//{*}Pixels"):
        if (pixels.get("SizeX"), pixels.get("SizeY")) == size:
            x, y = (
                float(pixels.get(f"PhysicalSize{axis}", 0))
                * _MICRONS_IN.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            return (x, y) if x and y else None
    return None


def _pages_by_level(tiff: tifffile.TiffFile) -> list[list[Any]]:
    """List the pages of each level of the largest image: one, or one for each RGB channel."""
    if not tiff.series:
        raise ValueError("it holds no image")
    series = max(tiff.series, key=lambda one: one.keyframe.imagewidth * one.keyframe.imagelength)
    planes = 3 if series.keyframe.samplesperpixel == 1 and series.sizes.get("channel") == 3 else 1
    if planes == 3 and series.axes.replace("Y", "").replace("X", "")[-1:] != "C":
        raise ValueError("its colour channels are not stored in turn")
    levels = [list(level.pages[:planes]) for level in series.levels]
    if any(page is None for pages in levels for page in pages):
        raise ValueError("its pixels are in other files")
    return levels


class _Level:
    """One pyramid level. `piece` decodes one of its tiles or strips, and caches the last few."""

    def __init__(self, name: str, pages: list[Any]) -> None:
        self.page = page = pages[0].keyframe
        self._pages, self.size = pages, (page.imagewidth, page.imagelength)
        _check_pixels(name, pages)
        # A whole image is often one uncompressed strip, of which any rows can be read.
        self._raw = page.is_final and not page.is_tiled and len(pages) == page.shaped[0] == 1
        rows = _RAW_STRIP_ROWS if self._raw else min(page.rowsperstrip, page.imagelength)
        piece = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, rows)
        check_size(name, piece)
        self.piece_size = piece
        self.grid = math.ceil(page.imagewidth / piece[0]), math.ceil(page.imagelength / piece[1])
        kept = max(1, _CACHE_BYTES // (4 * math.prod(self.piece_size)))
        self.piece = functools.lru_cache(kept)(self._decode)

    def _decode(self, column: int, row: int) -> Image.Image | None:
        """Decode one tile or strip. None where nothing was scanned."""
        try:
            samples = self._raw_rows(row) if self._raw else self._samples(column, row)
        # Each codec has an error of its own, and all derive from RuntimeError.
        except (RuntimeError, ValueError, IndexError) as error:
            raise DamageError(error) from error
        if samples is None:
            return None
        (width, height), (across, down) = self.size, self.piece_size
        return _as_rgb(samples[: height - row * down, : width - column * across], self.page)

    def _samples(self, column: int, row: int) -> Any:
        columns, rows = self.grid
        planes = []
        for page, plane in product(self._pages, range(self.page.shaped[0])):
            index = (plane * rows + row) * columns + column
            if not page.databytecounts[index]:
                return None
            data = read_bytes(page, page.dataoffsets[index], page.databytecounts[index])
            planes.append(self.page.decode(data, index, jpegtables=page.jpegtables)[0][0])
        return np.concatenate(planes, axis=2)

    def _raw_rows(self, strip: int) -> Any:
        page, first = self.page, strip * _RAW_STRIP_ROWS
        row_bytes = page.nbytes // page.imagelength
        rows = min(_RAW_STRIP_ROWS, page.imagelength - first)
        data = read_bytes(page, page.dataoffsets[0] + first * row_bytes, rows * row_bytes)
        kind = page.dtype.newbyteorder(page.parent.byteorder)
        return np.frombuffer(data, kind).reshape(rows, page.imagewidth, -1)


def _check_pixels(name: str, pages: list[Any]) -> None:
    """Refuse pages that are not 8- or 16-bit colour, cannot be decompressed, or are cut off."""
    page = pages[0].keyframe
    channels = len(pages) * page.samplesperpixel
    if channels not in (3, 4) and page.photometric != _PALETTE:
        raise not_brightfield(name)
    if page.photometric not in (_GREY, _RGB, _PALETTE, _YCBCR) or page.dtype not in ("u1", "u2"):
        raise ValueError("its pixels are not RGB of 8 or 16 bits")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise ValueError(f"it has the unknown compression {page.compression}")
    spans = (span for p in pages for span in zip(p.dataoffsets, p.databytecounts, strict=True))
    if max(map(sum, spans)) > page.parent.filehandle.size:
        raise ValueError("it ends before its pixels do")


def _as_rgb(samples: Any, page: tifffile.TiffPage) -> Image.Image:
    """Convert (H, W, C) palette, 16-bit, YCbCr or RGBA samples to 8-bit RGB."""
    if page.colormap is not None and page.photometric == _PALETTE:
        samples = page.colormap.T[samples[..., 0]]
    elif samples.itemsize == 2:
        samples = samples.astype(np.uint16) << (16 - page.bitspersample)
    pixels = samples if samples.itemsize == 1 else (samples >> 8).astype(np.uint8)
    is_ycbcr = page.photometric == _YCBCR and page.compression not in _JPEG
    if is_ycbcr or page.compression == _APERIO_YCBCR:
        height, width, _ = pixels.shape
        return Image.frombytes("YCbCr", (width, height), pixels[..., :3].tobytes()).convert("RGB")
    return on_glass(Image.fromarray(np.ascontiguousarray(pixels)))
