import numpy as np
import pytest

from pgcidl.evaluation.calibration import Calibration, LabelledLogits, OperatingPoint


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
    assert 0.88 <= np.mean(covered) <= 0.96  # toss-ups add to 16 / 17


@pytest.mark.parametrize("positive", [0, 1])
def test_over_200_splits_the_threshold_gives_its_sensitivity(positive):
    rng, found = np.random.default_rng(0), []
    for _ in range(200):
        calibration = Calibration(slides(rng, 100), 0.1, OperatingPoint(0.9), 1 - positive)
        new = [np.array(s.logits) for s in slides(rng, 40) if s.label == positive]
        found += [calibration.call(logits) == positive for logits in new]
    assert 0.89 <= np.mean(found) <= 0.93
    for logits in new:
        above = calibration.probabilities(logits)[positive] >= calibration.threshold
        assert (calibration.call(logits) == positive) == above


def test_too_few_slides_promise_nothing():
    calibration = Calibration(slides(np.random.default_rng(0), 8), 0.1, OperatingPoint(0.95))
    assert calibration.class_set(np.zeros(2)) is None
    assert calibration.call(np.zeros(2)) is None
    sets, threshold = map(str, calibration.shortfalls())
    assert "needs 9 calibration slides, and there are 8" in sets
    assert "needs 19 positive" in threshold
    assert Calibration([], 0.1).temperature == 1


@pytest.mark.parametrize(("classes", "normal"), [(2, 0), (2, 1), (4, 2)])
def test_over_200_splits_normal_slides_raise_alarms_at_the_stated_rate(classes, normal):
    rng = np.random.default_rng(0)
    point = OperatingPoint(false_alarms=0.1, moves_answer=True)
    alarms = []
    for _ in range(200):
        calibration = Calibration(slides(rng, 50 * classes, classes), 0.1, point, normal)
        new = [np.array(s.logits) for s in slides(rng, 20 * classes, classes) if s.label == normal]
        alarms += [calibration.decide(logits) != normal for logits in new]
    assert 0.075 <= np.mean(alarms) <= 0.11


def test_a_sensitivity_overrides_the_false_alarms():
    held_out = slides(np.random.default_rng(0), 200)
    both, sensitive, specific = (
        Calibration(held_out, 0.1, OperatingPoint(*point)).least_margin
        for point in [(0.95, 0.05), (0.95, None), (None, 0.05)]
    )
    assert both == sensitive < 0 < specific


def test_without_an_operating_point_the_likeliest_class_is_the_answer():
    point = OperatingPoint(moves_answer=True)
    calibration = Calibration(slides(np.random.default_rng(0), 100), 0.1, point)
    assert calibration.call(np.array([0, 0.01])) is None
    assert [calibration.decide(np.array([0, margin])) for margin in (-0.01, 0.01)] == [0, 1]


@pytest.mark.parametrize("moves_answer", [False, True])
def test_the_threshold_decides_only_if_it_moves_the_answer(moves_answer):
    point = OperatingPoint(sensitivity=0.95, moves_answer=moves_answer)
    calibration = Calibration(slides(np.random.default_rng(0), 200), 0.1, point)
    faint = np.array([0, -0.1])
    assert calibration.call(faint) == 1
    assert calibration.decide(faint) == int(moves_answer)


def test_a_slide_past_the_threshold_gets_the_likeliest_lesion():
    normal = [LabelledLogits([-5, 0, -4], 1)] * 20
    point = OperatingPoint(false_alarms=0.1, moves_answer=True)
    calibration = Calibration(normal, 0.1, point, negative=1)
    assert calibration.decide(np.array([-2, 0, -3])) == 0
    assert calibration.decide(np.array([-3, 0, -2])) == 2


def test_normal_slides_that_tie_at_the_threshold_raise_no_alarm():
    point = OperatingPoint(false_alarms=0.1, moves_answer=True)
    calibration = Calibration([LabelledLogits([0, 1], 0)] * 20, 0.1, point)
    assert calibration.decide(np.array([0, 1.0])) == 0


def test_with_too_few_normal_slides_the_highest_sets_the_threshold_and_a_warning_says_so():
    normal = [LabelledLogits([0, margin], 0) for margin in np.linspace(-3, 2, 10)]
    calibration = Calibration(normal, 0.1, OperatingPoint(false_alarms=0.02))
    assert calibration.least_margin == pytest.approx(2)
    (warning,) = map(str, calibration.shortfalls())
    assert "needs 49 normal calibration slides, and there are 10" in warning


def test_the_true_frequencies_of_the_classes_do_not_change_who_passes_the_threshold():
    rng = np.random.default_rng(0)
    held_out = slides(rng, 200)
    point = OperatingPoint(false_alarms=0.1, moves_answer=True)
    even = Calibration(held_out, 0.1, point)
    rare = Calibration(held_out, 0.1, point, frequencies=[0.9, 0.1])
    new = np.array([slide.logits for slide in slides(rng, 100)])
    assert list(map(rare.decide, new + rare.shift)) == list(map(even.decide, new))


@pytest.mark.parametrize(
    ("probabilities", "wanted"),
    [
        ([0.52, 0.48, 1e-9], [0, 1]),
        ([0.06, 0.2, 0.74], [1, 2]),
        ([0.04, 0.76, 0.2], [1]),
        ([0.4, 0.31, 0.29], [0, 1, 2]),
    ],
)
def test_even_a_model_that_never_erred_is_uncertain_near_a_toss_up(probabilities, wanted):
    calibration = Calibration([LabelledLogits([4.0, 0.0, 0.0], 0)] * 50, 0.1)
    assert calibration.class_set(calibration.temperature * np.log(probabilities)) == wanted
