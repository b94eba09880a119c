"""The slide vectors in two dimensions, and the analysis of variance of them in one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pgcidl.comparison.canvas import panel_grid, wrapped
from pgcidl.evaluation.embedding import Anova
from pgcidl.evaluation.metrics import Indices, Values

_MARKERS = "o^sDvP"


def plane_figure(points: Mapping[str, Values], truth: Indices, classes: Sequence[str]) -> Figure:
    """A scatter plot of the slides for each model. `points` has each model's (N, 2)."""
    figure, panels = panel_grid(len(points), 2.7, 2.6)
    for axes, (label, plane) in zip(panels, points.items(), strict=True):
        for index in range(len(classes)):
            axes.plot(*plane[truth == index].T, **_look(index))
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
            own = truth == index
            axes.plot(index + spread[own], values[own], **_look(index))
            axes.hlines(values[own].mean(), index - 0.35, index + 0.35, "black", zorder=3)
        found = anovas[label]
        result = found and f"η² {found.eta_squared:.2f}, F {found.f:.1f}, p {found.p:.1g}"
        axes.set(title=wrapped(label), xlabel=result or "undefined", xticks=[], yticks=[])
    return _titled(
        figure, "One-way ANOVA of the slide vectors on their first principal axis", classes
    )


def _look(index: int) -> dict[str, Any]:
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": f"C{index}", "marker": marker, "markersize": 4, "linestyle": "", "alpha": 0.8}


def _titled(figure: Figure, title: str, classes: Sequence[str]) -> Figure:
    figure.suptitle(title, fontweight="bold")
    handles = [Line2D([], [], **_look(index)) for index in range(len(classes))]
    figure.legend(handles, classes, loc="outside lower center", ncols=min(len(classes), 5))
    return figure
