import numpy as np
import pytest

from pgcidl.evaluation.calibration import Calibration, LabelledLogits


def slides(rng, count, classes=2, overconfidence=1.0):
    """Normal scores, for which the logits before `overconfidence` are exactly calibrated."""
    labels = rng.integers(classes, size=count)
    logits = (rng.normal(size=(count, classes)) + np.eye(classes)[labels]) * overconfidence
    return [LabelledLogits(row.tolist(), int(y)) for row, y in zip(logits, labels, strict=True)]


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("factor", [0.3, 5])
def test_the_temperature_undoes_a_known_distortion(classes, factor):
    calibration = Calibration(slides(np.random.default_rng(0), 4000, classes, factor), 0.1)
    assert calibration.temperature == pytest.approx(factor, rel=0.1)


def test_a_few_slides_that_are_all_right_do_not_give_certainty():
    calibration = Calibration([LabelledLogits([9.0, 0.0], 0)] * 8, 0.2)
    assert calibration.probabilities(np.array([9.0, 0.0]))[0] == pytest.approx(0.9, abs=1e-3)


def test_huge_logits_on_some_slides_do_not_make_the_others_unsure():
    normal, tumour = LabelledLogits([0.0, -3.0], 0), LabelledLogits([0.0, 200.0], 1)
    calibration = Calibration([normal, tumour] * 4, 0.2)
    assert calibration.probabilities(np.array(normal.logits))[0] == pytest.approx(0.9, abs=1e-3)


def test_one_slide_that_is_barely_right_does_not_make_all_others_certain():
    margins = [0.02, *np.linspace(1, 3, 15)]
    calibration = Calibration([LabelledLogits([margin, 0.0], 0) for margin in margins], 0.1)
    assert calibration.probabilities(np.array([0.3, 0.0]))[0] < 0.75


@pytest.mark.parametrize(("count", "classes"), [(9, 2), (16, 2), (40, 3), (100, 5)])
def test_over_200_splits_the_sets_cover_at_their_rate(count, classes):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        calibration = Calibration(slides(rng, count, classes, 3), 0.1)
        covered += [
            s.label in calibration.class_set(np.array(s.logits))
            for s in slides(rng, 30, classes, 3)
        ]
    assert 0.88 <= np.mean(covered) <= 0.95


@pytest.mark.parametrize("positive", [0, 1])
def test_over_200_splits_the_threshold_gives_its_sensitivity(positive):
    rng, found = np.random.default_rng(0), []
    for _ in range(200):
        calibration = Calibration(slides(rng, 100), 0.1, 0.9, positive)
        new = [np.array(s.logits) for s in slides(rng, 40) if s.label == positive]
        found += [calibration.is_positive(logits) for logits in new]
    assert 0.89 <= np.mean(found) <= 0.93
    for logits in new:
        above = calibration.probabilities(logits)[positive] >= calibration.threshold
        assert calibration.is_positive(logits) == above


def test_too_few_slides_promise_nothing():
    calibration = Calibration(slides(np.random.default_rng(0), 8), 0.1, 0.95)
    assert calibration.class_set(np.zeros(2)) is None
    assert calibration.is_positive(np.zeros(2)) is None
    sets, threshold = calibration.shortfalls()
    assert "needs 9 calibration slides, and there are 8" in sets
    assert "needs 19 positive" in threshold
    assert Calibration([], 0.1).temperature == 1
