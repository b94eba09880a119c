"""The report's charts, as SVG in data URLs. The templates call them."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from pgcidl.evaluation.intervals import Estimate
from pgcidl.evaluation.metrics import Indices, Values, confidence_bins
from pgcidl.reporting.page import data_url
from pgcidl.reporting.style import figure_style
from pgcidl.runs.history import Epoch


def roc_chart(truth: Indices, probabilities: Values, aucs: Mapping[str, Estimate]) -> str:
    """A curve for each class against the rest. `aucs` is in the order of the classes."""
    with figure_style():
        figure = Figure(figsize=(4.6, 4.4), layout="constrained")
        axes = figure.add_subplot(xlabel="1 − specificity", ylabel="Sensitivity", aspect="equal")
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
        lines, labels = [], []
        for index, (name, auc) in enumerate(aucs.items()):
            if auc["value"] is not None:
                false, true, _ = roc_curve(truth == index, probabilities[:, index])
                lines += axes.plot(false, true, linewidth=2, alpha=0.85)
                labels.append(f"{name} (AUC {auc['value']:.3f})")
        axes.legend(lines, labels, loc="lower right")
        return _svg(figure)


def reliability_chart(truth: Indices, probabilities: Values) -> str:
    confidence, right = probabilities.max(1), probabilities.argmax(1) == truth
    bins = confidence_bins(confidence)
    with figure_style():
        figure = Figure(figsize=(4.6, 4.4), layout="constrained")
        axes = figure.add_subplot(
            xlabel="Probability of the predicted class", ylabel="Share right", aspect="equal"
        )
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
        for inside in (bins == number for number in np.unique(bins)):
            point = float(confidence[inside].mean()), float(right[inside].mean())
            axes.plot(*point, "o", color="C0")
            axes.annotate(
                str(inside.sum()), point, xytext=(0, 6), textcoords="offset points", ha="center"
            )
        return _svg(figure)


def removal_chart(faithfulness: Mapping[str, Any]) -> str:
    orders = {
        "least_first": "Least relevant first",
        "random": "At random",
        "most_first": "Most relevant first",
    }
    with figure_style():
        figure = Figure(figsize=(4.6, 4.4), layout="constrained")
        axes = figure.add_subplot(
            xlabel="Share of tiles removed",
            ylabel="Probability of the heatmap's class",
            ylim=(0, 1),
        )
        for (order, label), colour in zip(orders.items(), ("C0", "0.6", "C1"), strict=True):
            axes.plot(faithfulness["removed"], faithfulness[order], color=colour, label=label)
        axes.legend()
        return _svg(figure)


def learning_chart(history: Mapping[str, Sequence[Epoch]]) -> str:
    titles = {
        "train_loss": "Training loss",
        "val_loss": "Validation cross-entropy",
        "val_accuracy": "Validation accuracy",
    }
    with figure_style():
        figure = Figure(figsize=(11, 3.3), layout="constrained")
        for position, (key, title) in enumerate(titles.items(), 1):
            axes = figure.add_subplot(1, len(titles), position, title=title, xlabel="Epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            for colour, epochs in enumerate(history.values()):
                points = [(n, e) for n, e in enumerate(epochs, 1) if getattr(e, key) is not None]
                numbers, values = [n for n, _ in points], [getattr(e, key) for _, e in points]
                kept = [at for at, (_, epoch) in enumerate(points) if epoch.kept]
                axes.plot(numbers, values, color=f"C{colour}", marker="o", markevery=kept)
                if tuned := [n for n, epoch in enumerate(epochs, 1) if epoch.end_to_end]:
                    axes.axvspan(tuned[0] - 0.5, tuned[-1] + 0.5, color="0.92", zorder=0)
        if len(history) > 1:
            entries = [
                Line2D([], [], color=f"C{colour}", label=f"Fold {name}")
                for colour, name in enumerate(history)
            ]
            figure.legend(handles=entries, loc="outside right center")
        return _svg(figure)


def _svg(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return data_url("svg+xml", svg.getvalue())
