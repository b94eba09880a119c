"""Decoding one level of a TIFF, a tile or strip at a time, into RGB bytes."""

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

from pgcidl._images import check_size
from pgcidl.slides.formats.colours import as_bytes, depth_of, is_ycbcr, jpeg_colours
from pgcidl.slides.formats.jpeg_tiles import read_bytes
from pgcidl.slides.pyramid import DamageError, not_brightfield, on_glass

_CACHE_BYTES = 128 * 2**20
_RAW_STRIP_ROWS, _SAMPLED_PIECES, _HEADER_BYTES = 32, 8, 4096
_GREY, RGB, _PALETTE, YCBCR = 1, 2, 3, 6
JPEG = 7
_JPEGS = (6, JPEG, 33007, 34892)  # tifffile turns their YCbCr into RGB
_APERIO_YCBCR = 33003
_UNSPECIFIED, _PREMULTIPLIED = 0, 1  # what a fourth sample is
_DECODING_ERRORS = RuntimeError, ValueError, IndexError  # each codec's own is a RuntimeError


@dataclass(frozen=True)
class Colours:
    """What the decoded samples mean. `correction` says where that differs from the file's tags."""

    depth: int = 8
    is_ycbcr: bool = False
    correction: str = ""


def misstated_jpeg(page: tifffile.TiffPage) -> str | None:
    """The colour space of the page's JPEG streams, if they state another than its tag does."""
    if page.compression != JPEG or page.samplesperpixel != 3:
        return None
    first = int(np.argmax(np.array(page.databytecounts) > 0))
    stated = jpeg_colours(read_bytes(page, page.dataoffsets[first], _HEADER_BYTES))
    return stated if stated != ("RGB" if page.photometric == RGB else "YCbCr") else None


