from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_score, recall_score
from support import answer_of

from pgcidl.evaluation.classification import ClassScores
from pgcidl.evaluation.operating import chosen_points, operating_table, positive_index
from pgcidl.evaluation.regression import NumberScores
from pgcidl.results.answers import Prediction

SCORES = ClassScores(("no", "yes"))


def rates_by_sklearn(truth, called):
    options = {"zero_division": np.nan}
    return {
        "sensitivity": recall_score(truth, called, **options),
        "specificity": recall_score(~truth, ~called, **options),
        "ppv": precision_score(truth, called, **options),
        "npv": precision_score(~truth, ~called, **options),
    }


def cohort(thresholds):
    """Forty slides of twenty patients, which take turns at the thresholds."""
    rng = np.random.default_rng(0)
    rows = []
    for number, chance in enumerate(rng.random(40).round(1)):
        truth = int(rng.random() < chance)
        threshold = thresholds[number % len(thresholds)]
        answer = replace(
            answer_of(no=1 - chance, yes=chance),
            prediction=SCORES.classes[int(chance >= threshold)],
            prediction_threshold=threshold,
        )
        label = SCORES.classes[truth]
        rows.append(
            Prediction(f"s{number}", f"p{number // 2}", "", "", label, truth, answer=answer)
        )
    return rows, {row.slide_id: SimpleNamespace(answer=row.answer) for row in rows}


def test_the_table_is_scikit_learns_with_ties_at_the_threshold():
    truth, values = SCORES.arrays(cohort([0.5])[0])
    truth = truth == 1
    table = operating_table(truth, values[:, 1])
    assert {*values[:, 1], 0, 0.5, 1} <= set(table["threshold"])
    for index, threshold in enumerate(table["threshold"]):
        called = values[:, 1] >= threshold
        expected = rates_by_sklearn(truth, called)
        names = "true_negatives", "false_positives", "false_negatives", "true_positives"
        expected |= dict(zip(names, confusion_matrix(truth, called).ravel(), strict=True))
        worth = np.where(truth, 1, -threshold / (1 - threshold)) if threshold < 1 else np.nan
        expected["net_benefit"] = np.mean(called * worth)
        found = {name: table[name][index] for name in expected}
        assert found == pytest.approx(expected, nan_ok=True)
    assert np.isnan(table["npv"][0])


def test_the_positive_class_is_the_one_that_is_not_normal_or_else_the_second():
    assert [positive_index(SCORES, normal) for normal in ("no", "yes", None)] == [1, 0, 1]
    assert positive_index(ClassScores(("a", "b", "c")), "a") is None
    assert positive_index(NumberScores(), None) is None


@pytest.mark.parametrize(("thresholds", "single"), [([0.3], 0.3), ([0.2, 0.6], None)])
def test_the_chosen_point_has_each_folds_threshold_and_the_pooled_calls(thresholds, single):
    rows, slides = cohort(thresholds)
    point = chosen_points(rows, slides, "yes")["prediction"]
    assert (point["threshold"], point["thresholds"]) == (single, thresholds)
    truth = np.array([row.label == "yes" for row in rows])
    expected = rates_by_sklearn(truth, np.array([row.prediction == "yes" for row in rows]))
    assert {name: point[name]["value"] for name in expected} == pytest.approx(expected)
    assert point["sensitivity"] == SCORES.details(rows, False)["sensitivity_by_class"]["yes"]


def test_no_threshold_is_stated_that_would_give_other_calls():
    rows, slides = cohort([0.3])
    rows[0] = replace(rows[0], answer=answer_of(no=0.6, yes=0.4))  # as a patient's slides join
    point = chosen_points(rows, slides, "yes")["prediction"]
    assert (point["threshold"], point["thresholds"]) == (None, [])
