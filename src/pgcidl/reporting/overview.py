"""`overview.png`: the slide, its factor map and its heatmap, side by side.

It is drawn as arrays and with Pillow, because a Matplotlib figure takes ten times as long.
"""

import functools
from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from shapely.affinity import translate
from shapely.geometry.base import BaseGeometry

from pgcidl._atomic import write_bytes
from pgcidl.fine.map import OTHER, Labels
from pgcidl.fine.raster import picture_size, tile_raster
from pgcidl.reporting import style
from pgcidl.reporting.contours import contoured, draw_left_out, draw_outline
from pgcidl.reporting.panel_row import PANEL_PX, PanelRow
from pgcidl.reporting.story import grave_warning
from pgcidl.results.slide import SlideResult
from pgcidl.runs.layout import OVERVIEW_FILE, THUMBNAIL_FILE, WINDOW_FILE
from pgcidl.targets.base import Target

_TALLEST = 1.35  # a panel, in widths
_ROOM = 1.25  # a scale reaches at least this far beyond the threshold
_STEPS = 256  # of the colour bar


def write_overview(
    folder: Path,
    slide: SlideResult,
    target: Target,
    label: str,
    outline: BaseGeometry | None = None,
) -> None:
    """Draw the picture over the thumbnail in a slide's folder."""
    path, outline = as_pictured(folder, slide, outline)
    with Image.open(path, formats=["JPEG"]) as stored:
        png = overview_png(stored, slide.cropped(), target, label, outline)
    write_bytes(folder / OVERVIEW_FILE, png)


def as_pictured(
    folder: Path, slide: SlideResult, outline: BaseGeometry | None
) -> tuple[Path, BaseGeometry | None]:
    """The picture to draw `slide.cropped()` over, and an outline in its place on that."""
    if not slide.region:
        return folder / THUMBNAIL_FILE, outline
    left, top, _, _ = slide.region.window(slide.map_geometry)
    return folder / WINDOW_FILE, outline and translate(outline, -left, -top)


def overview_png(
    picture: Image.Image,
    slide: SlideResult,
    target: Target,
    label: str,
    outline: BaseGeometry | None = None,
) -> bytes:
    geometry = slide.map_geometry
    shape = geometry.height_px / geometry.width_px
    longest = round(PANEL_PX * min(max(shape, 1), _TALLEST))
    size = picture_size(geometry, longest)
    thumbnail = picture.resize(size, Image.Resampling.HAMMING).convert("RGB")
    labels, scores = _rasters(slide, size)
    colours, limits = heatmap_scale(slide)
    panels = {f"{'Region' if slide.region else 'Slide'}, {slide.tiles:,} tiles": thumbnail}
    if slide.factors:
        together = f" of {slide.models} models together" if slide.models > 1 else ""
        title = f"{'Fine map' if slide.fine else 'Map'}{together}"
        is_unsure = slide.answer.is_unsure
        title += ", hatched: the answer is unsure" if is_unsure else ""
        panels[title] = contoured(thumbnail, labels, style.factor_colours(target), is_unsure)
    panels["Heatmap"] = _tinted(thumbnail, _steps(scores, limits), colours, labels > 0)
    legends = draw_left_out(thumbnail, geometry, slide.left_out)
    unmapped = round(100 * np.mean(labels == 0))
    if slide.fine and unmapped:
        legends[f"Glass or left out: {unmapped}% of the image, not mapped"] = "white"
    has_outline = outline is not None and not outline.is_empty
    if has_outline:
        scale = np.divide(size, (geometry.width_px, geometry.height_px))
        rings = [ring * scale for ring in style.outline_rings(outline)]
        draw_outline(list(panels.values()), rings, style.OUTLINE_COLOUR)
        legends[style.OUTLINE_LEGEND] = style.OUTLINE_COLOUR

    row = PanelRow(panels)
    row.write_title(_title(slide, target.labels.display_label(label)), grave_warning(slide.notices))
    row.draw_scale_bar(geometry)
    if legends:
        row.draw_legend(0, legends, first_line=max(0, 3 - len(legends)))
    if slide.factors:
        row.draw_legend(1, _factor_legends(slide, target))
    ramp = np.arange(_STEPS, dtype=np.uint8)[None]
    bar = _tinted(Image.new("RGB", (_STEPS, 1), "silver"), ramp, colours, np.ones_like(ramp, bool))
    name = slide.fine_score_name or slide.score_name
    row.draw_colour_bar(len(panels) - 1, bar, limits, name, slide.score_threshold)
    return row.png()


