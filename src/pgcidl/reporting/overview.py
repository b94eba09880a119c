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
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps
from shapely.geometry.base import BaseGeometry

from pgcidl._atomic import atomic_path
from pgcidl._units import Geometry
from pgcidl.models.contract import FACTORS
from pgcidl.reporting.layout import OVERVIEW_FILE, THUMBNAIL_FILE
from pgcidl.reporting.slide_map import SlideMap, StoredFactor, StoredSlide
from pgcidl.reporting.style import FACTOR_COLOURS, FACTOR_LEGENDS, figure_style
from pgcidl.reporting.tile_raster import tile_raster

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
    folder: Path, tiles: SlideMap, label: str, outline: BaseGeometry | None = None
) -> None:
    """Draw the picture over the thumbnail in a slide's folder."""
    geometry = tiles.geometry
    with Image.open(folder / THUMBNAIL_FILE, formats=["JPEG"]) as stored:
        thumbnail = stored.convert("RGB")
    with figure_style():
        figure, panels = _layout(3 if tiles.slide.factors else 2, geometry)
        # Pillow shrinks an image several times faster than Matplotlib would.
        box = panels[0].bbox
        thumbnail = ImageOps.contain(thumbnail, (round(box.width), round(box.height)))
        grey = thumbnail.convert("L").convert("RGB")
        for panel in panels:
            image = np.asarray(thumbnail if panel is panels[0] else grey)
            extent = (0, geometry.width_px, geometry.height_px, 0)
            panel.imshow(image, extent=extent, interpolation="nearest")
        _set_title(panels[0], f"Slide, {len(tiles.coords):,} tiles")
        draw_scale_bar(panels[0], geometry)
        if tiles.factors is not None and tiles.slide.factors:
            _draw_factors(panels[1], tiles, tiles.factors, tiles.slide.factors)
        _draw_heatmap(figure, panels[-1], tiles)
        if outline is not None and not outline.is_empty:
            draw_outline(panels, outline)
            entry = Patch(**OUTLINE_LEGEND)
            panels[0].legend(handles=[entry], loc="upper right", bbox_to_anchor=(1, 0))
        for panel in panels:
            panel.set(xlim=(0, geometry.width_px), ylim=(geometry.height_px, 0))
            panel.set_axis_off()
        top = 1 - 0.12 / figure.get_figheight()
        figure.suptitle(_title(tiles.slide, label), y=top, fontsize=13, fontweight="bold")
        with atomic_path(folder / OVERVIEW_FILE) as partial:
            figure.savefig(partial, format="png", dpi=_DPI, pil_kwargs={"compress_level": 3})


def _set_title(panel: Axes, text: str) -> None:
    panel.set_title(text, y=1)  # a fixed height spares measuring the hidden axes


def _title(slide: StoredSlide, label: str) -> str:
    doubt = ", uncertain" if slide.uncertain else ""
    answer = f"{slide.prediction} ({slide.probabilities[slide.prediction]:.2f}{doubt})"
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
    tiles: SlideMap,
    values: ArrayLike,
    colours: Colormap | str,
    limits: tuple[float, float],
) -> AxesImage:
    geometry, box = tiles.geometry, panel.bbox
    numbers = tile_raster(geometry, tiles.coords, round(max(box.width, box.height)))
    return panel.imshow(
        np.append(values, np.nan)[numbers],
        extent=(0, geometry.width_px, geometry.height_px, 0),
        cmap=colours,
        clim=limits,
        alpha=_MAP_OPACITY,
        interpolation="nearest",
    )


def _draw_factors(
    panel: Axes, tiles: SlideMap, factors: NDArray[np.int64], stored: dict[str, StoredFactor]
) -> None:
    draw_tiles(panel, tiles, factors, ListedColormap(FACTOR_COLOURS), (-0.5, 2.5))
    models = tiles.slide.models
    _set_title(panel, f"Factor map of {models} models together" if models > 1 else "Factor map")
    entries = [
        Patch(
            color=FACTOR_COLOURS[index],
            label=f"{FACTOR_LEGENDS[index]}: {(factors == index).mean():.0%} of tiles, "
            f"weight {stored[name].weight:.2f}",
        )
        for index, name in enumerate(FACTORS)
    ]
    panel.legend(handles=entries, loc="upper center", bbox_to_anchor=(0.5, 0))


def _draw_heatmap(figure: Figure, panel: Axes, tiles: SlideMap) -> None:
    scores = tiles.scores
    # Clipping the extremes keeps one odd tile from washing out the rest.
    top = float(np.percentile(np.abs(scores), 99)) or 1.0
    signed = tiles.slide.scores_are_signed
    colours, limits = ("PuOr_r", (-top, top)) if signed else ("viridis", (0.0, top))
    image = draw_tiles(panel, tiles, scores, colours, limits)
    _set_title(panel, "Heatmap")
    across, down = figure.get_size_inches()
    left = 1 - (_GAP + 0.85 * _PANEL) / across
    bar = figure.add_axes((left, (_BELOW - 0.3) / down, 0.7 * _PANEL / across, 0.14 / down))
    figure.colorbar(image, bar, orientation="horizontal", label=tiles.slide.score_name)
    bar.locator_params(nbins=5)


def draw_scale_bar(panel: Axes, geometry: Geometry) -> None:
    """The longest of 1, 2 or 5 times a power of ten that fits a third of the width."""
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
