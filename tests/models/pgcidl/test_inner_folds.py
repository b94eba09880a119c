import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from pgcidl.models.bag import Bag
from pgcidl.models.pgcidl.cohort import INNER_FOLDS, Cohort
from pgcidl.models.pgcidl.evidence import Penalty, fit_evidence, untrained
from pgcidl.models.pgcidl.samples import Sampler
from pgcidl.models.summary import Origin


def surveyed(bags, labels):
    sampler = Sampler([b.tiles for b in bags], 8, bags[0].stored.shape[1], np.random.default_rng(0))
    return Cohort.surveyed(zip(bags, labels, strict=True), sampler)


def cohort_of(slides):
    """Each slide is its patient, its site and its label."""
    bags = [Bag(torch.randn(2, 3), origin=Origin(str(name), str(site))) for name, site, _ in slides]
    return surveyed(bags, [label for _, _, label in slides])[0]


def folds_of_each(groups, folds):
    found = {}
    for group, fold in zip(groups, folds.tolist(), strict=True):
        found.setdefault(group, set()).add(fold)
    return list(found.values())


any_slides = st.tuples(st.integers(0, 30), st.sampled_from(["", *"abcdefgh"]), st.integers(0, 1))


@given(slides=st.lists(any_slides, min_size=30, max_size=80))
def test_no_patient_is_parted_even_with_several_labels_or_sites(slides):
    cohort = cohort_of(slides)
    patients = [patient for patient, _, _ in slides]
    for folds in (cohort.folds_by_patient(), cohort.folds_by_site()):
        assert {len(own) for own in folds_of_each(patients, folds)} == {1}


def test_a_rare_class_is_in_every_fold():
    cohort = cohort_of([(n, "", int(n % 10 == 0)) for n in range(10 * INNER_FOLDS)])
    folds = cohort.folds_by_patient()
    assert folds.bincount().tolist() == [10] * INNER_FOLDS
    assert folds[cohort.labels == 1].bincount().tolist() == [1] * INNER_FOLDS


def test_sites_are_kept_whole_only_if_each_class_has_enough():
    many = cohort_of([(n, n // 6, n % 2) for n in range(6 * INNER_FOLDS)])
    assert {len(own) for own in folds_of_each(many.sites, many.folds_by_site())} == {1}
    few = cohort_of([(n, n // 10, n % 2) for n in range(30)])
    assert torch.equal(few.folds_by_site(), few.folds_by_patient())


@pytest.mark.parametrize("evens_sites", [False, True])
def test_each_copy_weighs_the_classes_equally_and_its_own_fold_not_at_all(evens_sites):
    cohort = cohort_of([(n, n % 3, int(n < 10)) for n in range(40)])
    folds = cohort.folds_by_patient()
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
    start = untrained(1, 5, cohort.folds_by_patient()).inner_copies(2)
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