def _title(slide: SlideResult, label: str) -> str:
    answer = slide.answer.describe(", uncertain" if len(slide.answer.could_be) > 1 else "")
    whose = f", one of its patient's {len(slide.bag)} slides" if len(slide.bag) > 1 else ""
    return f"{slide.slide_id}{whose}: predicted {answer}" + (f", labelled {label}" if label else "")


def _rasters(slide: SlideResult, size: tuple[int, int]) -> tuple[Labels, NDArray[np.floating]]:
    """The map's factors, as in a fine map, and its scores, in a picture of the whole slide."""
    geometry = slide.map_geometry
    if slide.fine and slide.fine_px:
        box = (
            0,
            0,
            geometry.width_px / slide.fine_px - 1e-6,
            geometry.height_px / slide.fine_px - 1e-6,
        )
        labels = Image.fromarray(slide.fine.factors).resize(size, Image.Resampling.NEAREST, box)
        scores = Image.fromarray(slide.fine.scores).resize(size, Image.Resampling.BILINEAR, box)
        return np.asarray(labels), np.asarray(scores)
    numbers = tile_raster(geometry, slide.coords, max(size))
    factors = slide.tile_factors
    by_tile = np.full(slide.tiles, OTHER) if factors is None else factors + 1
    by_tile = np.append(by_tile, 0).astype(np.uint8)
    return by_tile.take(numbers), slide.scores.astype(np.float32).take(numbers)


def _factor_legends(slide: SlideResult, target: Target) -> dict[str, str]:
    """The text and colour of each factor that is on the map."""
    factors = list((slide.factors or {}).values())
    amounts = slide.measurements.amounts if slide.measurements else [f.tiles for f in factors]
    entries = zip(
        style.factor_legends(target), style.factor_colours(target), amounts, factors, strict=True
    )
    return {
        f"{name}: {style.percent(amount / sum(amounts))} of the tissue, "
        f"{style.percent(factor.weight)} of the decision": colour
        for name, colour, amount, factor in entries
        if amount
    } or {"No tissue": "white"}


def heatmap_scale(slide: SlideResult) -> tuple[str, tuple[float, float]]:
    """The name of the colour map, and the scores at its two ends.

    They are the model's, unless it was stored without any.
    """
    top = slide.score_limit
    if top is None:
        scores = slide.fine.scores[slide.fine.factors > 0] if slide.fine else slide.scores
        top = float(np.percentile(np.abs(scores if len(scores) else 0), 99)) or 1.0
    top = max(top, _ROOM * abs(slide.score_threshold or 0))
    return ("PuOr_r", (-top, top)) if slide.scores_are_signed else ("viridis", (0.0, top))


def coloured(values: ArrayLike, colours: str, limits: tuple[float, float]) -> NDArray[np.uint8]:
    return _palette(colours).take(_steps(values, limits), axis=0)


def _steps(values: ArrayLike, limits: tuple[float, float]) -> NDArray[np.uint8]:
    """Each value's place in a palette that runs from one limit to the other."""
    low, high = limits
    steps = (np.asarray(values) - low) * ((_STEPS - 1) / (high - low))
    return steps.clip(0, _STEPS - 1).round().astype(np.uint8)


@functools.cache
def _palette(colours: str) -> NDArray[np.uint8]:
    return matplotlib.colormaps[colours](np.linspace(0, 1, _STEPS), bytes=True)[:, :3]


def _tinted(
    slide: Image.Image, steps: NDArray[np.uint8], colours: str, shown: NDArray[np.bool_]
) -> Image.Image:
    """The slide in grey, under the colours of `steps` where they are `shown`."""
    tint = Image.fromarray(steps)
    tint.putpalette(_palette(colours).tobytes())
    opacity = Image.fromarray(shown * np.uint8(255 * style.MAP_OPACITY))
    picture = slide.convert("L").convert("RGB")
    picture.paste(tint.convert("RGB"), mask=opacity)
    return picture
