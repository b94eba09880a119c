import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA

from pgcidl.evaluation import embedding


def test_eta_squared_of_two_classes_is_the_squared_correlation():
    truth = np.arange(30) % 2
    values = np.random.default_rng(0).normal(truth)
    found, wanted = embedding.one_way_anova(values, truth), stats.pearsonr(values, truth)
    assert (found.eta_squared, found.p) == pytest.approx((wanted.statistic**2, wanted.pvalue))
    assert embedding.one_way_anova(1.0 * truth, truth) is None


def test_umap_keeps_two_clusters_apart(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # compiling takes a minute
    truth = np.arange(8) % 2
    vectors = np.random.default_rng(0).normal(20 * truth[:, None], size=(8, 5))
    monkeypatch.setattr(embedding, "_NEIGHBOURS", 3)
    assert embedding.method() == "UMAP"
    assert embedding.one_way_anova(embedding.embedded(vectors, 1)[:, 0], truth).eta_squared > 0.8


@pytest.mark.parametrize("shape", [(6, 40), (40, 3)])
def test_without_umap_the_plane_is_scikit_learns_pca_up_to_each_axis_sign(monkeypatch, shape):
    monkeypatch.setattr(embedding, "method", lambda: "PCA")
    vectors = np.random.default_rng(0).normal(5, size=shape)
    found, wanted = embedding.embedded(vectors, 2), PCA(2).fit_transform(vectors)
    np.testing.assert_allclose(found * np.sign(found[0] * wanted[0]), wanted, atol=1e-9)
    assert embedding.embedded(vectors[:, :1], 2).shape == (len(vectors), 2)
