"""`overview.png`: the slide, its factor map and its heatmap, side by side.

It is drawn as arrays and with Pillow, because a Matplotlib figure takes ten times as long.
"""

from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageColor, ImageDraw
from shapely.geometry.base import BaseGeometry

from pgcidl._atomic import write_bytes
from pgcidl._units import Geometry
from pgcidl.reporting import style
from pgcidl.reporting.panel_row import PANEL_PX, PanelRow
from pgcidl.reporting.tile_raster import picture_size, tile_raster
from pgcidl.runs.layout import OVERVIEW_FILE, THUMBNAIL_FILE
from pgcidl.runs.slide import SlideResult
from pgcidl.targets.base import Target

_TALLEST = 1.35  # a panel, in widths
_STEPS = 256  # of the colour bar


def write_overview(
    folder: Path,
    slide: SlideResult,
    target: Target,
    label: str,
    outline: BaseGeometry | None = None,
) -> None:
    """Draw the picture over the thumbnail in a slide's folder."""
    geometry = slide.map_geometry
    shape = geometry.height_px / geometry.width_px
    longest = round(PANEL_PX * min(max(shape, 1), _TALLEST))
    with Image.open(folder / THUMBNAIL_FILE, formats=["JPEG"]) as stored:
        size = picture_size(geometry, longest)
        thumbnail = stored.convert("RGB").resize(size, Image.Resampling.HAMMING)
    grey = thumbnail.convert("L").convert("RGB")
    numbers = tile_raster(geometry, slide.coords, longest)
    colours, limits = _heatmap_scale(slide)
    panels = {f"Slide, {slide.tiles:,} tiles": thumbnail}
    if (factors := slide.tile_factors) is not None:
        together = f" of {slide.models} models together" * (slide.models > 1)
        rgb = np.array([*map(ImageColor.getrgb, style.factor_colours(target))], np.uint8)
        panels[f"Factor map{together}"] = _tinted(grey, numbers, rgb[factors])
    panels["Heatmap"] = _tinted(grey, numbers, _coloured(slide.scores, colours, limits))
    has_outline = outline is not None and not outline.is_empty
    for panel in panels.values() if has_outline else ():
        _draw_outline(panel, outline, geometry)

    row = PanelRow(panels)
    row.write_title(_title(slide, target.spoken(label)))
    row.draw_scale_bar(geometry)
    if has_outline:
        row.draw_legend(0, {style.OUTLINE_LEGEND: style.OUTLINE_COLOUR}, first_line=2)
    if slide.factors:
        legends = _factor_legends(slide, target)
        row.draw_legend(1, dict(zip(legends, style.factor_colours(target), strict=True)))
    ramp = _coloured(np.linspace(*limits, _STEPS), colours, limits)
    bar = _tinted(Image.new("RGB", (_STEPS, 1), "silver"), np.arange(_STEPS)[None], ramp)
    row.draw_colour_bar(len(panels) - 1, bar, limits, slide.score_name)
    write_bytes(folder / OVERVIEW_FILE, row.png())


def _title(slide: SlideResult, label: str) -> str:
    answer = slide.answer.describe(", uncertain" * (len(slide.answer.could_be) > 1))
    whose = f", one of its patient's {len(slide.bag)} slides" if len(slide.bag) > 1 else ""
    return f"{slide.slide_id}{whose}: predicted {answer}" + (f", labelled {label}" if label else "")


def _factor_legends(slide: SlideResult, target: Target) -> list[str]:
    names = style.factor_legends(target)
    return [
        f"{name}: {factor.tiles / slide.tiles:.0%} of tiles, weight {factor.weight:.2f}"
        for name, factor in zip(names, (slide.factors or {}).values(), strict=True)
    ]


def _heatmap_scale(slide: SlideResult) -> tuple[str, tuple[float, float]]:
    """The name of the colour map, and the scores at its two ends."""
    # Clipping the extremes keeps one odd tile from washing out the rest.
    top = float(np.percentile(np.abs(slide.scores), 99)) or 1.0
    return ("PuOr_r", (-top, top)) if slide.scores_are_signed else ("viridis", (0.0, top))


def _coloured(values: ArrayLike, colours: str, limits: tuple[float, float]) -> NDArray[np.uint8]:
    shares = np.interp(np.asarray(values), limits, (0, 1))
    return matplotlib.colormaps[colours](shares, bytes=True)[..., :3]


def _tinted(grey: Image.Image, numbers: NDArray[np.integer], rgb: NDArray[np.uint8]) -> Image.Image:
    """Lay each tile's colour (N, 3) over the slide. `numbers` is from `tile_raster`."""
    rgba = np.zeros((len(rgb) + 1, 4), np.uint8)  # the last is for pixels without a tile
    rgba[:-1, :3], rgba[:-1, 3] = rgb, round(255 * style.MAP_OPACITY)
    tiles, panel = Image.fromarray(rgba.take(numbers, axis=0)), grey.copy()
    panel.paste(tiles, mask=tiles)
    return panel


def _draw_outline(panel: Image.Image, outline: BaseGeometry, geometry: Geometry) -> None:
    scale = np.divide(panel.size, (geometry.width_px, geometry.height_px))
    lines = [(ring * scale).ravel().tolist() for ring in style.outline_rings(outline)]
    for colour, width in (("black", 4), (style.OUTLINE_COLOUR, 2)):
        for line in lines:
            ImageDraw.Draw(panel).line(line, colour, width)
