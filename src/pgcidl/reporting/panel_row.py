"""Pictures of one size in a row, with a title, headings and legends, as a PNG."""

import functools
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path

import imagecodecs
import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from pgcidl._units import Geometry
from pgcidl.reporting.style import scale_bar

# The layout and the sizes of text, in pixels.
PANEL_PX = 506
_GAP = 22
_ABOVE = 80
_BELOW = 92
_TEXT = 15
_HEADING = 18
_TITLE = 20
_LINE = 23
_SMALLEST_TEXT = 9
_SWATCH = 30, 12
_SWATCH_GAP = 12
_BAR = 354, 15
_WARNING_COLOUR = "#b2182b"
_FACE = "DejaVuSans"
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BITS = 8
_RGB = 2  # the colour type
_UP = 2  # the filter that stores each row as its difference from the one above


class PanelRow:
    """A white image with `panels` under their headings. Columns count from 0."""

    def __init__(self, panels: Mapping[str, Image.Image]) -> None:
        self._width, height = next(iter(panels.values())).size
        self._bottom = _ABOVE + height
        size = len(panels) * (PANEL_PX + _GAP) + _GAP, self._bottom + _BELOW
        self._image = Image.new("RGB", size, "white")
        self._draw = ImageDraw.Draw(self._image)
        for column, (heading, panel) in enumerate(panels.items()):
            self._image.paste(panel, (_middle(column) - self._width // 2, _ABOVE))
            self._write(heading, _middle(column), _ABOVE - 9, "ms", _HEADING)

    def write_title(self, text: str, warning: str) -> None:
        middle = self._image.width // 2
        room = self._image.width - _GAP
        bold = f"{_FACE}-Bold"
        self._write(text, middle, 24 if warning else 32, "ms", _TITLE, room, bold)
        if warning:
            self._write(warning, middle, 46, "ms", _TEXT, room, bold, _WARNING_COLOUR)

    def draw_scale_bar(self, geometry: Geometry) -> None:
        """Draw it under the first panel, if the slide's scale is known."""
        if bar := scale_bar(geometry):
            share, text = bar
            left = _middle(0) - self._width // 2
            right = left + max(0, round(share * self._width) - 1)
            top = self._bottom + 12
            self._draw.rectangle((left, top, right, top + 4), "black")
            self._write(text, left, top + 10, "la")

    def draw_legend(self, column: int, colours: Mapping[str, str], first_line: int = 0) -> None:
        """Write a line for each text, behind a swatch of its colour."""
        width, height = _SWATCH
        longest = max(_font(_FACE, _TEXT).getlength(text) for text in colours)
        left = _middle(column) - round(width + _SWATCH_GAP + longest) // 2
        for line, (text, colour) in enumerate(colours.items(), first_line):
            top = self._bottom + 14 + line * min(_LINE, 3 * _LINE // len(colours))
            self._draw.rectangle((left, top, left + width, top + height), colour, "grey")
            self._write(text, left + width + _SWATCH_GAP, top + height // 2, "lm")

    def draw_colour_bar(
        self,
        column: int,
        ramp: Image.Image,
        limits: tuple[float, float],
        name: str,
        threshold: float | None,
    ) -> None:
        """Draw the colours that run from one limit to the other, with ticks and a name."""
        width, height = _BAR
        low, high = limits
        left = _middle(column) - width // 2
        top = self._bottom + 14
        bottom = top + height
        self._image.paste(ramp.resize(_BAR), (left, top))
        self._draw.rectangle((left, top, left + width, bottom), outline="black")
        for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high):
            if low <= tick <= high:
                x = left + round(width * (tick - low) / (high - low))
                self._draw.line((x, bottom, x, bottom + 5), "black")
                self._write(f"{tick + 0:g}".replace("-", "−"), x, bottom + 7, "ma")
        if threshold is not None:
            x = left + round(width * (threshold - low) / (high - low))
            self._draw.polygon([(x - 6, top - 10), (x + 6, top - 10), (x, top)], "black")
            self._draw.line((x, top, x, bottom), "black", 2)
            name += "; ▼ is the answer's threshold"
        self._write(name, _middle(column), bottom + 7 + _LINE, "ma")

    def png(self) -> bytes:
        return png_bytes(np.asarray(self._image))

    def _write(
        self,
        text: str,
        x: int,
        y: int,
        anchor: str,
        size: int = _TEXT,
        room: int = PANEL_PX,
        face: str = _FACE,
        colour: str = "black",
    ) -> None:
        """Write one line at Pillow's `anchor`, in smaller letters if it is wider than `room`."""
        letters, left, top = _lettering(text, anchor, size, room, face)
        self._image.paste(colour, (x + left, y + top), letters)


@functools.lru_cache(maxsize=256)
def _lettering(
    text: str, anchor: str, size: int, room: int, face: str
) -> tuple[Image.Image, int, int]:
    """A line as a mask, and its corner's offset from the anchor. Most lines are on every slide."""
    text = " ".join(text.encode(errors="backslashreplace").decode().split())
    if not text.isascii():
        face, text = _legible(face, text)
    width = _font(face, size).getlength(text)
    if width > room:
        size = max(_SMALLEST_TEXT, int(size * room / width))
    font = _font(face, size)
    left, top, right, bottom = map(int, font.getbbox(text, anchor=anchor))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), text, "white", font, anchor)
    return mask, left, top


def _middle(column: int) -> int:
    return _GAP + column * (PANEL_PX + _GAP) + PANEL_PX // 2


def _legible(face: str, text: str) -> tuple[str, str]:
    """A font that has all the letters. Without one, those that are lacking become their codes."""
    codes = set(map(ord, text))
    if codes <= _letters(face):
        return face, text
    for path in _system_fonts():
        if codes <= _letters(path):
            return path, text
    return face, "".join(c if ord(c) in _letters(face) else f"[U+{ord(c):04X}]" for c in text)


@functools.cache
def _system_fonts() -> list[str]:
    return sorted(font_manager.findSystemFonts())


@functools.cache
def _letters(face: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(str(_path(face))).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()


def _path(face: str) -> Path:
    """One of the fonts that come with Matplotlib, so that all figures look alike; or any font's."""
    if Path(face).is_absolute():
        return Path(face)
    return Path(matplotlib.get_data_path(), "fonts", "ttf", f"{face}.ttf")


@functools.cache
def _font(face: str, size: int) -> ImageFont.FreeTypeFont:
    # As bytes, because forked processes would share an open file's position.
    with _path(face).open("rb") as file:
        return ImageFont.truetype(file, size)


def png_bytes(pixels: NDArray[np.uint8]) -> bytes:
    """Encode RGB pixels (H, W, 3) without loss.

    Pillow and libpng take two to ten times as long at their quickest settings: one tries every
    filter on each row, and the other has plain zlib.
    """
    height, width, _ = pixels.shape
    rows = pixels.reshape(height, -1)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBB3x", width, height, _BITS, _RGB)
    data = bytes(imagecodecs.zlibng_encode(filtered, level=1))  # type: ignore[arg-type]
    return b"".join([_SIGNATURE, _chunk(b"IHDR", header), _chunk(b"IDAT", data), _chunk(b"IEND")])


def _chunk(name: bytes, data: bytes = b"") -> bytes:
    checksum = zlib.crc32(data, zlib.crc32(name))
    return b"".join([len(data).to_bytes(4), name, data, checksum.to_bytes(4)])
