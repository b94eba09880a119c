import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from pgcidl.models.bag import Bag
from pgcidl.models.pgcidl.cohort import Cohort, site_directions
from pgcidl.models.pgcidl.evidence import Penalty, fit_evidence, untrained
from pgcidl.models.pgcidl.samples import Sampler
from pgcidl.models.training_set import Origin


def surveyed(bags, labels):
    sampler = Sampler([b.tiles for b in bags], 8, bags[0].stored.shape[1], np.random.default_rng(0))
    return Cohort.surveyed(zip(bags, labels, strict=True), sampler)


def cohort_of(slides):
    """Each slide is its patient, its site and its label."""
    bags = [Bag(torch.randn(2, 3), origin=Origin(str(name), str(site))) for name, site, _ in slides]
    return surveyed(bags, [label for _, _, label in slides])[0]


@pytest.mark.parametrize("evens_sites", [False, True])
def test_each_copy_weighs_the_classes_equally_and_its_own_fold_not_at_all(evens_sites):
    cohort = cohort_of([(n, n % 3, int(n < 10)) for n in range(40)])
    folds = cohort.folds
    weights = cohort.weights(cohort.labels, untrained(1, 3, folds).learners, evens_sites)
    assert not weights[torch.arange(40), folds].any()
    for label in (0, 1):
        np.testing.assert_allclose(weights[cohort.labels == label].sum(0), 0.5, atol=1e-6)


def test_a_site_counts_by_the_root_of_its_size():
    cohort = cohort_of([(n, n < 4, 0) for n in range(20)])
    weights = cohort.weights(cohort.labels, torch.ones(20, 1, dtype=torch.bool), True)
    assert weights[:4].sum().item() == pytest.approx(2 / (2 + 4))


def test_each_copy_is_scikit_learns_logistic_regression_on_the_slides_of_the_other_folds():
    features = torch.randn(80, 5) @ torch.randn(5, 5)
    labels = (features[:, 0] + torch.randn(80) > 0).long()
    bags = [Bag(row[None]) for row in features]
    cohort, tiles = surveyed(bags, labels.tolist())
    start = untrained(1, 5, cohort.folds).inner_copies(2)
    learns = start.learners

    def loss(evidence):
        signed = evidence.of(tiles)[..., 0] * (2 * labels - 1)[:, None, None]
        return (functional.softplus(-signed) * learns[:, None]).sum(0) / 80

    penalties = [Penalty(0.5, 0, 0), Penalty(0.02, 0, 0)]
    found = fit_evidence(loss, start, penalties, cohort)
    for number, penalty in enumerate(penalties):
        for copy, rows in enumerate(learns.T):
            wanted = LogisticRegression(C=1 / (2 * 80 * penalty.size), tol=1e-8)
            wanted.fit(features[rows], labels[rows])
            np.testing.assert_allclose(found.rows[number, copy], wanted.coef_, atol=0.02)
            np.testing.assert_allclose(found.biases[number, copy], wanted.intercept_, atol=0.02)


def site_covariance(*arguments):
    directions = site_directions(*arguments)
    return directions.T @ directions


def test_sites_are_compared_within_a_class_and_unknown_ones_are_left_out():
    means = torch.tensor([[1.0, 0], [3, 0], [6, 0], [0, 9], [50, 50]])
    found = site_covariance(means, [0, 0, 0, 1, 1], ["a", "a", "b", "c", ""])
    # The centres 2 and 6 weigh √2 and 1. A slide varies by 2 about its site's centre.
    between = 16 * 2**0.5 / (2**0.5 + 1)
    by_chance = 2 * (2**-0.5 + 1 + 1)
    np.testing.assert_allclose(
        found, [[(between - by_chance) / (2**0.5 + 2), 0], [0, 0]], atol=1e-12
    )


def test_what_chance_explains_is_not_taken_for_a_site():
    sites = [str(number // 2) for number in range(2000)]
    found = site_covariance(torch.randn(2000, 1), [0] * 2000, sites)
    assert found < 0.05  # the sites' means vary by 0.5


def test_without_known_sites_nothing_differs():
    assert not site_covariance(torch.randn(4, 3), [0, 0, 1, 1], [""] * 4).any()
