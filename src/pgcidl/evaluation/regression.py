"""The scores of a predicted number. Each statistic takes `truth` (N,) and `values` (N, 1)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pgcidl.evaluation.intervals import Indices, Statistic, Values, estimate_ratio, ratio
from pgcidl.evaluation.scores import Metric, Scores, mean_of_rows, within_sites
from pgcidl.results.answers import NumberAnswer, Prediction


def pearson_r(counts: Values, truth: Values, values: Values) -> Values:
    return correlation(sums_of_products(counts, truth, values))


def sums_of_products(counts: Values, truth: Values, values: Values) -> Values:
    """The centred sums of truth × value, truth² and value²: (3, R)."""
    predicted = values[:, 0]
    factors = (truth, predicted), (truth, truth), (predicted, predicted)
    return np.array([_centred_sum(counts, first, second) for first, second in factors])


def correlation(sums: Values) -> Values:
    """Pearson's r from `sums_of_products`."""
    return ratio(sums[0], np.sqrt((sums[1] * sums[2]).clip(0))).clip(-1, 1)


def r2(counts: Values, truth: Values, values: Values) -> Values:
    """The share of the labels' variance that is explained. It is negative if the mean is better."""
    errors = counts @ np.square(values[:, 0] - truth)
    return 1 - ratio(errors, _centred_sum(counts, truth, truth))


def mean_absolute_error(counts: Values, truth: Values, values: Values) -> Values:
    return counts @ np.abs(values[:, 0] - truth) / counts.sum(1)


def _centred_sum(counts: Values, first: Values, second: Values) -> Values:
    """The sum of products about the means. It is exactly 0 where either side is constant."""
    first = first - first[0]
    second = second - second[0]
    products = counts @ (first * second)
    centred = products - (counts @ first) * (counts @ second) / counts.sum(1).clip(1)
    return np.where(np.abs(centred) > 1e-12 * np.abs(products), centred, 0)


@dataclass(frozen=True)
class NumberScores(Scores):
    metrics: ClassVar[Mapping[str, Metric]] = {
        "pearson_r": Metric(
            "Pearson r",
            pearson_r,
            "Pearson r says how closely the predictions follow the labels: 0 is chance and 1 is "
            "perfect.",
        ),
        "r2": Metric("R²", r2, "R² is the share of the labels' variance that they explain."),
        "mean_absolute_error": Metric(
            "Mean absolute error", mean_absolute_error, "The error is in the labels' own unit."
        ),
    }
    main = "pearson_r"
    compared = ("mean_absolute_error", "r2", "pearson_r")
    chance = 0.0

    def residuals(self, truth: Values) -> Values:
        return truth[:, None] - truth.mean()

    def within(self, sites: Indices) -> Statistic:
        return within_sites(sites, sums_of_products, correlation)

    def why_undefined(self, rows: Sequence[Prediction]) -> str:
        alike = "label" if len({row.truth for row in rows}) == 1 else "prediction"
        return f"all have the same {alike}"

    def details(self, rows: Sequence[Prediction], cross_validated: bool) -> dict[str, Any]:
        hits = []
        widths = []
        for row in rows:
            if isinstance(row.answer, NumberAnswer) and row.answer.interval:
                low, high = row.answer.interval
                hits.append((row.patient, not row.is_wrong, 1))
                widths.append((row.patient, high - low, 1))
        conformal = {"coverage": estimate_ratio(hits), "width": estimate_ratio(widths)}
        return {"conformal": {"n": len(hits), **conformal}}

    def joined_answer(self, answers: Sequence[NumberAnswer]) -> NumberAnswer:
        (value,) = mean_of_rows([answer.values for answer in answers])
        intervals = [answer.interval for answer in answers if answer.interval]
        if not intervals:
            return NumberAnswer(prediction=value)
        low, high = mean_of_rows(intervals)
        return NumberAnswer(prediction=value, interval=(low, high))
