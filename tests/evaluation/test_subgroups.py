import numpy as np
import pytest
from scipy import stats
from six_rows import ROWS, TARGET
from sklearn.metrics import roc_auc_score

from pgcidl.evaluation.scores import Scoring
from pgcidl.evaluation.subgroups import VARIANCE_MARGIN, Sample, divide, group_test, why_too_small
from pgcidl.evaluation.survival import SurvivalScores
from pgcidl.results.answers import Prediction

SCORES = TARGET.scores


def sample(truth, scores, patients):
    return Sample(truth, np.c_[-scores, scores], patients)


def jackknifed(truth, scores):
    others = ~np.eye(len(truth), dtype=bool)
    return np.array([roc_auc_score(truth[kept], scores[kept]) for kept in others])


def test_two_groups_of_the_same_patients_get_a_paired_test():
    rng = np.random.default_rng(0)
    truth = np.arange(40) % 2
    first = truth + rng.normal(size=40)
    second = first + truth / 2 + rng.normal(0, 0.5, 40)
    test = group_test([sample(truth, scores, np.arange(40)) for scores in (first, second)], SCORES)

    covariance = np.cov([jackknifed(truth, first), jackknifed(truth, second)], bias=True) * 39
    variances = np.maximum(covariance.diagonal(), covariance.diagonal().mean())
    error = np.sqrt(VARIANCE_MARGIN * (variances.sum() - 2 * covariance[0, 1]))
    gap = roc_auc_score(truth, second) - roc_auc_score(truth, first)
    assert test.p == pytest.approx(2 * stats.t.sf(abs(gap) / error, 38))
    assert test.difference["ci"] == pytest.approx(stats.t.interval(0.95, 38, gap, error))


@pytest.mark.parametrize(("share", "slides"), [(0.5, 1), (0.1, 1), (0.3, 4)])
def test_at_most_8_of_100_random_groups_differ(share, slides):
    rng = np.random.default_rng(0)
    patients = np.arange(150).repeat(slides)
    truth = (patients < 150 * share).astype(int)
    scores = truth + rng.normal(size=150)[patients] + rng.normal(0, 0.3, len(patients))
    found = 0
    for _ in range(100):
        is_first = (rng.random(150) < 0.5)[patients]
        halves = [sample(truth[r], scores[r], patients[r]) for r in (is_first, ~is_first)]
        test = group_test([half for half in halves if not why_too_small(half, SCORES)], SCORES)
        found += bool(test and test.p < 0.05)
    assert found <= 8


def test_one_group_at_chance_among_three_is_found():
    rng = np.random.default_rng(0)
    truth = np.arange(80) % 2
    samples = [
        sample(truth, effect * truth + rng.normal(size=80), np.arange(80) + 80 * number)
        for number, effect in enumerate((2, 2, 0))
    ]
    test = group_test(samples, SCORES)
    assert test.p < 0.001 and test.difference is None


def test_perfect_groups_do_not_differ_unless_one_is_perfectly_wrong():
    truth = np.arange(20) % 2
    right = sample(truth, truth * 1.0, np.arange(20))
    assert group_test([right, sample(truth, truth * 2.0, np.arange(20, 40))], SCORES).p == 1
    assert group_test([right, sample(truth, truth * -1.0, np.arange(20, 40))], SCORES).p < 0.001


def test_a_group_is_too_small_by_its_patients_and_not_by_its_slides():
    rows = np.arange(40)
    assert why_too_small(sample(rows % 2, rows, rows // 5), SCORES) == "only 8 patients"
    rare = sample((rows < 4).astype(int), rows, rows // 2)
    assert why_too_small(rare, SCORES) == "only 2 patients labelled yes"
    censored = Sample(np.c_[rows, np.zeros(40)], rows[:, None], rows)
    assert why_too_small(censored, SurvivalScores(1)) == "no patient with an event"


def test_a_scored_patient_is_in_the_one_group_that_their_slides_name():
    patients = {"a": "p1", "b": "p1", "c": "p2", "d": "p2", "e": "p3"}
    rows = [Prediction(s, p, "", "", "no", 0, answer=ROWS[0].answer) for s, p in patients.items()]
    members = {"x": ["a", "c"], "y": ["b"], "": ["d", "e"]}
    by_slide = divide(members, rows, Scoring(SCORES))
    assert by_slide == ({"x": [rows[0], rows[2]], "y": [rows[1]]}, 2, 0)
    groups, missing, mixed = divide(members, rows, Scoring(SCORES, "patient"))
    assert (list(groups), groups["x"][0].patient_id, missing, mixed) == (["x"], "p2", 1, 1)
