"""Many slides on one picture, each with its chosen tiles outlined."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from scipy import ndimage

from pgcidl._atomic import atomic_path
from pgcidl._errors import PgcidlError
from pgcidl._units import Geometry
from pgcidl.reporting.tile_raster import tile_raster

PANEL_PX = 380
_COLUMNS, _PER_SHEET = 5, 40
_GAP_PX, _TEXT_PX, _LINE_PX = 12, 14, 20
_OUTLINE, _VEIL, _VEIL_OPACITY = (0, 150, 60), (150, 150, 150), 0.35
_MARK = "pgcidl contact sheet"
_LEGEND = "Inside the green line: the tiles that are used. Greyed: left out."


@dataclass(frozen=True)
class Panel:
    name: str
    caption: str
    image: Image.Image | None = None
    geometry: Geometry | None = None
    coords: NDArray[np.int64] | None = None


def contact_sheet_paths(first: Path, slides: int) -> list[Path]:
    """`first`, and numbered ones beside it. Only earlier contact sheets may be replaced."""
    if first.suffix.lower() != ".png":
        raise PgcidlError(f"--preview writes a picture. Give it a name like {first.stem}.png.")
    later = range(2, math.ceil(slides / _PER_SHEET) + 1)
    paths = [first, *(first.with_stem(f"{first.stem}-{number}") for number in later)]
    for path in paths:
        if path.exists() and not is_contact_sheet(path):
            raise PgcidlError(
                f"{path} exists, and is no contact sheet. Give --preview another name."
            )
    return paths


def is_contact_sheet(path: Path) -> bool:
    if path.suffix.lower() != ".png" or not os.access(path, os.R_OK) or path.is_dir():
        return False
    with path.open("rb") as file:
        return _MARK.encode() in file.read(128)


def write_contact_sheets(paths: Sequence[Path], slides: int, panels: Iterator[Panel]) -> None:
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", _MARK)
    for number, path in enumerate(paths):
        count = min(_PER_SHEET, slides - number * _PER_SHEET)
        with atomic_path(path) as partial:
            _sheet(islice(panels, count), count).save(partial, "PNG", pnginfo=mark)


def _sheet(panels: Iterable[Panel], count: int) -> Image.Image:
    from matplotlib.font_manager import findfont

    font = ImageFont.truetype(findfont("DejaVu Sans"), _TEXT_PX)
    across, down, top = PANEL_PX + _GAP_PX, PANEL_PX + 2 * _LINE_PX + _GAP_PX, 2 * _LINE_PX
    columns, rows = max(2, min(_COLUMNS, count)), math.ceil(count / _COLUMNS)
    sheet = Image.new("RGB", (columns * across + _GAP_PX, top + rows * down), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP_PX, _GAP_PX), _LEGEND, "black", font)
    for number, panel in enumerate(panels):
        x, y = _GAP_PX + number % _COLUMNS * across, top + number // _COLUMNS * down
        name = panel.name
        while font.getlength(name) > PANEL_PX:
            name = name[:-2] + "…"
        draw.text((x, y), name, "black", font)
        draw.text((x, y + _LINE_PX - 2), panel.caption, "dimgrey", font)
        if panel.image:
            sheet.paste(_with_tiles(panel.image, panel), (x, y + 2 * _LINE_PX))
    return sheet


def _with_tiles(image: Image.Image, panel: Panel) -> Image.Image:
    kept = np.zeros(image.size[::-1], bool)
    if panel.geometry and panel.coords is not None:
        kept = tile_raster(panel.geometry, panel.coords, PANEL_PX) >= 0
    pixels = np.array(image.resize(kept.shape[::-1]))
    pixels[~kept] = (1 - _VEIL_OPACITY) * pixels[~kept] + _VEIL_OPACITY * np.array(_VEIL)
    pixels[kept & ~ndimage.binary_erosion(kept)] = _OUTLINE
    return Image.fromarray(pixels)
