"""The figures of several runs: their scores, costs, maps and slide vectors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from shapely.geometry.base import BaseGeometry

from pgcidl._atomic import atomic_path
from pgcidl._units import Geometry
from pgcidl.evaluation.classification import roc_curve
from pgcidl.evaluation.comparing import Anova
from pgcidl.evaluation.intervals import Indices, Values
from pgcidl.fine.raster import tile_raster
from pgcidl.reporting import style
from pgcidl.reporting.story import has_interval
from pgcidl.reporting.style import data_url, factor_colours, factor_legends
from pgcidl.results.slide import SlideResult
from pgcidl.runs.layout import FIGURES_FOLDER
from pgcidl.targets.base import Target

if TYPE_CHECKING:  # it imports PyTorch, which `evaluate` must not wait for
    from pgcidl.comparison.rows import ModelRun, ScoredRun

_UNDATED: dict[str, Any] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
_DPI = 150
_COLUMNS = 5
_LINES = "-", "--", ":", "-."
_MARKERS = "osD^vP"
_SIDE = 4.8
_LEGEND_ROWS = 4  # before another column is begun, if there is room
_ROC_COLUMNS = 3
_PANEL = 2.7
_THUMBNAIL_PX = 450


class SavedFigure(NamedTuple):
    """The PNG as a data URL, and the figure's width."""

    url: str
    inches: float


def look(number: int, **changes: str) -> dict[str, Any]:
    """A model's line style. The first is black; others differ by colour, then line and marker."""
    if not number:
        return {"color": "black", "linestyle": "-", "marker": "*", "zorder": 3, **changes}
    round_, colour = divmod(number - 1, 10)
    return {
        "color": colormaps["tab10"](colour),
        "linestyle": _LINES[round_ % len(_LINES)],
        "marker": _MARKERS[round_ % len(_MARKERS)],
        **changes,
    }


def panel_grid(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """A figure of panels of this size in inches, with room for a title and a legend."""
    rows = math.ceil(count / _COLUMNS)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(max(columns * width, 7), rows * height + 1), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, 1 + index) for index in range(count)]


def wrapped(label: str) -> str:
    """Wrap a long label, breaking before its options and its encoder."""
    return label if len(label) < 26 else label.replace(":", ":\n", 1).replace("@", "\n@")


def save_figure(figure: Figure, out: Path, name: str) -> SavedFigure:
    """Save as PNG, SVG and PDF. Call it within `figure_style`."""
    for suffix, metadata in _UNDATED.items():
        with atomic_path(out / FIGURES_FOLDER / f"{name}.{suffix}") as partial:
            figure.savefig(partial, format=suffix, dpi=_DPI, metadata=metadata)
        figure.set_layout_engine("none")  # the first file has fixed it
    png = (out / FIGURES_FOLDER / f"{name}.png").read_bytes()
    return SavedFigure(data_url("png", png), figure.get_figwidth())


def roc_figure(models: Sequence[ScoredRun], target: Target) -> Figure:
    """ROC curves, with a panel for each class against the rest, or one for two classes."""
    classes = target.outputs
    shown = classes[1:] if len(classes) == 2 else classes
    rows = math.ceil(len(shown) / _ROC_COLUMNS)
    columns = min(len(shown), _ROC_COLUMNS)
    figure = _with_legend(models, target, rows, columns, marker="")
    for position, name in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, position, aspect="equal")
        axes.set(title=f"{name} against the rest", xlabel="1 − specificity", ylabel="Sensitivity")
        axes.plot([0, 1], [0, 1], color="0.8", linestyle=":")
        for number, model in enumerate(models):
            truth, probabilities = target.scores.arrays(model.scored)
            index = classes.index(name)
            false, true = roc_curve(truth == index, probabilities[:, index])
            axes.plot(false, true, linewidth=1.3 if number else 2, **look(number, marker=""))
    return figure


