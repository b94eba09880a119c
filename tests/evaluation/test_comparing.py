import itertools

import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score

from pgcidl.evaluation.classification import accuracy, macro_auc
from pgcidl.evaluation.comparing import holm, one_way_anova, paired_difference, principal_plane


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


def test_eta_squared_of_two_classes_is_the_squared_correlation():
    truth = np.arange(30) % 2
    values = np.random.default_rng(0).normal(truth)
    found = one_way_anova(values, truth, np.arange(30))
    wanted = stats.pearsonr(values, truth)
    assert (found.eta_squared, found.p) == pytest.approx((wanted.statistic**2, wanted.pvalue))
    assert one_way_anova(1.0 * truth, truth, np.arange(30)) is None


def test_the_anova_of_three_classes_is_scipys():
    truth = np.array([0] * 9 + [1] * 4 + [2])
    values = np.random.default_rng(0).normal(truth)
    found = one_way_anova(values, truth, np.arange(14))
    wanted = stats.f_oneway(*(values[truth == label] for label in range(3)))
    assert (found.f, found.p) == pytest.approx(tuple(wanted))


@pytest.mark.parametrize("shape", [(6, 40), (40, 3)])
def test_the_plane_is_scikit_learns_pca_with_each_axis_farthest_slide_positive(shape):
    vectors = np.random.default_rng(0).normal(5, size=shape)
    found = principal_plane(vectors)
    wanted = PCA(2).fit_transform(vectors)
    np.testing.assert_allclose(found * np.sign(found[0] * wanted[0]), wanted, atol=1e-9)
    assert (found.max(0) > -found.min(0)).all()
    assert principal_plane(vectors[:, :1]).shape == (len(vectors), 2)


def test_copies_of_a_patients_slide_do_not_lower_the_p():
    truth = np.arange(12) % 2
    values = np.random.default_rng(0).normal(truth)
    rows = np.arange(12).repeat(np.arange(1, 13))
    once = one_way_anova(values, truth, np.arange(12))
    assert one_way_anova(values[rows], truth[rows], rows).p == pytest.approx(once.p)
