import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from pgcidl.evaluation.regression import NumberScores

METRICS = {name: metric.statistic for name, metric in NumberScores.metrics.items()}


def test_metrics_of_numbers_equal_scikit_learns():
    rng = np.random.default_rng(0)
    truth = 1e6 + rng.normal(size=30)
    values, counts = truth + rng.normal(size=30), rng.integers(3, size=30)
    expected = {
        "pearson_r": stats.pearsonr(truth.repeat(counts), values.repeat(counts)).statistic,
        "r2": reference.r2_score(truth, values, sample_weight=counts),
        "mean_absolute_error": reference.mean_absolute_error(truth, values, sample_weight=counts),
    }
    found = {n: m(1.0 * counts[None], truth, values[:, None])[0] for n, m in METRICS.items()}
    assert found == pytest.approx(expected)
    assert np.isnan(METRICS["pearson_r"](np.ones((1, 30)), truth, np.full((30, 1), 0.1)))
