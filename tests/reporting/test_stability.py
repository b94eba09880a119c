"""The verdicts on a run's repeats, its learning curve and the simpler model."""

import pytest

from pgcidl.evaluation.stability import is_lucky
from pgcidl.reporting.stability import StabilityStory
from pgcidl.reporting.story import Story


@pytest.fixture
def told(survival_run):
    story = Story.open(survival_run)
    return lambda **metrics: StabilityStory(Story(story.run, {**story.metrics, **metrics}))


@pytest.mark.parametrize(
    ("ci", "p", "more", "beside"),
    [
        ([0.01, 0.05], 0.01, "would probably help:", "does better"),
        ([0.01, 0.05], 0.08, "cannot tell", "not clearly"),
        ([-0.01, 0.05], 0.04, "cannot tell", "not clearly"),
        ([-0.004, 0.006], 0.6, "help little", "not clearly"),
        ([-0.05, -0.01], 0.01, "help little", "does worse"),
        ([0.0, 0.0], 1.0, "cannot tell", "not clearly"),
    ],
)
def test_a_verdict_needs_both_the_interval_and_the_test(told, ci, p, more, beside):
    difference = {"value": sum(ci) / 2, "ci": ci, "p": p}
    points = [{"training_patients": count} for count in (10, 20, 40)]
    found = told(
        learning_curve={"points": points, "gain": difference},
        mean_features={"metric": "c_index", "c_index": {"value": 0.7}, "difference": difference},
    )
    assert more in found.more_patients
    assert "from 20 to 40 training patients" in found.more_patients
    assert beside in found.beside_simpler


@pytest.mark.parametrize(
    ("score", "others", "wanted"),
    [
        (0.80, [0.70, 0.72, 0.71, 0.69], True),
        (0.73, [0.70, 0.72, 0.71, 0.69], False),  # the best, as one of them must be
        (0.60, [0.70, 0.72, 0.71, 0.69], False),
        (0.901, [0.9, 0.9, 0.9], False),
        (0.90, [0.70], False),
    ],
)
def test_only_a_clear_lead_is_lucky(score, others, wanted):
    assert is_lucky(score, others) == wanted


def test_a_lucky_split_and_splits_that_recur_are_named(told):
    repeats = {"n": 5, "rows": [{}] * 5, "mean": 0.72, "sd": 0.04, "range": [0.69, 0.8]}
    spread = told(repeats=repeats | {"n_splits": 3, "first_is_lucky": True}).spread
    assert "mean of 0.720 (SD 0.040, from 0.690 to 0.800)" in spread
    assert "only 3 different splits" in spread
    assert "own split was clearly the lucky one" in spread
