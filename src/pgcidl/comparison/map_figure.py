"""One slide, and every model's map of it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch, Rectangle
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from shapely.geometry.base import BaseGeometry

from pgcidl._units import Geometry
from pgcidl.comparison.canvas import panel_grid, wrapped
from pgcidl.fine.tile_raster import tile_raster
from pgcidl.reporting import style
from pgcidl.reporting.style import factor_colours, factor_legends
from pgcidl.runs.slide import SlideResult
from pgcidl.targets.base import Target

_PANEL, _THUMBNAIL_PX = 2.7, 450


def map_figure(
    maps: Mapping[str, SlideResult],
    picture: Path,
    target: Target,
    label: str,
    outline: BaseGeometry | None,
) -> Figure:
    """Draw the slide's `picture` beside each model's maps of it.

    Heatmaps show ranks within the slide, since the models' own scales cannot be compared.
    """
    first = next(iter(maps.values()))
    width, height = first.map_geometry.width_px, first.map_geometry.height_px
    with Image.open(picture, formats=["JPEG"]) as stored:
        thumbnail = ImageOps.contain(stored.convert("RGB"), (_THUMBNAIL_PX, _THUMBNAIL_PX))
    factored = sum(bool(slide.factors) for slide in maps.values())
    tall = _PANEL * min(max(height / width, 0.4), 1.4) + 0.5
    figure, panels = panel_grid(1 + len(maps) + factored, _PANEL, tall)
    panels[0].imshow(thumbnail, extent=(0, width, height, 0))
    panels[0].set_title("Slide")
    _draw_scale_bar(panels[0], first.map_geometry)
    free = iter(panels[1:])
    for name, slide in maps.items():
        if slide.factors:
            factors = np.asarray(slide.tile_factors)
            colours = ListedColormap(factor_colours(target))
            _draw_tiles(panel := next(free), slide, factors, colours, (-0.5, 2.5))
            panel.set_title(f"{wrapped(name)}\nkinds of tissue", fontsize=10)
        ranks = (slide.table["score"].rank() - 0.5) / slide.tiles
        image = _draw_tiles(panel := next(free), slide, ranks, "viridis", (0, 1))
        panel.set_title(f"{wrapped(name)}\n{slide.answer.describe()}", fontsize=10)
    legends = zip(factor_colours(target), factor_legends(target), strict=True)
    entries = [Patch(color=colour, label=name) for colour, name in legends] if factored else []
    if outline is not None and not outline.is_empty:
        _draw_outline(panels, outline)
        entries.append(Patch(fc=style.OUTLINE_COLOUR, ec="black", label=style.OUTLINE_LEGEND))
    for panel in panels:
        panel.set(xlim=(0, width), ylim=(height, 0))
        panel.set_axis_off()
    shrink = min(1, 3 / figure.get_figheight())
    figure.colorbar(image, ax=panels, shrink=shrink, label="Rank of the tile's score")
    if entries:
        figure.legend(handles=entries, loc="outside lower center", ncols=len(entries))
    figure.suptitle(f"{first.slide_id}, labelled {label}", fontweight="bold")
    return figure


def _draw_tiles(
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
        alpha=style.MAP_OPACITY,
        interpolation="nearest",
    )


def _draw_outline(panels: list[Axes], outline: BaseGeometry) -> None:
    rings = style.outline_rings(outline)
    for panel in panels:
        for colour, width in (("black", 1.8), (style.OUTLINE_COLOUR, 0.9)):
            panel.add_collection(LineCollection(rings, colors=colour, linewidths=width))


def _draw_scale_bar(panel: Axes, geometry: Geometry) -> None:
    if bar := style.scale_bar(geometry):
        (share, text), height = bar, geometry.height_px
        size = share * geometry.width_px, 0.012 * height
        panel.add_patch(Rectangle((0, 1.03 * height), *size, color="k", clip_on=False))
        panel.text(0, 1.06 * height, text, verticalalignment="top")
