import numpy as np
import pytest
from support import answer_of

from pgcidl import PgcidlError
from pgcidl._console import Warnings
from pgcidl.evaluation.calibration import Calibration, HeldOut, LabelledLogits, OperatingPoint
from pgcidl.settings import TargetSettings
from pgcidl.targets.classes import Classes


def choose_classes(labels, wanted, warnings):
    return list(Classes.from_labels(labels, TargetSettings(classes=wanted), warnings).classes)


def test_classes_are_sorted_unless_an_order_is_given():
    assert choose_classes(["b", "C", "a", ""], None, Warnings()) == ["a", "b", "C"]
    assert choose_classes(["b", "C", "a"], ["c", "a"], Warnings()) == ["C", "a"]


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
        choose_classes(labels, wanted, Warnings())


def test_a_label_that_may_mean_missing_is_announced():
    warnings = Warnings()
    assert choose_classes(["a", "N/A"], None, warnings) == ["a", "N/A"]
    assert "'N/A' is taken as a class" in warnings[0]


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
    target = Classes.from_labels(classes, TargetSettings(normal_class=given), Warnings())
    assert target.normal_class == wanted


def test_a_normal_slides_heatmap_shows_the_likeliest_lesion():
    logits = np.array([1.0, 5.0, 2.0])
    calibration = Calibration([], 0.1)
    assert Classes(("a", "normal", "b"), "normal").heatmap_output(logits, calibration) == 2
    assert Classes(("a", "normal", "b")).heatmap_output(logits, calibration) == 1


@pytest.mark.parametrize("moves_answer", [False, True])
@pytest.mark.parametrize("classes", [("cancer", "normal"), ("normal", "tumour")])
def test_the_sensitivity_is_that_of_the_lesion_wherever_it_stands(classes, moves_answer):
    target = Classes(classes, "normal")
    lesion = 1 - classes.index("normal")
    weak_lesions = [LabelledLogits((-np.eye(2)[lesion]).tolist(), lesion)] * 9
    point = OperatingPoint(sensitivity=0.9, moves_answer=moves_answer)
    calibration = target.calibrate(HeldOut(weak_lesions), 0.1, point)
    answer = target.answer(-np.eye(2)[lesion] / 2, calibration)
    assert answer.threshold_call == classes[lesion]
    assert answer.prediction == (classes[lesion] if moves_answer else "normal")


def test_an_answer_that_the_operating_point_moved_is_unsure_and_in_its_own_set():
    target = Classes(("normal", "tumour"), "normal")
    slides = [LabelledLogits([0, -3], 0), LabelledLogits([0, 3], 1)] * 10
    point = OperatingPoint(false_alarms=0.1, moves_answer=True)
    answer = target.answer(np.array([0, -1.0]), target.calibrate(HeldOut(slides), 0.1, point))
    assert answer.prediction == "tumour"
    assert answer.confidence < 0.5
    assert answer.is_unsure
    assert answer.conformal_set == ("normal", "tumour")


def test_without_a_normal_class_no_answer_is_a_false_alarm():
    slides = [LabelledLogits([0, -3], 0)] * 20
    point = OperatingPoint(false_alarms=0.1, moves_answer=True)
    calibration = Classes(("a", "b")).calibrate(HeldOut(slides), 0.1, point)
    assert calibration.decide(np.array([0, -1.0])) == 0


def test_a_patient_has_a_set_of_classes_only_if_the_slides_agree_on_it():
    sure, unsure = answer_of(("a",), a=0.9, b=0.1), answer_of(("a", "b"), a=0.6, b=0.4)
    assert Classes(("a", "b")).joined([sure, sure]).conformal_set == ("a",)
    assert Classes(("a", "b")).joined([sure, unsure]).conformal_set is None
