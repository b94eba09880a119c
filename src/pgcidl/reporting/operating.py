"""What is shown of the operating points and the calibration line: charts, and sentences."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pgcidl.evaluation.calibration_line import IN_THE_LARGE, INTERCEPT, SLOPE
from pgcidl.evaluation.intervals import Estimate, Indices, Values
from pgcidl.evaluation.operating import at_thresholds
from pgcidl.formats import Record
from pgcidl.reporting.charts import NotebookFigure
from pgcidl.reporting.story import Story, interval_text
from pgcidl.reporting.style import figure_style

RATES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
_LINE_TITLES = {SLOPE: "Slope", INTERCEPT: "Intercept", IN_THE_LARGE: "Intercept at a slope of 1"}
_RATE_THRESHOLDS = np.arange(201) / 200
_DECISION_THRESHOLDS = np.arange(1, 100) / 100
_NEARLY_ONE = 0.99


class Point(NamedTuple):
    """One way of calling slides: its rule and its threshold in words, and its scores."""

    rule: str
    threshold: str
    scores: Record


def points(story: Story) -> list[Point]:
    """The model's own call, and that of `--sensitivity` if it is another."""
    found = story.metrics.get("operating_points")
    if not found:
        return []
    model = story.run.model
    for_sensitivity = f"set on training slides for a sensitivity of {model.sensitivity}"
    if not found["is_moved"]:
        rule = "the likelier class"
    elif model.sensitivity:
        rule = for_sensitivity
    else:
        rule = (
            f"set on training slides for at most {100 * (model.false_alarms or 0):g}% false alarms"
        )
    calls = {f"Prediction: {rule}": found["prediction"]}
    if found["threshold_call"] and not found["is_moved"]:
        calls[f"Second call: {for_sensitivity}"] = found["threshold_call"]
    return [Point(name, _threshold_text(scores), scores) for name, scores in calls.items()]


def _threshold_text(point: Record) -> str:
    thresholds = point["thresholds"]
    if not thresholds:
        return "none for a patient"
    if len(thresholds) == 1:
        return _probability_text(thresholds[0])
    return f"{_probability_text(thresholds[0])} to {_probability_text(thresholds[-1])}, by fold"


def _probability_text(value: float) -> str:
    """Three digits, or enough to tell it from 1."""
    if value < _NEARLY_ONE:
        return f"{value:.3g}"
    return f"{1 - float(f'{1 - value:.2g}'):.15g}"


def line_rows(metrics: Record) -> dict[str, dict[str, Estimate]]:
    """The calibration line's estimates by their titles: for each class, or else under ""."""
    if f"{SLOPE}_by_class" not in metrics:
        line = {title: metrics[key] for key, title in _LINE_TITLES.items() if key in metrics}
        return {"": line} if line else {}
    return {
        name: {title: metrics[f"{key}_by_class"][name] for key, title in _LINE_TITLES.items()}
        for name in metrics["classes"]
    }


def console_lines(story: Story) -> Iterator[str]:
    metrics = story.metrics
    slope = metrics.get(SLOPE)
    if slope and slope["value"] is not None:
        interval = interval_text(slope["ci"], metrics["n_patients"]) or "no interval"
        yield f"Calibration slope: {slope['value']:.3f} ({interval}); 1 is ideal."
    for point in points(story):
        values = {title: point.scores[key]["value"] for key, title in RATES.items()}
        rates = [f"{title} {value:.3f}" for title, value in values.items() if value is not None]
        positive = metrics["operating_points"]["positive_class"]
        yield f"{point.rule}. Threshold for {positive}: {point.threshold}."
        yield f"  {', '.join(rates)}, at a prevalence of {point.scores['prevalence']:.1%}"


