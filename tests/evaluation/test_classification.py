import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk

from pgcidl.evaluation.classification import (
    ClassScores,
    GradeScores,
    class_auc,
    roc_curve,
    sensitivity,
    specificity,
)
from pgcidl.evaluation.intervals import estimate, exact_if_perfect, widen_near_perfect

METRICS = {name: metric.statistic for name, metric in ClassScores.metrics.items()}
GRADE_METRICS = {name: metric.statistic for name, metric in GradeScores.metrics.items()}


def predictions(seed, slides, classes):
    """Coarse probabilities, so that ties occur."""
    rng = np.random.default_rng(seed)
    truth = np.arange(slides) % classes
    votes = rng.integers(1, 6, (slides, classes)) + 2 * np.eye(classes)[truth]
    return truth, votes / votes.sum(1, keepdims=True)


@given(seed=st.integers(0, 10**6), slides=st.integers(4, 50))
def test_the_roc_curve_is_scikit_learns_with_every_threshold(seed, slides):
    truth, probabilities = predictions(seed, slides, 2)
    wanted = sk.roc_curve(truth, probabilities[:, 1], drop_intermediate=False)[:2]
    np.testing.assert_allclose(roc_curve(truth == 1, probabilities[:, 1]), wanted)


def binned_gap(confidence, right):
    bins = (confidence * 10).astype(int)
    return sum((bins == n).mean() * abs((confidence - right)[bins == n].mean()) for n in set(bins))


@given(seed=st.integers(0, 10**6), slides=st.integers(4, 50), classes=st.integers(2, 4))
def test_metrics_of_a_resample_equal_scikit_learns_on_the_repeated_slides(seed, slides, classes):
    truth, probabilities = predictions(seed, slides, classes)
    counts = np.random.default_rng(seed).integers(0, 3, slides) + (np.arange(slides) < classes)
    y, p = truth.repeat(counts), probabilities.repeat(counts, axis=0)
    wanted = {
        "auc": sk.roc_auc_score(np.eye(classes)[y], p, average="macro"),
        "auc_micro": sk.roc_auc_score(np.eye(classes)[y], p, average="micro"),
        "accuracy": sk.accuracy_score(y, p.argmax(1)),
        "weighted_f1": sk.f1_score(y, p.argmax(1), average="weighted"),
        "balanced_accuracy": sk.balanced_accuracy_score(y, p.argmax(1)),
        "average_precision": sk.average_precision_score(np.eye(classes)[y], p),
        "quadratic_kappa": sk.cohen_kappa_score(y, p.argmax(1), weights="quadratic"),
        "mean_absolute_error": sk.mean_absolute_error(y, p.argmax(1)),
        "sensitivity": sk.recall_score(y == 1, p.argmax(1) == 1),
        "specificity": sk.recall_score(y != 1, p.argmax(1) != 1),
        "brier": sk.brier_score_loss(y, p),
        "calibration_error": binned_gap(p.max(1), p.argmax(1) == y),
    }
    metrics = GRADE_METRICS | {"sensitivity": sensitivity(1), "specificity": specificity(1)}
    found = {n: f(counts[None].astype(float), truth, probabilities)[0] for n, f in metrics.items()}
    assert found == pytest.approx(wanted)


def test_the_interval_of_accuracy_is_the_binomial_one():
    truth, probabilities = predictions(0, 300, 2)
    accuracy = estimate(METRICS, truth, probabilities, np.arange(300))["accuracy"]
    wanted = np.array(stats.binom.interval(0.95, 300, accuracy["value"])) / 300
    assert accuracy["ci"] == pytest.approx(wanted, abs=0.007)


def test_the_interval_of_an_auc_is_scipys_bca_one_a_little_widened():
    truth = np.arange(60) % 2
    scores = np.random.default_rng(0).normal(1.8 * truth)
    found = estimate({"auc": class_auc(1)}, truth, np.c_[-scores, scores], np.arange(60))["auc"]
    sides = scores[truth == 1], scores[truth == 0]

    def auc(ones, zeros, axis):
        return (ones[..., None] > zeros[..., None, :]).mean((-1, -2))

    wanted = stats.bootstrap(sides, auc, confidence_level=0.956, n_resamples=5000, rng=0)
    assert found["ci"] == pytest.approx(wanted.confidence_interval, abs=0.012)


def test_copies_of_a_patients_slide_do_not_narrow_the_interval():
    truth, probabilities = predictions(0, 30, 2)
    single = estimate(METRICS, truth, probabilities, np.arange(30))
    copied = estimate(METRICS, truth.repeat(5), probabilities.repeat(5, 0), np.arange(30).repeat(5))
    for name in METRICS:
        assert copied[name]["ci"] == pytest.approx(single[name]["ci"])


@pytest.mark.parametrize("name", ["auc", "weighted_f1", "balanced_accuracy", "quadratic_kappa"])
def test_one_class_alone_has_no_score_that_compares_classes(name):
    truth, probabilities = predictions(0, 30, 3)
    metric = GRADE_METRICS[name]
    assert np.isnan(metric(np.ones((1, 30)), 0 * truth, probabilities))
    assert np.isnan(metric(1.0 * (truth == 0)[None], truth, probabilities))


def test_a_resample_that_loses_a_class_is_scored_on_the_others():
    truth, probabilities = predictions(0, 30, 3)
    kept = truth < 2
    aucs = [sk.roc_auc_score(truth[kept] == n, probabilities[kept, n]) for n in range(2)]
    assert METRICS["auc"](1.0 * kept[None], truth, probabilities) == pytest.approx(np.mean(aucs))
    assert np.isnan(METRICS["auc"](np.ones((1, 20)), truth[kept], probabilities[kept]))


def test_many_tiny_classes_have_intervals():
    truth = np.arange(60) % 30
    noise = np.random.default_rng(0).random((60, 30))
    low, high = estimate(METRICS, truth, noise, np.arange(60))["auc"]["ci"]
    assert low < 0.5 < high and high - low > 0.1


def test_a_nearly_perfect_share_is_no_surer_than_a_perfect_one():
    exact = stats.binomtest(16, 16).proportion_ci()
    assert exact_if_perfect({"value": 1.0, "ci": [1.0, 1.0]}, 16)["ci"] == pytest.approx(exact)
    nearly = widen_near_perfect({"value": 0.99, "ci": [0.97, 1.0]}, 16)
    assert nearly["ci"] == pytest.approx(exact)
    assert widen_near_perfect({"value": 0.8, "ci": [0.6, 0.9]}, 16)["ci"] == [0.6, 0.9]
