"""Classes as the target: each slide has one of several labels, which may be grades in an order."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from scipy.special import log_softmax, softmax

from pgcidl._errors import PgcidlError
from pgcidl._names import MISSING_MARKS, id_key, is_missing, some_of, spelling_key
from pgcidl._notices import Notice, Notices
from pgcidl._options import as_names
from pgcidl.evaluation.calibration import Calibration, HeldOut, LabelledLogits, OperatingPoint
from pgcidl.evaluation.classification import ClassScores, GradeScores
from pgcidl.evaluation.intervals import Values
from pgcidl.results.answers import ClassAnswer
from pgcidl.settings import TargetSettings
from pgcidl.targets.base import Calibrator, Labels, Objective, Target, Validation

if TYPE_CHECKING:
    from pgcidl.models.contract import Task

MAX_CLASSES = 100
_FEW_NUMBERS = 12
_NORMAL_NAMES = ("normal", "negative", "benign")


@dataclass(frozen=True)
class Classes(Labels):
    """The classes in the order of the logits, and the one that means no lesion, if any."""

    classes: tuple[str, ...]
    normal_class: str | None = None
    is_outlined: bool = False  # some training slides had outlines

    family = "classification"
    options: ClassVar[tuple[str, ...]] = ("classes", "normal_class", "class_weighting")
    is_number = False
    title: ClassVar[str] = "Classes"

    def __str__(self) -> str:
        return ", ".join(self.classes)

    @classmethod
    def learn(cls, labels: list[str], settings: TargetSettings, notices: Notices) -> Self:
        classes = _choose_classes(labels, as_names(settings.classes), notices)
        if settings.normal_class is not None:
            return cls(classes, _find(settings.normal_class, classes, "--normal-class"))
        normal = [name for name in classes if spelling_key(name) in _NORMAL_NAMES]
        return cls(classes, normal[0] if len(normal) == 1 else None)

    def target(self) -> Target:
        return Target(
            self,
            CrossEntropy(self),
            ClassScores(self.classes),
            ClassAnswer,
            outputs=self.classes,
            normal_class=self.normal_class,
            shows_tumour=self.normal_class is not None or self.is_outlined,
        )

    @property
    def normal_index(self) -> int | None:
        return self.parse(self.normal_class) if self.normal_class else None

    def parse(self, label: str) -> int | None:
        return self.classes.index(label) if label in self.classes else None

    def spelling(self, label: str) -> str:
        # Whether a whole number is written as 1 or as 1.0 depends on a table's gaps.
        same_number = (name for name in self.classes if id_key(name) == id_key(label))
        spelt = _as_class(label, self.classes)
        return spelt if spelt in self.classes else next(same_number, label)

    @classmethod
    def is_wanted(cls, label: str, settings: TargetSettings) -> bool:
        wanted = as_names(settings.classes)
        return not wanted or _as_class(label, wanted) in wanted

    def count(self, labels: Sequence[str]) -> str:
        counts = Counter(labels)
        return ", ".join(f"{name} ({counts[name]})" for name in self.classes)

    def announce(self, labels: Sequence[str], level: str) -> Iterator[str]:
        yield f"{self.title}, with their {level}s: {self.count(labels)}."
        if self.normal_class:
            yield f"{self.normal_class!r} is taken to mean no lesion."
        else:
            yield "No class is taken to mean no lesion. If one does, name it with --normal-class."

    def cells(
        self, label: str, answer: ClassAnswer | None, of_patient: bool = False
    ) -> dict[str, object]:
        cells = {"prediction": answer and answer.prediction, **self._number_cells(answer)}
        if not of_patient:
            could_be = answer and answer.conformal_set
            cells["conformal_set"] = could_be and json.dumps(could_be, ensure_ascii=False)
            cells["uncertain"] = answer and answer.uncertain
            cells["threshold_call"] = answer and answer.threshold_call
        return cells

    def _number_cells(self, answer: ClassAnswer | None) -> dict[str, object]:
        return {f"prob_{name}": answer and answer.probabilities[name] for name in self.classes}

    def read_answer(self, row: Mapping[str, str]) -> ClassAnswer:
        probabilities = {name: float(row[f"prob_{name}"]) for name in self.classes}
        if not math.isclose(sum(probabilities.values()), 1, abs_tol=1e-4):
            raise ValueError(f"the probabilities of {row['slide_id']} do not sum to 1")
        if row["prediction"] not in self.classes:
            raise ValueError(f"the prediction of {row['slide_id']} is not a class")
        could_be = json.loads(row.get("conformal_set") or "[]")
        call = row.get("threshold_call") or None
        return ClassAnswer.of(row["prediction"], probabilities, could_be, threshold_call=call)


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """The objective for classes, and for grades if they are `ordinal`."""

    labels: Classes
    ordinal: bool = False

    calibrated = "Probabilities (by a temperature) and conformal sets of classes"

    def task(self, in_features: int) -> Task:
        from pgcidl.models.contract import Task

        labels = self.labels
        count = len(labels.classes)
        return Task(
            in_features, count, labels.normal_index, self.ordinal, is_outlined=labels.is_outlined
        )

    def validate(self, slides: Sequence[LabelledLogits], criterion: Sequence[str]) -> Validation:
        logits = np.array([slide.logits for slide in slides])
        truth = np.array([slide.label for slide in slides])
        loss = -log_softmax(logits, axis=1)[range(len(truth)), truth].mean()
        scored = np.ones((1, len(truth))), truth, softmax(logits, axis=1)
        # An undefined metric counts as 0, and leaves the choice to the loss.
        merit = np.nansum([ClassScores.metrics[name].statistic(*scored) for name in criterion])
        return Validation(float(loss), float(np.mean(logits.argmax(1) == truth)), float(merit))

    def frequencies(self, truths: Sequence[int]) -> list[float]:
        counts = np.bincount(truths, minlength=len(self.labels.classes)).clip(1)
        return (counts / counts.sum()).tolist()

    def calibrate(self, held_out: HeldOut, error_rate: float, point: OperatingPoint) -> Calibrator:
        normal = self.labels.normal_index
        if normal is None:
            point = replace(point, false_alarms=None)
        fitted = Calibration(held_out.slides, error_rate, point, normal or 0, held_out.frequencies)
        return ClassCalibrator(self.labels, fitted)


@dataclass(frozen=True)
class ClassCalibrator(Calibrator):
    """Gives the classes' names to what a `Calibration` says of their logits."""

    labels: Classes
    calibration: Calibration

    @property
    def shift(self) -> Values | float:
        return self.calibration.shift

    def answer(self, logits: Values) -> ClassAnswer:
        classes = self.labels.classes
        calibration = self.calibration
        predicted = self.decide(logits)
        could_be = calibration.class_set(logits)
        call = calibration.call(logits) if calibration.point.sensitivity else None
        return ClassAnswer.of(
            classes[predicted],
            dict(zip(classes, self.values(logits).tolist(), strict=True)),
            [classes[index] for index in sorted({*could_be, predicted})] if could_be else (),
            threshold_call=None if call is None else classes[call],
            logits=dict(zip(classes, logits.tolist(), strict=True)),
            temperature=calibration.temperature,
            threshold=calibration.threshold,
            prediction_threshold=calibration.prediction_threshold if len(classes) == 2 else None,
        )

    def values(self, logits: Values) -> Values:
        return self.calibration.probabilities(logits)

    def uncalibrated_values(self, logits: Values) -> Values:
        return softmax(logits, axis=-1)

    def decide(self, logits: Values) -> int:
        return self.calibration.decide(logits)

    def heatmap_output(self, logits: Values) -> int:
        """The predicted class or, if that is normal, the likeliest other: hot means suspect."""
        ranked = [self.decide(logits), *np.argsort(-logits).tolist()]
        return next(index for index in ranked if index != self.labels.normal_index)

    def score_threshold(self, output: int) -> float | None:
        normal = self.labels.normal_index
        if normal is None or not self.calibration.point.moves_answer:
            return None
        shifts = np.broadcast_to(self.shift, len(self.labels.classes))
        return (self.calibration.least_margin or 0) - float(shifts[output] - shifts[normal])

    def shortfalls(self) -> list[Notice]:
        return list(self.calibration.shortfalls())


