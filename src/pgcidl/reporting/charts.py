"""The report's charts, and the data of those that it also saves. The templates call them."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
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


def roc_data(truth: Indices, probabilities: Values, aucs: Mapping[str, Estimate]) -> pd.DataFrame:
    """An ROC curve for each class against the rest. `aucs` is in the order of the classes."""
    curves = []
    for index, (name, auc) in enumerate(aucs.items()):
        if auc["value"] is not None:
            false, true = roc_curve(truth == index, probabilities[:, index])
            curves.append(
                pd.DataFrame({"class": name, "specificity": 1 - false, "sensitivity": true})
            )
    return pd.concat(curves) if curves else pd.DataFrame({"class": []})


@figure_style()
def roc_figure(data: pd.DataFrame, aucs: Mapping[str, Estimate]) -> Figure:
    axes = square_axes("1 − specificity", "Sensitivity", diagonal=True)
    lines = []
    labels = []
    for name, curve in data.groupby("class", sort=False):
        lines += axes.plot(1 - curve["specificity"], curve["sensitivity"], linewidth=2, alpha=0.85)
        labels.append(f"{name} (AUC {aucs[str(name)]['value']:.3f})")
    if len(lines) <= _MOST_IN_A_LEGEND:
        axes.legend(lines, labels, loc="lower right")
    return cast(Figure, axes.figure)


def reliability_data(truth: Indices, probabilities: Values) -> pd.DataFrame:
    """For each bin of the top probability, its mean, the share of right answers, and the count."""
    confidence = probabilities.max(1)
    answers = pd.DataFrame(
        {"probability": confidence, "share_right": probabilities.argmax(1) == truth}
    )
    bins = answers.groupby(confidence_bins(confidence))
    return bins.mean().assign(n=bins.size())


@figure_style()
def reliability_figure(data: pd.DataFrame) -> Figure:
    axes = square_axes("Probability of the predicted class", "Share right", diagonal=True)
    axes.plot(data["probability"], data["share_right"], "o", color="C0")
    for x, y, count in data.itertuples(index=False):
        axes.annotate(str(count), (x, y), xytext=(0, 6), textcoords="offset points", ha="center")
    return cast(Figure, axes.figure)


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


@figure_style()
def svg_of(figure: Figure) -> bytes:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def svg_url(axes: Axes) -> str:
    """The whole figure that these axes are part of."""
    return data_url("svg+xml", svg_of(cast(Figure, axes.figure)))


def scatter_data(truth: Values, values: Values) -> pd.DataFrame:
    return pd.DataFrame({"label": truth, "prediction": values[:, 0]})


@figure_style()
def scatter_figure(truth: Values, values: Values, name: str) -> Figure:
    axes = square_axes(f"True {name}", f"Predicted {name}", diagonal=False)
    ends = min(truth.min(), values.min()), max(truth.max(), values.max())
    axes.plot(ends, ends, color="0.7", linestyle=":")
    is_many = len(truth) > _MAX_VECTOR_POINTS
    axes.plot(truth, values[:, 0], "o", markersize=3.5, alpha=0.6, mew=0, rasterized=is_many)
    return cast(Figure, axes.figure)


def survival_data(outcomes: Values, risks: Values) -> pd.DataFrame:
    """The Kaplan-Meier curve of each risk group, at each time of an event or a censoring."""
    curves = []
    for name, group in _risk_groups(outcomes, risks).items():
        if len(group):
            times, time_of = np.unique(group[:, 0], return_inverse=True)
            leaving = np.bincount(time_of)
            events = np.bincount(time_of, group[:, 1]).astype(int)
            curve = {
                "group": name,
                "time": times,
                "at_risk": leaving[::-1].cumsum()[::-1],
                "events": events,
                "censored": leaving - events,
                "survival": kaplan_meier(group).at(times),
            }
            curves.append(pd.DataFrame(curve))
    return pd.concat(curves)


def _risk_groups(outcomes: Values, risks: Values) -> dict[str, Values]:
    is_high = risks[:, 0] > 0
    return {"High risk": outcomes[is_high], "Low risk": outcomes[~is_high]}


@figure_style()
def survival_figure(outcomes: Values, risks: Values, time_name: str) -> Figure:
    """Kaplan-Meier curves of the two risk groups, above their numbers at risk."""
    figure = NotebookFigure(figsize=(4.8, 4.8), layout="constrained")
    axes, table = figure.subplots(2, sharex=True, height_ratios=(6, 1))
    last = outcomes[:, 0].max()
    ticks = [t for t in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, last) if 0 <= t <= last]
    groups = _risk_groups(outcomes, risks)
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


def horizon_data(groups: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Each group's predicted and observed survival at the horizon, if that has an interval."""
    rows = [
        (group["predicted"], group["observed"]["value"], *group["observed"]["ci"])
        for group in groups
        if group["observed"]["ci"]
    ]
    return pd.DataFrame(rows, columns=["predicted", "observed", "low", "high"])


@figure_style()
def horizon_figure(data: pd.DataFrame) -> Figure:
    axes = square_axes("Predicted chance of no event", "Observed share", diagonal=True)
    axes.vlines(data["predicted"], data["low"], data["high"], color="C0", linewidth=1)
    axes.plot(data["predicted"], data["observed"], "o", color="C0")
    return cast(Figure, axes.figure)


def curve_data(curve: Mapping[str, Any]) -> pd.DataFrame:
    """The main score with its interval, for each number of training patients."""
    rows = []
    for point in curve["points"]:
        score = point[curve["metric"]]
        rows.append((point["training_patients"], score["value"], *(score["ci"] or (None, None))))
    table = pd.DataFrame(rows, columns=["training_patients", "value", "low", "high"])
    return table.astype(dict.fromkeys(("value", "low", "high"), float))


@figure_style()
def curve_figure(data: pd.DataFrame, title: str) -> Figure:
    figure = Figure(figsize=(4.6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Training patients", ylabel=title)
    patients = data["training_patients"]
    axes.plot(patients, data["value"], "o-", color="C0")
    axes.vlines(patients, data["low"], data["high"], color="C0", linewidth=1)
    axes.set_xticks(patients)
    axes.set_xlim(left=0)
    return figure


def main_chart(story: Story) -> Figure:
    """The one chart that shows how well a run did."""
    run = story.run
    truth, values = run.target.scores.arrays(story.scored_rows())
    if run.target.labels.family == "survival":
        return survival_figure(truth, values, run.label_column or "Time")
    if run.target.is_number:
        return scatter_figure(truth, values, run.label_column or "label")
    aucs = story.metrics["auc_by_class"]
    return roc_figure(roc_data(truth, values, aucs), aucs)
