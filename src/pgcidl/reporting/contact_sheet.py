"""Many slides on one picture, each with its chosen tiles outlined."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from scipy import ndimage

from pgcidl._atomic import atomic_path
from pgcidl._console import log
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import CONTACT_SHEET_MARK, is_contact_sheet, some_of
from pgcidl.dataset.cohort import SlideInput
from pgcidl.fine.raster import tile_raster
from pgcidl.reporting.contours import draw_left_out
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tileset import REASONS

PANEL_PX = 380
_COLUMNS = 5
_PER_SHEET = 40
_GAP_PX = 12
_TEXT_PX = 14
_LINE_PX = 20
_OUTLINE = 0, 150, 60
_VEIL = 150, 150, 150
_VEIL_OPACITY = 0.35
_LEGEND = "Inside the green line: used. Greyed: left out. Orange: pen."


def contact_sheet_paths(first: Path, slides: int) -> list[Path]:
    """The pages' paths: `first`, then numbered ones. Only contact sheets may be replaced."""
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


def write_contact_sheets(paths: Sequence[Path], slides: Sequence[SlideInput]) -> None:
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", CONTACT_SHEET_MARK)
    for number, path in enumerate(paths):
        shown = slides[number * _PER_SHEET : (number + 1) * _PER_SHEET]
        with atomic_path(path) as partial:
            _sheet(shown).save(partial, "PNG", pnginfo=mark)
    log.info(f"The tiles are drawn in {some_of(map(str, paths), 3)}.")


def _sheet(slides: Sequence[SlideInput]) -> Image.Image:
    from matplotlib.font_manager import findfont

    font = ImageFont.truetype(findfont("DejaVu Sans"), _TEXT_PX)
    across = PANEL_PX + _GAP_PX
    down = PANEL_PX + 2 * _LINE_PX + _GAP_PX
    top = 2 * _LINE_PX
    columns = max(2, min(_COLUMNS, len(slides)))
    rows = math.ceil(len(slides) / _COLUMNS)
    sheet = Image.new("RGB", (columns * across + _GAP_PX, top + rows * down), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP_PX, _GAP_PX), _LEGEND, "black", font)
    thumbnail_of = cache(_thumbnail)  # a slide's regions share one
    for number, slide in enumerate(slides):
        x = _GAP_PX + number % _COLUMNS * across
        y = top + number // _COLUMNS * down
        name = slide.slide_id
        caption = slide.status if slide.error else f"{slide.facts.tiles:,} tiles"
        caption += "".join(
            f", {REASONS[n].lower()} {o.share:.0%}"
            for n, o in slide.left_out.items()
            if o.share >= 0.005
        )
        while font.getlength(name) > PANEL_PX:
            name = name[:-2] + "…"
        draw.text((x, y), name, "black", font)
        draw.text((x, y + _LINE_PX - 2), caption, "dimgrey", font)
        if picture := _picture(slide, thumbnail_of):
            sheet.paste(picture, (x, y + 2 * _LINE_PX))
    return sheet


def _thumbnail(path: Path) -> Image.Image:
    with SlideReader(path) as reader:
        return Image.fromarray(reader.thumbnail(PANEL_PX))


def _picture(slide: SlideInput, thumbnail_of: Callable[[Path], Image.Image]) -> Image.Image | None:
    """The slide with its chosen tiles outlined, if it has pixels that can be read."""
    path = slide.backdrop if slide.is_feature_file else slide.path
    if slide.is_tile_folder or not path:
        return None
    try:
        image = thumbnail_of(path)
    except SlideError:
        return None
    kept = np.zeros(image.size[::-1], bool)
    geometry = None
    if slide.tileset and (geometry := slide.tileset.geometry):
        kept = tile_raster(geometry, slide.tileset.coords, PANEL_PX) >= 0
    elif slide.features and (geometry := slide.features.header.geometry):
        kept = tile_raster(geometry, np.asarray(slide.features.read().coords), PANEL_PX) >= 0
    pixels = np.array(image.resize(kept.shape[::-1]))
    pixels[~kept] = (1 - _VEIL_OPACITY) * pixels[~kept] + _VEIL_OPACITY * np.array(_VEIL)
    pixels[kept & ~ndimage.binary_erosion(kept)] = _OUTLINE
    picture = Image.fromarray(pixels)
    if geometry:
        draw_left_out(picture, geometry, slide.left_out)
    return picture
