"""The report's charts, as SVG in data URLs. The templates call them."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pgcidl.evaluation.intervals import Estimate
from pgcidl.evaluation.metrics import Indices, Values, confidence_bins, roc_curve
from pgcidl.reporting.page import data_url
from pgcidl.reporting.style import figure_style
from pgcidl.runs.history import Epoch

_MOST_IN_A_LEGEND = 10
_SQUARE_INCHES = 4.6, 4.4


class NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        with figure_style():
            self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


@figure_style()
def roc_chart(truth: Indices, probabilities: Values, aucs: Mapping[str, Estimate]) -> str:
    return svg_url(roc_figure(truth, probabilities, aucs).axes[0])


@figure_style()
def roc_figure(truth: Indices, probabilities: Values, aucs: Mapping[str, Estimate]) -> Figure:
    """An ROC curve for each class against the rest. `aucs` is in the order of the classes."""
    axes, lines, labels = square_axes("1 − specificity", "Sensitivity", diagonal=True), [], []
    for index, (name, auc) in enumerate(aucs.items()):
        if auc["value"] is not None:
            curve = roc_curve(truth == index, probabilities[:, index])
            lines += axes.plot(*curve, linewidth=2, alpha=0.85)
            labels.append(f"{name} (AUC {auc['value']:.3f})")
    if len(lines) <= _MOST_IN_A_LEGEND:
        axes.legend(lines, labels, loc="lower right")
    return cast(Figure, axes.figure)


@figure_style()
def reliability_chart(truth: Indices, probabilities: Values) -> str:
    confidence, right = probabilities.max(1), probabilities.argmax(1) == truth
    axes = square_axes("Probability of the predicted class", "Share right", diagonal=True)
    bins = confidence_bins(confidence)
    for inside in (bins == number for number in np.unique(bins)):
        point, count = (float(confidence[inside].mean()), float(right[inside].mean())), inside.sum()
        axes.plot(*point, "o", color="C0")
        axes.annotate(str(count), point, xytext=(0, 6), textcoords="offset points", ha="center")
    return svg_url(axes)


@figure_style()
def removal_chart(curves: Mapping[str, Any], is_number: bool) -> str:
    answer = "Mean answer" if is_number else "Probability of the heatmap's class"
    axes = square_axes("Share of tiles removed", answer, diagonal=False)
    axes.plot(curves["removed"], curves["least_first"], color="C0", label="Least relevant first")
    axes.plot(curves["removed"], curves["random"], color="0.6", label="At random")
    axes.plot(curves["removed"], curves["most_first"], color="C1", label="Most relevant first")
    if not is_number:
        axes.set_ylim(0, 1)
    axes.legend()
    return svg_url(axes)


@figure_style()
def learning_chart(history: Mapping[str, Sequence[Epoch]]) -> str:
    titles = {
        "train_loss": "Training loss",
        "val_loss": "Validation loss",
        "val_accuracy": "Validation accuracy",
    }
    if all(epoch.val_accuracy is None for epochs in history.values() for epoch in epochs):
        del titles["val_accuracy"]
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    for position, (key, title) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(1, len(titles), position, title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for colour, epochs in enumerate(history.values()):
            points = [(n, e) for n, e in enumerate(epochs, 1) if getattr(e, key) is not None]
            numbers, values = [n for n, _ in points], [getattr(e, key) for _, e in points]
            kept = [at for at, (_, epoch) in enumerate(points) if epoch.kept][-1:]
            axes.plot(numbers, values, color=f"C{colour}", marker="o", markevery=kept)
            if tuned := [n for n, epoch in enumerate(epochs, 1) if epoch.end_to_end]:
                axes.axvspan(tuned[0] - 0.5, tuned[-1] + 0.5, color="0.92", zorder=0)
    if len(history) > 1:
        entries = [Line2D([], [], color=f"C{n}", label=f"Round {k}") for n, k in enumerate(history)]
        figure.legend(handles=entries, loc="outside right center")
    return svg_url(axes)


def square_axes(xlabel: str, ylabel: str, *, diagonal: bool) -> Axes:
    if diagonal:  # its ticks run from 0 to 1, so margins can be fixed, which halves the drawing
        axes = NotebookFigure(figsize=_SQUARE_INCHES).add_axes((0.125, 0.105, 0.845, 0.885))
    else:
        axes = NotebookFigure(figsize=_SQUARE_INCHES, layout="constrained").add_subplot()
    axes.set(xlabel=xlabel, ylabel=ylabel, aspect="equal" if diagonal else "auto")
    if diagonal:
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    return axes


def svg_url(axes: Axes) -> str:
    """The whole figure that these axes are part of."""
    cast(Figure, axes.figure).savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return data_url("svg+xml", svg.getvalue())
