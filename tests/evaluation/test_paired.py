import itertools

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from pgcidl.evaluation.classification import accuracy, macro_auc
from pgcidl.evaluation.comparing import holm, paired_difference


def two_columns(chances):
    return np.c_[1 - chances, chances]


def test_for_accuracy_the_p_value_is_mcnemars():
    truth = np.ones(40, int)
    first, second = (two_columns(1.0 * right) for right in (np.arange(40) < 28, np.arange(40) > 3))
    found = paired_difference(accuracy, truth, first, second, np.arange(40), False)
    assert found.value == pytest.approx(8 / 40)
    assert found.p == pytest.approx(stats.binomtest(4, 16).pvalue, abs=0.006)
    assert found.ci[0] < found.value < found.ci[1]


def test_for_the_auc_it_is_that_of_all_swaps_of_whole_patients():
    rng, patients = np.random.default_rng(1), np.arange(7).repeat(2)
    truth = patients % 2
    first, second = rng.random(14), (rng.random(14) + 0.6 * truth) / 2
    ranks = np.array([stats.rankdata(first), stats.rankdata(second)])
    gaps = [
        np.diff([roc_auc_score(truth, ranks[side, range(14)]) for side in (swap, 1 - swap)])[0]
        for swap in np.array(list(itertools.product((0, 1), repeat=7)))[:, patients]
    ]
    found = paired_difference(
        macro_auc, truth, two_columns(first), two_columns(second), patients, False
    )
    assert found.value == pytest.approx(gaps[0])
    assert found.p == pytest.approx(np.mean(np.abs(gaps) >= abs(gaps[0]) - 1e-9), abs=0.01)


def test_cross_validation_doubles_the_variance_of_the_difference():
    truth = np.ones(200, int)
    first = two_columns(1.0 * (np.arange(200) < 140))
    second = two_columns(1.0 * (np.arange(200) >= 40))
    plain = paired_difference(accuracy, truth, first, second, np.arange(200), False)
    widened = paired_difference(accuracy, truth, first, second, np.arange(200), True)
    assert np.ptp(widened.ci) == pytest.approx(np.sqrt(2) * np.ptp(plain.ci))
    # Of 100 differing answers, 60 favour the second. A lead of 20 / √2 needs 58.
    assert widened.p == pytest.approx(stats.binomtest(58, 100).pvalue, abs=0.01)


def test_holms_correction():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
