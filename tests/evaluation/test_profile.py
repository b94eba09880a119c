import numpy as np
import pytest
from scipy.spatial.distance import mahalanobis
from sklearn.decomposition import PCA

from pgcidl.evaluation.profile import fit_profile


@pytest.mark.parametrize(("slides", "features"), [(40, 60), (60, 40)])
def test_unlikeness_is_the_mahalanobis_distance_under_the_main_axes(slides, features):
    means = np.random.default_rng(0).normal(size=(slides + 9, features))
    means[:, :5] += 3 * means[:, [5]]
    moments = np.stack([means, means**2 + 1], 1)
    profile = fit_profile(moments[:slides], moments[slides:])

    training = means[:slides]
    offsets = (means - training.mean(0)) / np.sqrt(training.var(0) + 1)
    pca = PCA().fit(offsets[:slides])
    axes = pca.components_[:8]
    covariance = axes.T * pca.explained_variance_[:8] @ axes
    covariance += np.eye(features) * pca.explained_variance_[8:].sum() / features
    wanted = [mahalanobis(own, 0 * own, np.linalg.inv(covariance)) for own in offsets[slides:]]
    found = [profile.unlikeness(own) for own in moments[slides:]]
    np.testing.assert_allclose(found, np.divide(wanted, 2 * np.percentile(wanted, 95)))