def cost_figure(models: Sequence[ModelRun], target: Target) -> Figure:
    figure = _with_legend(models, target, 1, 2, linestyle="")
    costs = {
        "parameters": "Parameters, without the encoder",
        "seconds_per_epoch": "Seconds an epoch",
    }
    for position, (key, title) in enumerate(costs.items(), 1):
        axes = figure.add_subplot(1, 2, position, xscale="log", xlabel=title)
        axes.set_ylabel(f"{target.scores.main_title}, with its 95% interval")
        for number, model in enumerate(models):
            cost = getattr(model, key)
            score = model.main_score
            style = look(number)
            if score["ci"] and has_interval(score["ci"], model.story.metrics["n_patients"]):
                axes.plot([cost, cost], score["ci"], color=style["color"], alpha=0.3, linewidth=1)
            axes.plot(cost, score["value"] or 0, markersize=7 if number else 13, **style)
        # The usual labels of a logarithmic axis are formulas, which users' text must not be.
        axes.xaxis.set_major_formatter(lambda value, _: _short(value))
        low, high = axes.get_xlim()
        axes.xaxis.set_minor_formatter(lambda value, _: "")
        axes.set_xlim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
    return figure


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def _with_legend(
    models: Sequence[ScoredRun], target: Target, rows: int, columns: int, **hidden: str
) -> Figure:
    labels = [f"{model.label} ({model.main_score['value']:.3f})" for model in models]
    entry_width = 0.8 + 0.085 * max(map(len, labels))
    width = max(columns * _SIDE, entry_width)
    legend_columns = min(int(width / entry_width), math.ceil(len(labels) / _LEGEND_ROWS))
    legend_height = 0.4 + 0.22 * math.ceil(len(labels) / legend_columns)
    figure = Figure(figsize=(width, rows * _SIDE + legend_height), layout="constrained")
    handles = [Line2D([], [], **look(number, **hidden)) for number in range(len(models))]
    figure.legend(
        handles,
        labels,
        title=f"Model ({target.scores.main_title})",
        loc="outside lower left",
        ncols=legend_columns,
        alignment="left",
    )
    return figure


def plane_figure(points: Mapping[str, Values], truth: Indices, classes: Sequence[str]) -> Figure:
    """A scatter plot of the slides for each model. `points` has each model's (N, 2)."""
    figure, panels = panel_grid(len(points), 2.7, 2.6)
    for axes, (label, plane) in zip(panels, points.items(), strict=True):
        for index in range(len(classes)):
            axes.plot(*plane[truth == index].T, **_class_look(index))
        axes.set(title=wrapped(label), xticks=[], yticks=[])
    return _titled(figure, "Slide vectors on their first two principal axes", classes)


def anova_figure(
    lines: Mapping[str, Values],
    anovas: Mapping[str, Anova | None],
    truth: Indices,
    classes: Sequence[str],
) -> Figure:
    """A strip plot of the classes for each model. `lines` has each model's (N,)."""
    figure, panels = panel_grid(len(lines), 2.7, 2.6)
    spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(truth))
    for axes, (label, values) in zip(panels, lines.items(), strict=True):
        for index in np.unique(truth):
            inside = truth == index
            axes.plot(index + spread[inside], values[inside], **_class_look(index))
            axes.hlines(values[inside].mean(), index - 0.35, index + 0.35, "black", zorder=3)
        found = anovas[label]
        result = found and f"η² {found.eta_squared:.2f}, F {found.f:.1f}, p {found.p:.1g}"
        axes.set(title=wrapped(label), xlabel=result or "undefined", xticks=[], yticks=[])
    return _titled(
        figure, "One-way ANOVA of the slide vectors on their first principal axis", classes
    )


def _class_look(index: int) -> dict[str, Any]:
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": f"C{index}", "marker": marker, "markersize": 4, "linestyle": "", "alpha": 0.8}


def _titled(figure: Figure, title: str, classes: Sequence[str]) -> Figure:
    figure.suptitle(title, fontweight="bold")
    handles = [Line2D([], [], **_class_look(index)) for index in range(len(classes))]
    figure.legend(handles, classes, loc="outside lower left", ncols=min(len(classes), 5))
    return figure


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
    width = first.map_geometry.width_px
    height = first.map_geometry.height_px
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
            panel = next(free)
            _draw_tiles(panel, slide, factors, colours, (-0.5, 2.5))
            panel.set_title(f"{wrapped(name)}\nkinds of tissue", fontsize=10)
        ranks = (slide.table["score"].rank() - 0.5) / slide.tiles
        panel = next(free)
        image = _draw_tiles(panel, slide, ranks, "viridis", (0, 1))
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
        figure.legend(handles=entries, loc="outside lower left", ncols=len(entries))
    figure.suptitle(f"{first.slide_id}, labelled {label}", fontweight="bold")
    return figure


def _draw_tiles(
    panel: Axes,
    slide: SlideResult,
    values: ArrayLike,
    colours: Colormap | str,
    limits: tuple[float, float],
) -> AxesImage:
    geometry = slide.map_geometry
    numbers = tile_raster(geometry, slide.coords, round(max(panel.bbox.size)))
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
        share, text = bar
        height = geometry.height_px
        size = share * geometry.width_px, 0.012 * height
        panel.add_patch(Rectangle((0, 1.03 * height), *size, color="k", clip_on=False))
        panel.text(0, 1.06 * height, text, verticalalignment="top")