def methods(story: Story) -> Iterator[str]:
    metrics = story.metrics
    if found := metrics.get("operating_points"):
        yield (
            f"The positive class was {found['positive_class']}. No threshold was tuned to the "
            "reported scores, and predictive values are for this cohort's prevalence."
        )
    if not line_rows(metrics):
        return
    doubled = ", doubled for cross-validation" if story.scoring.cross_validated else ""
    if story.run.target.labels.family == "survival":
        yield (
            "The calibration slope was Cox's coefficient of the predicted log cumulative hazard, "
            f"with a Wald interval from the model's variance{doubled}."
        )
        return
    regression = "logistic regression of the label on the logit of its probability"
    if story.run.target.is_number:
        regression = "linear regression of the label on the prediction"
    each = "" if SLOPE in metrics else ", for each class against the rest"
    yield (
        f"The calibration slope and intercept came from a {regression}{each}, with t intervals "
        f"from the larger of the model's variance and one clustered by patient{doubled}."
    )


def rates_data(truth: Indices, probabilities: Values, metrics: Record) -> pd.DataFrame:
    """The sensitivity, specificity and predictive values at thresholds from 0 to 1."""
    table = _at_thresholds(truth, probabilities, metrics, _RATE_THRESHOLDS)
    return table[["threshold", *RATES]]


def decision_data(truth: Indices, probabilities: Values, metrics: Record) -> pd.DataFrame:
    """The net benefit of treating by the model, of treating all, and of treating none."""
    by_model = _at_thresholds(truth, probabilities, metrics, _DECISION_THRESHOLDS)
    of_all = _at_thresholds(truth, np.ones_like(probabilities), metrics, _DECISION_THRESHOLDS)
    return pd.DataFrame(
        {
            "threshold": _DECISION_THRESHOLDS,
            "model": by_model["net_benefit"],
            "treat_all": of_all["net_benefit"],
            "treat_none": 0.0,
        }
    )


def _at_thresholds(
    truth: Indices, probabilities: Values, metrics: Record, thresholds: Values
) -> pd.DataFrame:
    positive = metrics["classes"].index(metrics["operating_points"]["positive_class"])
    return pd.DataFrame(at_thresholds(truth == positive, probabilities[:, positive], thresholds))


@figure_style()
def rates_figure(data: pd.DataFrame, positive_class: str) -> Figure:
    """The chart of `rates_data`."""
    figure, axes = _threshold_axes(positive_class, "Share of right calls")
    styles = ("C1", "-"), ("C0", "-"), ("C1", "--"), ("C0", "--")
    for (key, title), (colour, dashes) in zip(RATES.items(), styles, strict=True):
        axes.plot(data["threshold"], data[key], dashes, color=colour, label=title)
    axes.set_ylim(-0.02, 1.02)
    figure.legend(loc="upper center", ncols=4, columnspacing=1, handlelength=1.6, fontsize=9)
    return figure


@figure_style()
def decision_figure(data: pd.DataFrame, positive_class: str) -> Figure:
    """The chart of `decision_data`."""
    figure, axes = _threshold_axes(positive_class, "Net benefit")
    axes.plot(data["threshold"], data["model"], color="C0", linewidth=2, label="By the model")
    axes.plot(data["threshold"], data["treat_all"], "--", color="0.4", label="Treat all")
    axes.plot(data["threshold"], data["treat_none"], ":", color="0.4", label="Treat none")
    top = max(data["model"].max(), data["treat_all"].max(), 0.01)
    axes.set_ylim(-0.25 * top, 1.08 * top)  # treating all falls without bound
    axes.locator_params("y", nbins=5, steps=[1, 2, 5, 10])
    figure.legend(loc="upper center", ncols=3, columnspacing=1, fontsize=9)
    return figure


def _threshold_axes(positive_class: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = NotebookFigure(figsize=(4.8, 4.0))
    axes = figure.add_axes((0.17, 0.12, 0.8, 0.79))  # fixed margins halve the drawing
    axes.set(xlim=(0, 1), xlabel=f"Threshold on the probability of {positive_class}", ylabel=ylabel)
    return figure, axes
