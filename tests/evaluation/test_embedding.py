import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA

from pgcidl.evaluation import embedding


def test_eta_squared_of_two_classes_is_the_squared_correlation():
    truth = np.arange(30) % 2
    values = np.random.default_rng(0).normal(truth)
    found = embedding.one_way_anova(values, truth, np.arange(30))
    wanted = stats.pearsonr(values, truth)
    assert (found.eta_squared, found.p) == pytest.approx((wanted.statistic**2, wanted.pvalue))
    assert embedding.one_way_anova(1.0 * truth, truth, np.arange(30)) is None


def test_the_anova_of_three_classes_is_scipys():
    truth = np.array([0] * 9 + [1] * 4 + [2])
    values = np.random.default_rng(0).normal(truth)
    found = embedding.one_way_anova(values, truth, np.arange(14))
    wanted = stats.f_oneway(*(values[truth == label] for label in range(3)))
    assert (found.f, found.p) == pytest.approx(tuple(wanted))


@pytest.mark.parametrize("shape", [(6, 40), (40, 3)])
def test_the_plane_is_scikit_learns_pca_with_each_axis_farthest_slide_positive(shape):
    vectors = np.random.default_rng(0).normal(5, size=shape)
    found = embedding.principal_plane(vectors)
    wanted = PCA(2).fit_transform(vectors)
    np.testing.assert_allclose(found * np.sign(found[0] * wanted[0]), wanted, atol=1e-9)
    assert (found.max(0) > -found.min(0)).all()
    assert embedding.principal_plane(vectors[:, :1]).shape == (len(vectors), 2)


def test_copies_of_a_patients_slide_do_not_lower_the_p():
    truth = np.arange(12) % 2
    values = np.random.default_rng(0).normal(truth)
    rows = np.arange(12).repeat(np.arange(1, 13))
    once = embedding.one_way_anova(values, truth, np.arange(12))
    assert embedding.one_way_anova(values[rows], truth[rows], rows).p == pytest.approx(once.p)