class Level:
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
        self._colours, self._jpeg = Colours(), misstated_jpeg(page)

    def colours(self) -> Colours:
        """Find what the samples mean, from their values wherever the tags cannot be trusted."""
        page = self.page
        if page.photometric == _PALETTE:
            return Colours()
        is_jpeg, is_aperio = page.compression in _JPEGS, page.compression == _APERIO_YCBCR
        tagged = (page.photometric == YCBCR and not is_jpeg) or is_aperio
        # Aperio's compression number, and the tag of a JPEG in planes, are used for RGB too.
        is_doubtful = is_aperio or (page.photometric == YCBCR and is_jpeg and page.shaped[0] > 1)
        depth, found = page.bitspersample, tagged
        if (is_doubtful or depth > 8) and len(sample := self._sample()):
            depth = depth_of(sample) if depth > 8 else depth
            found = is_ycbcr(as_bytes(sample, depth)) if is_doubtful else tagged
        changes = {
            f"{depth} bits": depth != page.bitspersample,
            "other colours": found != tagged or self._jpeg,
            "fourth sample": page.extrasamples[:1] in ((_UNSPECIFIED,), (_PREMULTIPLIED,)),
        }
        return Colours(depth, found, ", ".join(name for name, is_so in changes.items() if is_so))

    def use(self, colours: Colours) -> None:
        self._colours = colours

    def _sample(self) -> Any:
        """The pixels (N, 3) of a few pieces from all over the level, as they are stored."""
        count, pixels = math.prod(self.grid), [np.empty((0, 3), self.page.dtype)]
        stored = (
            np.arange(count) if self._raw else np.flatnonzero(self._pages[0].databytecounts[:count])
        )
        for number in stored[:: 1 + len(stored) // _SAMPLED_PIECES].tolist():
            with suppress(DamageError):
                if (samples := self._stored(*divmod(number, self.grid[0])[::-1])) is not None:
                    pixels.append(samples[::4, ::4, :3].reshape(-1, 3))
        return np.concatenate(pixels)

    def _decode(self, column: int, row: int) -> Image.Image | None:
        """Decode one tile or strip. None where nothing was scanned."""
        samples = self._stored(column, row)
        return None if samples is None else _as_rgb(samples, self.page, self._colours)

    def _stored(self, column: int, row: int) -> Any:
        try:
            samples = self._raw_rows(row) if self._raw else self._samples(column, row)
        except _DECODING_ERRORS as error:
            raise DamageError(error) from error
        if samples is None:
            return None
        (width, height), (across, down) = self.size, self.piece_size
        return samples[: height - row * down, : width - column * across]

    def _samples(self, column: int, row: int) -> Any:
        columns, rows = self.grid
        planes = []
        for page, plane in product(self._pages, range(self.page.shaped[0])):
            index = (plane * rows + row) * columns + column
            if not page.databytecounts[index]:
                return None
            data = read_bytes(page, page.dataoffsets[index], page.databytecounts[index])
            if self._jpeg:
                return imagecodecs.jpeg_decode(
                    data, tables=page.jpegtables, colorspace=self._jpeg, outcolorspace="RGB"
                )
            if self.page.compression == JPEG and self.page.shaped[0] > 1:
                # tifffile refuses planes whose tags say that they are subsampled, though none is.
                planes.append(imagecodecs.jpeg_decode(data, tables=page.jpegtables)[..., None])
            else:
                planes.append(self.page.decode(data, index, jpegtables=page.jpegtables)[0][0])
        return np.concatenate(planes, axis=2)

    def _raw_rows(self, strip: int) -> Any:
        page, first = self.page, strip * _RAW_STRIP_ROWS
        row_bytes = page.nbytes // page.imagelength
        rows = min(_RAW_STRIP_ROWS, page.imagelength - first)
        data = read_bytes(page, self._pages[0].dataoffsets[0] + first * row_bytes, rows * row_bytes)
        kind = page.dtype.newbyteorder(page.parent.byteorder)
        return np.frombuffer(data, kind).reshape(rows, page.imagewidth, -1)


def _check_pixels(name: str, pages: list[Any]) -> None:
    """Refuse pages that are not 8- or 16-bit colour, cannot be decompressed, or are cut off."""
    page = pages[0].keyframe
    channels = len(pages) * page.samplesperpixel
    if channels not in (3, 4) and page.photometric != _PALETTE:
        raise not_brightfield(name)
    if page.photometric not in (_GREY, RGB, _PALETTE, YCBCR) or page.dtype not in ("u1", "u2"):
        raise ValueError("its pixels are not RGB of 8 or 16 bits")
    if page.imagedepth > 1:
        raise ValueError("its planes are stored as one volume")
    if page.is_subsampled and page.compression not in (*_JPEGS, _APERIO_YCBCR, 33005):
        raise ValueError("its colours are subsampled outside JPEG")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise ValueError(f"it has the unknown compression {page.compression}")
    spans = (span for p in pages for span in zip(p.dataoffsets, p.databytecounts, strict=True))
    if max(map(sum, spans)) > page.parent.filehandle.size:
        raise ValueError("it ends before its pixels do")


def _as_rgb(samples: Any, page: tifffile.TiffPage, colours: Colours) -> Image.Image:
    """Convert (H, W, C) palette, 16-bit, YCbCr or RGBA samples to 8-bit RGB."""
    if page.colormap is not None and page.photometric == _PALETTE:
        return Image.fromarray(as_bytes(page.colormap.T[samples[..., 0]], depth_of(page.colormap)))
    pixels, fourth = as_bytes(samples, colours.depth), page.extrasamples[:1]
    if colours.is_ycbcr:
        height, width, _ = pixels.shape
        return Image.frombytes("YCbCr", (width, height), pixels[..., :3].tobytes()).convert("RGB")
    if pixels.shape[2] == 4 and fourth == (_PREMULTIPLIED,):
        pixels = (
            (pixels[..., :3] + (255 - pixels[..., 3:].astype(np.int16))).clip(0, 255).astype("u1")
        )
    elif fourth == (_UNSPECIFIED,):
        pixels = pixels[..., :3]
    return on_glass(Image.fromarray(np.ascontiguousarray(pixels)))
