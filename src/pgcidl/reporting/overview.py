"""`overview.png`: the slide, its factor map and its heatmap, side by side."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch, Rectangle
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from shapely.geometry.base import BaseGeometry

from pgcidl._atomic import atomic_path
from pgcidl._units import Geometry
from pgcidl.reporting.style import FACTOR_COLOURS, FACTOR_LEGENDS, figure_style
from pgcidl.reporting.tile_raster import tile_raster
from pgcidl.runs.layout import OVERVIEW_FILE, THUMBNAIL_FILE
from pgcidl.runs.slide import SlideResult

# The layout, in inches.
_PANEL, _GAP, _ABOVE, _BELOW = 4.6, 0.2, 0.8, 0.95
_DPI = 110
_MAP_OPACITY = 0.85
_OUTLINE_COLOUR = "#ffe600"
OUTLINE_LEGEND: dict[str, Any] = {
    "facecolor": _OUTLINE_COLOUR,
    "edgecolor": "black",
    "label": "Given outline",
}


def write_overview(
    folder: Path, slide: SlideResult, label: str, outline: BaseGeometry | None = None
) -> None:
    """Draw the picture over the thumbnail in a slide's folder."""
    geometry = slide.map_geometry
    with Image.open(folder / THUMBNAIL_FILE, formats=["JPEG"]) as stored:
        thumbnail = stored.convert("RGB")
    with figure_style():
        figure, panels = _layout(3 if slide.factors else 2, geometry)
        # Pillow shrinks an image several times faster than Matplotlib would.
        box = panels[0].bbox
        thumbnail = ImageOps.contain(thumbnail, (round(box.width), round(box.height)))
        grey = thumbnail.convert("L").convert("RGB")
        for panel in panels:
            image = np.asarray(thumbnail if panel is panels[0] else grey)
            extent = (0, geometry.width_px, geometry.height_px, 0)
            panel.imshow(image, extent=extent, interpolation="nearest")
        _set_title(panels[0], f"Slide, {len(slide.coords):,} tiles")
        draw_scale_bar(panels[0], geometry)
        if slide.factors:
            _draw_factor_panel(panels[1], slide)
        _draw_heatmap(figure, panels[-1], slide)
        if outline is not None and not outline.is_empty:
            draw_outline(panels, outline)
            entry = Patch(**OUTLINE_LEGEND)
            panels[0].legend(handles=[entry], loc="upper right", bbox_to_anchor=(1, 0))
        for panel in panels:
            panel.set(xlim=(0, geometry.width_px), ylim=(geometry.height_px, 0))
            panel.set_axis_off()
        top = 1 - 0.12 / figure.get_figheight()
        figure.suptitle(_title(slide, label), y=top, fontsize=13, fontweight="bold")
        with atomic_path(folder / OVERVIEW_FILE) as partial:
            figure.savefig(partial, format="png", dpi=_DPI, pil_kwargs={"compress_level": 3})


def _set_title(panel: Axes, text: str) -> None:
    panel.set_title(text, y=1)  # a fixed height spares measuring the hidden axes


def _title(slide: SlideResult, label: str) -> str:
    answer = slide.answer.describe(", uncertain" * (len(slide.answer.could_be) > 1))
    whose = f", one of its patient's {len(slide.bag)} slides" if len(slide.bag) > 1 else ""
    return f"{slide.slide_id}{whose}: predicted {answer}" + (f", labelled {label}" if label else "")


def draw_outline(panels: list[Axes], outline: BaseGeometry, weight: float = 1) -> None:
    rings = [np.asarray(ring.coords) for ring in shapely.get_rings(shapely.get_parts(outline))]
    for panel in panels:
        for colour, width in (("black", 3.0), (_OUTLINE_COLOUR, 1.5)):
            panel.add_collection(LineCollection(rings, colors=colour, linewidths=weight * width))


def _layout(count: int, geometry: Geometry) -> tuple[Figure, list[Axes]]:
    height = _PANEL * min(max(geometry.height_px / geometry.width_px, 0.3), 1.35)
    across, down = count * (_PANEL + _GAP) + _GAP, height + _ABOVE + _BELOW
    figure = Figure(figsize=(across, down), dpi=_DPI)
    lefts = (_GAP + index * (_PANEL + _GAP) for index in range(count))
    return figure, [
        figure.add_axes((left / across, _BELOW / down, _PANEL / across, height / down))
        for left in lefts
    ]


def draw_tiles(
    panel: Axes,
    slide: SlideResult,
    values: ArrayLike,
    colours: Colormap | str,
    limits: tuple[float, float],
) -> AxesImage:
    geometry, box = slide.map_geometry, panel.bbox
    numbers = tile_raster(geometry, slide.coords, round(max(box.width, box.height)))
    return panel.imshow(
        np.append(values, np.nan)[numbers],
        extent=(0, geometry.width_px, geometry.height_px, 0),
        cmap=colours,
        clim=limits,
        alpha=_MAP_OPACITY,
        interpolation="nearest",
    )


def draw_factors(panel: Axes, slide: SlideResult) -> None:
    colours = ListedColormap(FACTOR_COLOURS)
    draw_tiles(panel, slide, np.asarray(slide.tile_factors), colours, (-0.5, 2.5))


def _draw_factor_panel(panel: Axes, slide: SlideResult) -> None:
    draw_factors(panel, slide)
    models, factors = slide.models, (slide.factors or {}).values()
    _set_title(panel, f"Factor map of {models} models together" if models > 1 else "Factor map")
    entries = [
        Patch(color=c, label=f"{name}: {f.tiles / slide.tiles:.0%} of tiles, weight {f.weight:.2f}")
        for name, c, f in zip(FACTOR_LEGENDS, FACTOR_COLOURS, factors, strict=True)
    ]
    panel.legend(handles=entries, loc="upper center", bbox_to_anchor=(0.5, 0))


def _draw_heatmap(figure: Figure, panel: Axes, slide: SlideResult) -> None:
    scores = slide.scores
    # Clipping the extremes keeps one odd tile from washing out the rest.
    top = float(np.percentile(np.abs(scores), 99)) or 1.0
    signed = slide.scores_are_signed
    colours, limits = ("PuOr_r", (-top, top)) if signed else ("viridis", (0.0, top))
    image = draw_tiles(panel, slide, scores, colours, limits)
    _set_title(panel, "Heatmap")
    across, down = figure.get_size_inches()
    left = 1 - (_GAP + 0.85 * _PANEL) / across
    bar = figure.add_axes((left, (_BELOW - 0.3) / down, 0.7 * _PANEL / across, 0.14 / down))
    figure.colorbar(image, bar, orientation="horizontal", label=slide.score_name)
    bar.locator_params(nbins=5)


def draw_scale_bar(panel: Axes, geometry: Geometry) -> None:
    """Draw the longest bar of 1, 2 or 5 times a power of ten that fits a third of the width."""
    if geometry.mpp is None:
        return
    room_um = geometry.width_px * geometry.mpp / 3
    power = 10.0 ** math.floor(math.log10(room_um))
    length_um = max((step * power for step in (2, 5) if step * power <= room_um), default=power)
    height = geometry.height_px
    corner, thickness = (0, 1.03 * height), 0.012 * height
    panel.add_patch(
        Rectangle(corner, length_um / geometry.mpp, thickness, color="k", clip_on=False)
    )
    text = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
    panel.text(0, 1.06 * height, text, verticalalignment="top")
