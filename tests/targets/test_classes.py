import numpy as np
import pytest
from support import answer_of

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.evaluation.calibration import HeldOut, LabelledLogits, OperatingPoint
from pgcidl.settings import TargetSettings
from pgcidl.targets.classes import Classes, Grades


def choose_classes(labels, wanted, notices):
    return list(Classes.learn(labels, TargetSettings(classes=wanted), notices).classes)


def calibrated(labels, slides=(), **point):
    objective = labels.target().objective
    return objective.calibrate(HeldOut(list(slides)), 0.1, OperatingPoint(**point))


def test_classes_are_sorted_unless_an_order_is_given():
    assert choose_classes(["b", "C", "a", ""], None, Notices()) == ["a", "b", "C"]
    assert choose_classes(["b", "C", "a"], ["c", "a"], Notices()) == ["C", "a"]


@pytest.mark.parametrize(
    ("labels", "wanted", "message"),
    [
        (["a", "a"], None, "at least two classes"),
        (["a", "b"], ["a", "c"], "'c', which no training slide has"),
        (["a", "b"], ["a", "A"], "twice"),
        (["0", "1", "1.0"], None, "seem to be the same"),
        (["normal", "Normal.", "tumour"], None, "seem to be the same"),
        ([f"id{n}" for n in range(101)], None, "the limit is 100"),
    ],
)
def test_labels_that_cannot_be_classes_are_refused(labels, wanted, message):
    with pytest.raises(PgcidlError, match=message):
        choose_classes(labels, wanted, Notices())


def test_a_label_that_may_mean_missing_is_announced():
    notices = Notices()
    assert choose_classes(["a", "N/A"], None, notices) == ["a", "N/A"]
    assert "'N/A' is taken as a class" in str(notices[0])


@pytest.mark.parametrize(
    ("classes", "given", "wanted"),
    [
        (["Normal", "tumour"], None, "Normal"),
        (["0", "1"], None, None),
        (["benign", "normal", "tumour"], None, None),
        (["benign", "normal", "tumour"], "NORMAL", "normal"),
    ],
)
def test_the_normal_class_is_taken_only_where_it_is_clear(classes, given, wanted):
    target = Classes.learn(classes, TargetSettings(normal_class=given), Notices())
    assert target.normal_class == wanted


def test_a_normal_slides_heatmap_shows_the_likeliest_lesion():
    logits = np.array([1.0, 5.0, 2.0])
    assert calibrated(Classes(("a", "normal", "b"), "normal")).heatmap_output(logits) == 2
    assert calibrated(Classes(("a", "normal", "b"))).heatmap_output(logits) == 1


@pytest.mark.parametrize("moves_answer", [False, True])
@pytest.mark.parametrize("classes", [("cancer", "normal"), ("normal", "tumour")])
def test_the_sensitivity_is_that_of_the_lesion_wherever_it_stands(classes, moves_answer):
    labels = Classes(classes, "normal")
    lesion = 1 - classes.index("normal")
    weak_lesions = [LabelledLogits((-np.eye(2)[lesion]).tolist(), lesion)] * 9
    calibrator = calibrated(labels, weak_lesions, sensitivity=0.9, moves_answer=moves_answer)
    answer = calibrator.answer(-np.eye(2)[lesion] / 2)
    assert answer.threshold_call == classes[lesion]
    assert answer.prediction == (classes[lesion] if moves_answer else "normal")


def test_an_answer_that_the_operating_point_moved_is_unsure_and_in_its_own_set():
    labels = Classes(("normal", "tumour"), "normal")
    slides = [LabelledLogits([0, -3], 0), LabelledLogits([0, 3], 1)] * 10
    calibrator = calibrated(labels, slides, false_alarms=0.1, moves_answer=True)
    answer = calibrator.answer(np.array([0, -1.0]))
    assert answer.prediction == "tumour"
    assert answer.confidence < 0.5
    assert answer.is_unsure
    assert answer.conformal_set == ("normal", "tumour")


def test_without_a_normal_class_no_answer_is_a_false_alarm():
    slides = [LabelledLogits([0, -3], 0)] * 20
    calibrator = calibrated(Classes(("a", "b")), slides, false_alarms=0.1, moves_answer=True)
    assert calibrator.decide(np.array([0, -1.0])) == 0


def test_a_patient_has_a_set_of_classes_only_if_the_slides_agree_on_it():
    sure, unsure = answer_of(("a",), a=0.9, b=0.1), answer_of(("a", "b"), a=0.6, b=0.4)
    scores = Classes(("a", "b")).target().scores
    assert scores.joined_answer([sure, sure]).conformal_set == ("a",)
    assert scores.joined_answer([sure, unsure]).conformal_set is None


@pytest.mark.parametrize(
    ("labels", "given", "wanted", "warns"),
    [
        (["G10", "G6", "g9"], None, ("G6", "g9", "G10"), False),
        (["low", "high"], None, ("high", "low"), True),
        (["low", "high"], "low,high", ("low", "high"), False),
        (["1", "2"], "2,1", ("2", "1"), False),
    ],
)
def test_the_order_is_given_or_numeric_or_else_announced(labels, given, wanted, warns):
    notices = Notices()
    assert Grades.learn(labels, TargetSettings(classes=given), notices).classes == wanted
    assert ["high < low" in str(notice) for notice in notices] == [True] * warns


@pytest.mark.parametrize(
    ("low", "high", "wanted"), [("G6", "G9", 8.25), ("normal", "G2", 0.75), ("2", "1", 0.75)]
)
def test_the_expected_grade_uses_the_labels_numbers_only_if_they_rise(low, high, wanted):
    cells = Grades((low, high)).cells("", answer_of(**{low: 0.25, high: 0.75}))
    assert cells["expected_grade"] == wanted


def test_only_grades_give_the_model_an_order():
    classes = "0", "1", "2"
    assert Grades(classes, "0").target().objective.task(4).ordinal
    assert not Classes(classes, "0").target().objective.task(4).ordinal
