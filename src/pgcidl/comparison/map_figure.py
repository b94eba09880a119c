"""One slide, and every model's map of it."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image, ImageOps
from scipy.stats import rankdata
from shapely.geometry.base import BaseGeometry

from pgcidl.comparison.canvas import panel_grid, wrapped
from pgcidl.reporting import overview
from pgcidl.reporting.style import FACTOR_COLOURS, FACTOR_LEGENDS
from pgcidl.runs.slide import SlideResult

_PANEL, _THUMBNAIL_PX = 2.7, 450


def map_figure(
    maps: Mapping[str, SlideResult], picture: Path, label: str, outline: BaseGeometry | None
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
    overview.draw_scale_bar(panels[0], first.map_geometry)
    free = iter(panels[1:])
    for name, slide in maps.items():
        if slide.factors:
            overview.draw_factors(panel := next(free), slide)
            panel.set_title(f"{wrapped(name)}\nfactors", fontsize=10)
        ranks = (rankdata(slide.scores) - 0.5) / len(slide.scores)
        image = overview.draw_tiles(panel := next(free), slide, ranks, "viridis", (0, 1))
        panel.set_title(f"{wrapped(name)}\n{slide.answer.describe()}", fontsize=10)
    entries = [Patch(color=c, label=n) for c, n in zip(FACTOR_COLOURS, FACTOR_LEGENDS, strict=True)]
    entries = entries if factored else []
    if outline is not None and not outline.is_empty:
        overview.draw_outline(panels, outline, 0.6)
        entries.append(Patch(**overview.OUTLINE_LEGEND))
    for panel in panels:
        panel.set(xlim=(0, width), ylim=(height, 0))
        panel.set_axis_off()
    shrink = min(1, 3 / figure.get_figheight())
    figure.colorbar(image, ax=panels, shrink=shrink, label="Rank of the tile's score")
    if entries:
        figure.legend(handles=entries, loc="outside lower center", ncols=len(entries))
    figure.suptitle(f"{first.slide_id}, labelled {label}", fontweight="bold")
    return figure
