"""ROC curves, and cost against score."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pgcidl.comparison.canvas import look
from pgcidl.comparison.rows import ModelRun
from pgcidl.evaluation.metrics import roc_curve
from pgcidl.targets.base import Target

_SIDE, _LEGEND_ROWS, _ROC_COLUMNS = 4.8, 21, 3


def roc_figure(models: Sequence[ModelRun], target: Target) -> Figure:
    """ROC curves, with a panel for each class against the rest, or one for two classes."""
    classes = target.outputs
    shown = classes[1:] if len(classes) == 2 else classes
    rows, columns = math.ceil(len(shown) / _ROC_COLUMNS), min(len(shown), _ROC_COLUMNS)
    figure = _with_legend(models, target, rows, columns, marker="")
    for position, name in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, position, aspect="equal")
        axes.set(title=f"{name} against the rest", xlabel="1 − specificity", ylabel="Sensitivity")
        axes.plot([0, 1], [0, 1], color="0.8", linestyle=":")
        for number, model in enumerate(models):
            truth, probabilities = target.arrays(model.scored)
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
        axes.set_ylabel(f"{target.headlines[target.main_metric]}, with its 95% interval")
        for number, model in enumerate(models):
            cost = getattr(model, key)
            score = model.metrics[target.main_metric]
            style = look(number)
            if score["ci"]:
                axes.plot([cost, cost], score["ci"], color=style["color"], alpha=0.3, linewidth=1)
            axes.plot(cost, score["value"], markersize=7 if number else 13, **style)
        # The usual labels of a logarithmic axis are formulas, which users' text must not be.
        axes.xaxis.set_major_formatter(lambda value, _: _short(value))
        low, high = axes.get_xlim()
        axes.xaxis.set_minor_formatter(lambda value, _: "")
        axes.set_xlim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
    return figure


def _short(value: float) -> str:
    size, suffix = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e3 else (1, "")
    return f"{value / size:g}{suffix}"


def _with_legend(
    models: Sequence[ModelRun], target: Target, rows: int, columns: int, **hidden: str
) -> Figure:
    labels = [
        f"{model.label} ({model.metrics[target.main_metric]['value']:.3f})" for model in models
    ]
    legend_columns = math.ceil(len(labels) / _LEGEND_ROWS)
    legend_width = legend_columns * (0.9 + 0.075 * max(map(len, labels)))
    figure = Figure(figsize=(columns * _SIDE + legend_width, rows * _SIDE), layout="constrained")
    handles = [Line2D([], [], **look(number, **hidden)) for number in range(len(models))]
    figure.legend(
        handles,
        labels,
        title=f"Model ({target.headlines[target.main_metric]})",
        loc="outside right center",
        ncols=legend_columns,
        fontsize=9,
    )
    return figure