def _choose_classes(
    labels: Sequence[str], wanted: list[str] | None, notices: Notices
) -> tuple[str, ...]:
    """The wanted classes as the training labels spell them, or else all labels, sorted."""
    present = sorted(set(labels) - {""}, key=spelling_key)
    classes = [_find(name, present, "--classes") for name in wanted] if wanted else present
    if len(set(classes)) < len(classes):
        raise PgcidlError("--classes names a class twice. List each one once.")
    if len(classes) < 2:
        raise PgcidlError(
            f"Training needs at least two classes, and has {some_of(classes) or 'none'}. "
            "Check the label column, --classes, and any slides that failed."
        )
    if not wanted and _are_measurements(classes, len(labels)):
        raise PgcidlError(
            f"The labels are {len(classes)} different numbers. To predict them, add --regression; "
            "for survival, give --time-column. If they are classes, list them with --classes."
        )
    if len(classes) > MAX_CLASSES:
        raise PgcidlError(
            f"There are {len(classes)} different labels, and the limit is {MAX_CLASSES}. "
            "Check that the label column holds classes, and not ids or measurements."
        )
    if not wanted:
        _check_for_accidents(classes, notices)
    return tuple(classes)


def _are_measurements(classes: Sequence[str], slides: int) -> bool:
    """Whether these are many numbers, other than codes from 0 or 1 that several slides share."""
    try:
        numbers = sorted(float(n.replace(",", ".")) for n in classes if not is_missing(n))
    except ValueError:
        return False
    are_codes = any(numbers == [*range(first, first + len(numbers))] for first in (0, 1))
    return len(numbers) > _FEW_NUMBERS and not (are_codes and slides >= 4 * len(numbers))


