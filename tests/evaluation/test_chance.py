import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pgcidl.evaluation.chance import p_against_chance, reconcile
from pgcidl.evaluation.classification import macro_auc
from pgcidl.evaluation.intervals import estimate, exact_if_perfect, widen_near_perfect


def p_of(truth, scores, patients, cross_validated=True):
    return p_against_chance(1.0 * truth[:, None], scores[:, None], patients, cross_validated)


def judged(truth, scores, patients):
    """The AUC and p of a cross-validation, as they are shown."""
    auc = estimate({"auc": macro_auc}, truth, np.c_[-scores, scores], patients)["auc"]
    auc = exact_if_perfect(auc, len(set(patients[truth == 1])))
    auc = widen_near_perfect(auc, patients.max() + 1)
    return reconcile(auc, p_of(truth, scores, patients), 0.5)


def test_chance_is_rarely_significant_only_if_cross_validation_is_allowed_for():
    rng = np.random.default_rng(0)
    called = {True: 0, False: 0}
    inputs = rng.normal(size=(100, 30))
    fold = np.arange(100) % 5
    kernel = inputs @ inputs.T * (fold[:, None] != fold)
    for _ in range(600):
        labels = rng.normal(size=100)
        for allowed in called:
            called[allowed] += p_of(labels, kernel @ labels, np.arange(100), allowed) < 0.05
    assert called[True] <= 30 < called[False]


def test_for_equal_classes_it_is_the_t_test_of_the_ranks():
    truth = np.arange(40) % 2
    scores = np.random.default_rng(0).normal(truth).round(1)
    ranks = stats.rankdata(scores)
    wanted = stats.ttest_ind(ranks[truth == 1], ranks[truth == 0])
    assert p_of(truth, scores, np.arange(40), False) == pytest.approx(wanted.pvalue)
    halved = 2 * stats.t.sf(wanted.statistic / np.sqrt(2), 38)
    assert p_of(truth, scores, np.arange(40)) == pytest.approx(halved)


def test_copies_of_some_patients_slides_change_nothing():
    rng = np.random.default_rng(0)
    truth = np.arange(30) % 2
    scores = rng.normal(truth)
    rows = np.arange(30).repeat(rng.integers(1, 20, 30))
    once = p_of(truth, scores, np.arange(30))
    assert p_of(truth[rows], scores[rows], rows) == pytest.approx(once)


def test_a_perfect_ranking_of_six_lesions_in_a_hundred_beats_chance():
    auc, p = judged(1 * (np.arange(100) >= 94), np.arange(100.0), np.arange(100))
    assert p < 0.01 and auc["ci"][0] > 0.5


@pytest.mark.parametrize("positives", [8, 5, 4])
@pytest.mark.parametrize("order", [np.sort, lambda sizes: np.sort(sizes)[::-1], np.array])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_perfect_ranking_of_sixteen_patients_beats_chance(positives, order, is_mixed):
    rng = np.random.default_rng(0)
    patients = np.arange(16).repeat(order(np.r_[1, 23, rng.integers(1, 24, 14)]))
    truth = 1 * (patients < positives)
    if is_mixed:
        truth ^= rng.random(len(truth)) < 0.2
    auc, p = judged(truth, 100.0 * truth + rng.normal(size=16)[patients], patients)
    assert p < 0.01 and 0.5 < auc["ci"][0] < 0.8


def test_a_tiny_cohort_cannot_beat_the_chance_of_guessing_its_labels():
    truth = np.arange(6) % 2
    assert p_of(truth, 1.0 * truth, np.arange(6)) == pytest.approx(2 / 20)
    assert p_of(truth[:2], 1.0 * truth[:2], np.arange(2)) == 1


def test_wrong_or_constant_answers_have_a_p_of_one_and_constant_labels_have_none():
    truth = np.arange(20) % 2
    assert p_of(truth, -1.0 * truth, np.arange(20)) == 1
    assert p_of(truth, np.zeros(20), np.arange(20)) == 1
    assert p_of(np.ones(20), 1.0 * truth, np.arange(20)) is None


@given(
    st.lists(st.sampled_from([0, 0.2, 0.5, 0.51, 0.8, 1]), min_size=3, max_size=3),
    st.sampled_from([0, 1e-9, 0.0499, 0.05, 0.4, 1]),
    st.sampled_from([0, 0.5]),
)
def test_the_interval_excludes_chance_exactly_when_p_is_significant(shares, p, chance):
    worst = 2 * chance - 1
    low, value, high = (worst + (1 - worst) * share for share in sorted(shares))
    score, agreed = reconcile({"value": value, "ci": [low, high]}, p, chance)
    new_low, new_high = score["ci"]
    assert (agreed < 0.05) == (not new_low <= chance <= new_high)
    assert agreed >= p and worst <= new_low <= value <= new_high
    assert new_low <= low or value == 1


def test_the_more_cautious_of_interval_and_p_moves_the_other():
    score = {"value": 0.7, "ci": [0.55, 0.8]}
    assert reconcile(score, 0.01, 0.5) == (score, 0.01)
    assert reconcile(score, None, 0.5) == (score, None)
    widened, _ = reconcile(score, 2 * stats.norm.sf(1.4), 0.5)
    assert widened["ci"] == pytest.approx([0.42, 0.8], abs=1e-4)
    assert reconcile(widened, 0.01, 0.5) == (widened, pytest.approx(2 * stats.norm.sf(1.4)))
