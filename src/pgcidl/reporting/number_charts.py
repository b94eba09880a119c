"""The report's charts of numbers and of survival. The templates call them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pgcidl.evaluation.metrics import Values
from pgcidl.evaluation.survival import kaplan_meier
from pgcidl.reporting.charts import NotebookFigure, square_axes, svg_url
from pgcidl.reporting.style import FACTOR_COLOURS, figure_style

_MAX_VECTOR_POINTS = 2000


@figure_style()
def scatter_chart(truth: Values, values: Values, name: str) -> str:
    return svg_url(scatter_figure(truth, values, name).axes[0])


@figure_style()
def scatter_figure(truth: Values, values: Values, name: str) -> Figure:
    axes = square_axes(f"True {name}", f"Predicted {name}", diagonal=False)
    ends = min(truth.min(), values.min()), max(truth.max(), values.max())
    axes.plot(ends, ends, color="0.7", linestyle=":")
    is_many = len(truth) > _MAX_VECTOR_POINTS
    axes.plot(truth, values[:, 0], "o", markersize=3.5, alpha=0.6, mew=0, rasterized=is_many)
    return cast(Figure, axes.figure)


@figure_style()
def survival_chart(outcomes: Values, risks: Values, time_name: str) -> str:
    return svg_url(survival_figure(outcomes, risks, time_name).axes[0])


@figure_style()
def survival_figure(outcomes: Values, risks: Values, time_name: str) -> Figure:
    """Kaplan-Meier curves of the two risk groups, above their numbers at risk."""
    figure = NotebookFigure(figsize=(5.8, 4.8), layout="constrained")
    axes, table = figure.subplots(2, sharex=True, height_ratios=(6, 1))
    last, is_high = outcomes[:, 0].max(), risks[:, 0] > 0
    ticks = [t for t in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, last) if 0 <= t <= last]
    groups = {"High risk": outcomes[is_high], "Low risk": outcomes[~is_high]}
    for row, ((name, own), colour) in enumerate(zip(groups.items(), FACTOR_COLOURS, strict=False)):
        for time in ticks:
            table.text(time, -row, str((own[:, 0] >= time).sum()), ha="center", va="center")
        if len(own):
            curve, censored = kaplan_meier(own), np.unique(own[own[:, 1] == 0, 0])
            axes.step(curve.times, curve.survival, where="post", color=colour, label=name)
            axes.plot(censored, curve.at(censored), "|", color=colour, markersize=4, mew=0.6)
    axes.set(ylim=(0, 1.03), ylabel="Share without an event", xlabel=time_name, xticks=ticks)
    axes.tick_params(labelbottom=True)
    axes.legend()
    table.set(ylim=(-1.5, 0.5), yticks=[0, -1], yticklabels=list(groups))
    table.set_title("Number at risk", loc="left", fontsize=10)
    table.tick_params(length=0, labelbottom=False)
    table.spines[:].set_visible(False)
    return figure


@figure_style()
def horizon_chart(groups: Sequence[Mapping[str, Any]]) -> str:
    axes = square_axes("Predicted chance of no event", "Observed share", diagonal=True)
    for group in (group for group in groups if group["observed"]["ci"]):
        axes.plot([group["predicted"]] * 2, group["observed"]["ci"], color="C0", linewidth=1)
        axes.plot(group["predicted"], group["observed"]["value"], "o", color="C0")
    return svg_url(axes)