def _as_class(label: str, classes: Sequence[str]) -> str:
    return next((name for name in classes if spelling_key(name) == spelling_key(label)), label)


def _find(name: str, classes: Sequence[str], option: str) -> str:
    if (found := _as_class(name, classes)) not in classes:
        raise PgcidlError(
            f"{option} names {name!r}, which no training slide has. "
            f"Choose from: {some_of(classes, 20)}."
        )
    return found


def _check_for_accidents(classes: list[str], notices: Notices) -> None:
    """Catch labels that mean "missing", and two spellings of one label, such as 1 and 1.0."""
    meanings: dict[float | str, str] = {}
    for name in classes:
        if spelling_key(name) in MISSING_MARKS:
            notices.note(
                "label_may_be_missing",
                f"The label {name!r} is taken as a class. If it means that the label is missing, "
                "empty those cells or leave it out of --classes.",
            )
        try:
            meaning: float | str = float(name.replace(",", "."))
        except ValueError:
            meaning = spelling_key(name).rstrip(".,;")
        if (other := meanings.setdefault(meaning, name)) != name:
            raise PgcidlError(
                f"The labels {other!r} and {name!r} seem to be the same. Spell them alike or, "
                "if they are different classes, list all classes with --classes."
            )


@dataclass(frozen=True)
class Grades(Classes):
    """Classes from the lowest grade to the highest.

    With `worst_slide`, a patient has the label and the answer of their slide of the highest grade.
    """

    worst_slide: bool = False

    options = (*Classes.options, "ordinal", "worst_slide")
    title = "Grades, from the lowest"

    def __str__(self) -> str:
        return " < ".join(self.classes)

    @classmethod
    def learn(cls, labels: list[str], settings: TargetSettings, notices: Notices) -> Self:
        """Without `--classes`, order the labels by their numbers, so that 10 comes after 9."""
        grades = replace(super().learn(labels, settings, notices), worst_slide=settings.worst_slide)
        if settings.classes:
            return grades
        if numbers := _numbers_in(grades.classes):
            pairs = sorted(zip(numbers, grades.classes, strict=True))
            return replace(grades, classes=tuple(name for _, name in pairs))
        notices.note(
            "grade_order",
            f"The grades are taken in the alphabet's order: {grades}. If that is wrong, give "
            "their order with --classes.",
        )
        return grades

    def target(self) -> Target:
        scores = GradeScores(self.classes, self.worst_slide)
        return replace(super().target(), objective=CrossEntropy(self, ordinal=True), scores=scores)

    def worst(self, labels: Collection[str]) -> str:
        grades = set(map(self.spelling, labels))
        return max(grades, key=self.classes.index, default="") if grades <= {*self.classes} else ""

    def _number_cells(self, answer: ClassAnswer | None) -> dict[str, object]:
        """Add the expected grade: in the labels' numbers if those rise, and else from 0."""
        numbers = _numbers_in(self.classes)
        values = numbers if numbers and numbers == sorted(numbers) else range(len(self.classes))
        expected = answer and float(np.dot(answer.values, values))
        return super()._number_cells(answer) | {"expected_grade": expected}


def _numbers_in(classes: Sequence[str]) -> list[float]:
    """Each label's number, if the labels differ only by a number. Otherwise the list is empty."""
    parts = [re.split(r"((?:^-)?[0-9]+(?:[.,][0-9]+)?)", spelling_key(name)) for name in classes]
    if {len(part) for part in parts} != {3} or len({(p[0], p[2]) for p in parts}) > 1:
        return []
    return [float(part[1].replace(",", ".")) for part in parts]
