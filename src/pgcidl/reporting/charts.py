"""The report's charts, as SVG in data URLs. The templates call them."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pgcidl.evaluation.classification import confidence_bins, roc_curve
from pgcidl.evaluation.intervals import Estimate, Indices, Values
from pgcidl.evaluation.survival import kaplan_meier
from pgcidl.reporting.story import Story
from pgcidl.reporting.style import FACTOR_COLOURS, data_url, figure_style
from pgcidl.runs.run import Epoch

_MOST_IN_A_LEGEND = 10
_MAX_VECTOR_POINTS = 2000
_SQUARE_INCHES = 4.6, 4.4  # a wider chart's letters are too small on a phone
_LEARNING_TITLES = {
    "train_loss": "Training loss",
    "val_loss": "Validation loss",
    "val_accuracy": "Validation accuracy",
}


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
    axes = square_axes("1 − specificity", "Sensitivity", diagonal=True)
    lines = []
    labels = []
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
    confidence = probabilities.max(1)
    right = probabilities.argmax(1) == truth
    axes = square_axes("Probability of the predicted class", "Share right", diagonal=True)
    bins = confidence_bins(confidence)
    for number in np.unique(bins):
        inside = bins == number
        point = float(confidence[inside].mean()), float(right[inside].mean())
        axes.plot(*point, "o", color="C0")
        axes.annotate(
            str(inside.sum()), point, xytext=(0, 6), textcoords="offset points", ha="center"
        )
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


def learning_titles(history: Mapping[str, Sequence[Epoch]]) -> dict[str, str]:
    """The title of each measure that some epoch has."""
    epochs = [epoch for fold in history.values() for epoch in fold]
    return {
        measure: title
        for measure, title in _LEARNING_TITLES.items()
        if any(getattr(epoch, measure) is not None for epoch in epochs)
    }


@figure_style()
def learning_chart(history: Mapping[str, Sequence[Epoch]], measure: str) -> str:
    figure = Figure(figsize=(3.8, 3.3), layout="constrained")
    axes = figure.add_subplot(title=_LEARNING_TITLES[measure], xlabel="Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for fold, epochs in history.items():
        points = [(n, e) for n, e in enumerate(epochs, 1) if getattr(e, measure) is not None]
        numbers = [number for number, _ in points]
        values = [getattr(epoch, measure) for _, epoch in points]
        kept = [at for at, (_, epoch) in enumerate(points) if epoch.kept][-1:]
        axes.plot(numbers, values, marker="o", markevery=kept, label=f"Fold {fold}")
        if tuned := [n for n, epoch in enumerate(epochs, 1) if epoch.end_to_end]:
            axes.axvspan(tuned[0] - 0.5, tuned[-1] + 0.5, color="0.92", zorder=0)
    if measure == "train_loss" and 1 < len(history) <= _MOST_IN_A_LEGEND:
        axes.legend(loc="upper right", ncols=2, columnspacing=1, handlelength=1)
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
    figure = NotebookFigure(figsize=(4.8, 4.8), layout="constrained")
    axes, table = figure.subplots(2, sharex=True, height_ratios=(6, 1))
    last = outcomes[:, 0].max()
    is_high = risks[:, 0] > 0
    ticks = [t for t in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, last) if 0 <= t <= last]
    groups = {"High risk": outcomes[is_high], "Low risk": outcomes[~is_high]}
    for row, ((name, group), colour) in enumerate(
        zip(groups.items(), FACTOR_COLOURS, strict=False)
    ):
        for time in ticks:
            table.text(time, -row, str((group[:, 0] >= time).sum()), ha="center", va="center")
        if len(group):
            curve = kaplan_meier(group)
            censored = np.unique(group[group[:, 1] == 0, 0])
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
    for group in groups:
        if not group["observed"]["ci"]:
            continue
        axes.plot([group["predicted"]] * 2, group["observed"]["ci"], color="C0", linewidth=1)
        axes.plot(group["predicted"], group["observed"]["value"], "o", color="C0")
    return svg_url(axes)


def main_chart(story: Story) -> Figure:
    """The one chart that shows how well a run did."""
    run = story.run
    truth, values = run.target.scores.arrays(story.scored_rows())
    if run.target.labels.family == "survival":
        return survival_figure(truth, values, run.label_column or "Time")
    if run.target.is_number:
        return scatter_figure(truth, values, run.label_column or "label")
    return roc_figure(truth, values, story.metrics["auc_by_class"])
