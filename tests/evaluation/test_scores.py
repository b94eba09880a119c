import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcidl.evaluation.classification import ClassScores
from pgcidl.evaluation.regression import NumberScores
from pgcidl.evaluation.scores import site_alone
from pgcidl.evaluation.survival import SurvivalScores

TWO_CLASSES = ClassScores(("a", "b"))
SURVIVAL = SurvivalScores(horizon=1)


def concordance(pairs, scores):
    """The share of the pairs in which the first has the higher score."""
    credits = [(1 + np.sign(scores[first] - scores[second])) / 2 for first, second in pairs]
    return np.mean(credits) if credits else np.nan


def pairs_within(sites):
    pairs = itertools.permutations(range(len(sites)), 2)
    return [(one, other) for one, other in pairs if sites[one] == sites[other]]


def plain_auc(truth, values, sites):
    aucs = []
    for label, scores in enumerate(values.T):
        pairs = [(a, b) for a, b in pairs_within(sites) if truth[a] == label != truth[b]]
        aucs += [concordance(pairs, scores)] if pairs else []
    return np.mean(aucs) if aucs else np.nan


def plain_c_index(truth, values, sites):
    order = [(time, not event) for time, event in truth]
    pairs = [(a, b) for a, b in pairs_within(sites) if truth[a, 1] and order[a] < order[b]]
    return concordance(pairs, values[:, 0])


def plain_r(truth, values, sites):
    both = np.c_[truth, values]
    centred = np.array([both[row] - both[sites == site].mean(0) for row, site in enumerate(sites)])
    return np.corrcoef(centred.T)[0, 1] if centred.any(0).all() else np.nan


@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 8))
def test_scores_within_sites_equal_plain_ones_in_any_resample(seed, count, site_count):
    rng = np.random.default_rng(seed)
    sites = rng.integers(site_count, size=count)
    counts = rng.integers(3, size=count) + (np.arange(count) == 0)
    rows = np.arange(count).repeat(counts)
    values = 1.0 * rng.integers(5, size=(count, 3))
    labels = rng.integers(3, size=count)
    for scores, plain, truth, given_values in (
        (ClassScores(("a", "b", "c")), plain_auc, labels, values),
        (SURVIVAL, plain_c_index, 1.0 * np.c_[labels, rng.random(count) < 0.6], values[:, :1]),
        (NumberScores(), plain_r, 1.0 * labels, values[:, :1]),
    ):
        found = scores.within(sites)(1.0 * counts[None], truth, given_values)[0]
        wanted = plain(truth[rows], given_values[rows], sites[rows])
        assert found == pytest.approx(wanted, nan_ok=True, abs=1e-9)


def test_sites_with_one_class_each_have_no_auc_within():
    truth = np.arange(20) % 2
    assert np.isnan(TWO_CLASSES.within(truth)(np.ones((1, 20)), truth, np.eye(2)[truth]))


def of_classes(truth, sites, patients=None):
    patients = np.arange(len(truth)) if patients is None else patients
    return site_alone(TWO_CLASSES, truth, sites, patients)


def test_the_site_alone_has_the_auc_that_it_would_have_on_new_patients():
    patients = np.arange(400).repeat(2)
    truth = patients % 2
    found = of_classes(truth, (patients + (patients % 5 == 0)) % 2, patients)
    assert found.value == pytest.approx(0.8, abs=0.01) and found.p < 0.01
    assert of_classes(truth, truth, patients).value == 1


def test_many_small_sites_that_say_nothing_score_at_chance():
    rng = np.random.default_rng(0)
    found = [of_classes(np.arange(120) % 2, rng.integers(40, size=120)) for _ in range(60)]
    assert np.mean([score.value for score in found]) == pytest.approx(0.5, abs=0.025)


def test_a_site_for_each_patient_says_nothing_and_one_site_has_no_score():
    patients = np.arange(60).repeat(2)
    assert of_classes(patients % 2, patients, patients) == (0.5, 1)
    assert of_classes(patients % 2, 0 * patients, patients) is None


def test_the_site_alone_predicts_numbers_and_survival():
    rng = np.random.default_rng(0)
    patients = np.arange(200)
    sites = patients % 4
    numbers = rng.normal(sites)
    found = site_alone(NumberScores(), numbers, sites, patients)
    assert found.value == pytest.approx(np.corrcoef(numbers, sites)[0, 1], abs=0.03)
    outcomes = np.c_[np.exp(-numbers), np.ones(200)]
    assert site_alone(SURVIVAL, outcomes, sites, patients).value > 0.7
