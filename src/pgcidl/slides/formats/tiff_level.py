"""Decoding one pyramid level of a TIFF, a tile or strip at a time, into RGB bytes."""

import functools
import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from pgcidl._images import check_size
from pgcidl.slides.formats.arrays import as_bytes, depth_of
from pgcidl.slides.pyramid import DamageError, Pixels, not_brightfield, on_glass

_CACHE_BYTES = 128 * 2**20
_RAW_STRIP_ROWS = 32
_SAMPLED_PIECES = 8
_HEADER_BYTES = 4096
_COLOUR_SPACES = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR
# tifffile turns the YCbCr of these into RGB.
_JPEGS = COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY
_APERIO = COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB
_FRAMES = (0xC0, 0xC1, 0xC2)  # these four are the markers of a JPEG's segments
_JFIF = 0xE0
_ADOBE = 0xEE
_SCAN = 0xDA


@dataclass(frozen=True)
class Colours:
    """What the decoded samples mean. `correction` says where that differs from the file's tags."""

    depth: int = 8
    is_ycbcr: bool = False
    correction: str = ""


class TiffLevel:
    """One pyramid level. `piece` decodes one of its tiles or strips, and caches the last few."""

    def __init__(self, name: str, pages: list[Any]) -> None:
        _check_pixels(name, pages)
        self._pages = pages
        self.page = page = pages[0].keyframe
        width, height = self.size = page.imagewidth, page.imagelength
        # A whole image is often one uncompressed strip, of which any rows can be read.
        self._is_raw = page.is_final and not page.is_tiled and len(pages) == page.shaped[0] == 1
        rows = _RAW_STRIP_ROWS if self._is_raw else min(page.rowsperstrip, height)
        self.piece_size = (page.tilewidth, page.tilelength) if page.is_tiled else (width, rows)
        check_size(name, self.piece_size)
        self.grid = math.ceil(width / self.piece_size[0]), math.ceil(height / self.piece_size[1])
        kept = max(1, _CACHE_BYTES // (4 * math.prod(self.piece_size)))
        self.piece = functools.lru_cache(kept)(self._decode)
        self._jpeg_colours = misstated_jpeg(page)

    def colours(self) -> Colours:
        """Find what the samples mean, from their values wherever the tags cannot be trusted."""
        page = self.page
        if page.photometric == PHOTOMETRIC.PALETTE:
            return Colours()
        is_jpeg = page.compression in _JPEGS
        is_aperio = page.compression == COMPRESSION.APERIO_JP2000_YCBC
        has_tag = page.photometric == PHOTOMETRIC.YCBCR
        is_ycbcr = stated_ycbcr = is_aperio or (has_tag and not is_jpeg)
        # Aperio's compression number, and the tag of a JPEG in planes, are used for RGB too.
        is_doubtful = is_aperio or (has_tag and is_jpeg and page.shaped[0] > 1)
        depth = page.bitspersample
        sample: Any = self._sample() if is_doubtful or depth > 8 else ()
        if len(sample) and depth > 8:
            depth = depth_of(sample)
        if len(sample) and is_doubtful:
            is_ycbcr = _looks_like_ycbcr(as_bytes(sample, depth))
        corrections = []
        if depth != page.bitspersample:
            corrections.append(f"{depth} bits")
        if is_ycbcr != stated_ycbcr or self._jpeg_colours:
            corrections.append("other colours")
        if page.extrasamples[:1] in ((EXTRASAMPLE.UNSPECIFIED,), (EXTRASAMPLE.ASSOCALPHA,)):
            corrections.append("fourth sample")
        return Colours(depth, is_ycbcr, ", ".join(corrections))

    def _sample(self) -> Any:
        """The pixels (N, 3) of a few pieces from all over the level, as they are stored."""
        numbers = np.arange(math.prod(self.grid))
        if not self._is_raw:
            numbers = np.flatnonzero(self._pages[0].databytecounts[: len(numbers)])
        pixels = [np.empty((0, 3), self.page.dtype)]
        for number in numbers[:: 1 + len(numbers) // _SAMPLED_PIECES].tolist():
            row, column = divmod(number, self.grid[0])
            with suppress(DamageError):
                if (samples := self._stored(column, row)) is not None:
                    pixels.append(samples[::4, ::4, :3].reshape(-1, 3))
        return np.concatenate(pixels)

    def _decode(self, column: int, row: int, colours: Colours) -> Image.Image | None:
        """Decode one tile or strip. None where nothing was scanned."""
        samples = self._stored(column, row)
        return None if samples is None else _as_rgb(samples, self.page, colours)

    def _stored(self, column: int, row: int) -> Any:
        """The samples (H, W, C) of one tile or strip, without those beyond the level's edge."""
        try:
            samples = self._raw_rows(row) if self._is_raw else self._samples(column, row)
        except (RuntimeError, ValueError, IndexError) as error:  # a codec raises a RuntimeError
            raise DamageError(error) from error
        width = self.size[0] - column * self.piece_size[0]
        height = self.size[1] - row * self.piece_size[1]
        return None if samples is None else samples[:height, :width]

    def _samples(self, column: int, row: int) -> Any:
        columns, rows = self.grid
        planes = []
        for page, plane in product(self._pages, range(self.page.shaped[0])):
            index = (plane * rows + row) * columns + column
            if not page.databytecounts[index]:
                return None
            data = read_bytes(page, page.dataoffsets[index], page.databytecounts[index])
            if self._jpeg_colours:
                return imagecodecs.jpeg_decode(
                    data, tables=page.jpegtables, colorspace=self._jpeg_colours, outcolorspace="RGB"
                )
            if self.page.compression == COMPRESSION.JPEG and self.page.shaped[0] > 1:
                # tifffile refuses planes whose tags say that they are subsampled, though none is.
                planes.append(imagecodecs.jpeg_decode(data, tables=page.jpegtables)[..., None])
            else:
                planes.append(self.page.decode(data, index, jpegtables=page.jpegtables)[0][0])
        return np.concatenate(planes, axis=2)

    def _raw_rows(self, strip: int) -> Any:
        page = self.page
        first = strip * _RAW_STRIP_ROWS
        row_bytes = page.nbytes // page.imagelength
        rows = min(_RAW_STRIP_ROWS, page.imagelength - first)
        data = read_bytes(page, self._pages[0].dataoffsets[0] + first * row_bytes, rows * row_bytes)
        kind = page.dtype.newbyteorder(page.parent.byteorder)
        return np.frombuffer(data, kind).reshape(rows, page.imagewidth, -1)


def read_bytes(page: tifffile.TiffPage, start: int, length: int) -> bytes:
    """Read from the page's file, which threads share."""
    file = page.parent.filehandle
    with file.lock:
        file.seek(start)
        return file.read(length)


def first_stored(page: tifffile.TiffPage) -> int:
    """The index of the page's first tile or strip that has any data."""
    return int(np.argmax(np.array(page.databytecounts) > 0))


def misstated_jpeg(page: tifffile.TiffPage) -> str | None:
    """The colour space of the page's JPEG streams, if they state another than its tag does."""
    if page.compression != COMPRESSION.JPEG or page.samplesperpixel != 3:
        return None
    stated = _stated_colours(read_bytes(page, page.dataoffsets[first_stored(page)], _HEADER_BYTES))
    tagged = "RGB" if page.photometric == PHOTOMETRIC.RGB else "YCbCr"
    return stated if stated != tagged else None


def _stated_colours(jpeg: bytes) -> str | None:
    """The colour space, "RGB" or "YCbCr", that a JPEG of three channels states in its header."""
    segments = {}
    at = 2
    while at + 4 <= len(jpeg) and jpeg[at] == 0xFF and jpeg[at + 1] != _SCAN:
        end = at + 2 + int.from_bytes(jpeg[at + 2 : at + 4])
        segments[jpeg[at + 1]] = jpeg[at + 4 : end]
        at = end
    frame = next((segments[marker] for marker in _FRAMES if marker in segments), b"")
    if frame[5:6] != b"\x03":
        return None
    if segments.get(_ADOBE, b"").startswith(b"Adobe"):
        return "YCbCr" if any(segments[_ADOBE][11:12]) else "RGB"
    if frame[6::3] == b"RGB":
        return "RGB"
    is_subsampled = len(set(frame[7::3])) > 1
    return "YCbCr" if is_subsampled or segments.get(_JFIF, b"").startswith(b"JFIF") else None


def _looks_like_ycbcr(sample: Pixels) -> bool:
    """Whether the palest pixels (N, 3) are near 128 in two channels, as grey is in YCbCr."""
    palest = sample[sample[:, 0] >= np.percentile(sample[:, 0], 95)]
    return bool(np.abs(np.median(palest[:, 1:3], 0) - 128).max() < 25)


def _check_pixels(name: str, pages: list[Any]) -> None:
    """Refuse pages that are not 8- or 16-bit colour, cannot be decompressed, or are cut off."""
    page = pages[0].keyframe
    channels = len(pages) * page.samplesperpixel
    if channels not in (3, 4) and page.photometric != PHOTOMETRIC.PALETTE:
        raise not_brightfield(name)
    if page.photometric not in _COLOUR_SPACES or page.dtype not in ("u1", "u2"):
        raise ValueError("its pixels are not RGB of 8 or 16 bits")
    if page.imagedepth > 1:
        raise ValueError("its planes are stored as one volume")
    if page.is_subsampled and page.compression not in (*_JPEGS, *_APERIO):
        raise ValueError("its colours are subsampled outside JPEG")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise ValueError(f"it has the unknown compression {page.compression}")
    for stored in pages:
        spans = zip(stored.dataoffsets, stored.databytecounts, strict=True)
        if max(map(sum, spans)) > page.parent.filehandle.size:
            raise ValueError("it ends before its pixels do")


def _as_rgb(samples: Any, page: tifffile.TiffPage, colours: Colours) -> Image.Image:
    """Convert (H, W, C) palette, 16-bit, YCbCr or RGBA samples to 8-bit RGB."""
    if page.colormap is not None and page.photometric == PHOTOMETRIC.PALETTE:
        return Image.fromarray(as_bytes(page.colormap.T[samples[..., 0]], depth_of(page.colormap)))
    pixels = as_bytes(samples, colours.depth)
    height, width, channels = pixels.shape
    if colours.is_ycbcr:
        return Image.frombytes("YCbCr", (width, height), pixels[..., :3].tobytes()).convert("RGB")
    if channels == 4 and page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
        glass = 255 - pixels[..., 3:].astype(np.int16)
        pixels = (pixels[..., :3] + glass).clip(0, 255).astype(np.uint8)
    elif page.extrasamples[:1] == (EXTRASAMPLE.UNSPECIFIED,):
        pixels = pixels[..., :3]
    return on_glass(Image.fromarray(np.ascontiguousarray(pixels)))
