"""Classes as the target: each slide has one of several unordered labels."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.special import log_softmax, softmax

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import MISSING_MARKS, is_missing, some_of, spelling_key
from pgcidl._options import as_names
from pgcidl.evaluation.calibration import Calibration, HeldOut, LabelledLogits, OperatingPoint
from pgcidl.evaluation.intervals import Estimate, estimate, estimate_ratio, exact_if_perfect
from pgcidl.evaluation.metrics import (
    CLASS_METRICS,
    METRICS,
    OF_PREDICTIONS,
    Indices,
    Metric,
    Values,
)
from pgcidl.evaluation.predictions import Answer, Prediction, patient_numbers
from pgcidl.settings import TargetSettings
from pgcidl.targets.base import Target, Validation

if TYPE_CHECKING:
    from pgcidl.models.contract import Task

MAX_CLASSES, _FEW_NUMBERS = 100, 12
_SURE = 0.75  # the probability below which an answer's map is hatched
_NORMAL_NAMES = ("normal", "negative", "benign")


@dataclass(frozen=True, kw_only=True)
class ClassAnswer(Answer):
    """The predicted class and each class's probability, with the conformal set of classes.

    `threshold_call` is the class by the `threshold` for a wanted sensitivity. A value that the
    calibration slides were too few to give is None.
    """

    prediction: str
    probabilities: dict[str, float]
    temperature: float | None = None
    conformal_set: tuple[str, ...] | None = None
    uncertain: bool | None = None
    threshold: float | None = None
    threshold_call: str | None = None

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(self.probabilities.values())

    @property
    def could_be(self) -> tuple[str, ...]:
        return self.conformal_set or ()

    @property
    def confidence(self) -> float:
        return self.probabilities[self.prediction]

    @property
    def is_unsure(self) -> bool:
        return bool(self.uncertain) or self.confidence < _SURE

    def is_wrong(self, label: str) -> bool:
        return self.prediction != label and label in self.probabilities

    def describe(self, note: str = "") -> str:
        return f"{self.prediction} ({self.probabilities[self.prediction]:.2f}{note})"


@dataclass(frozen=True)
class Classes(Target):
    """The classes in the order of the logits, and the one that means no lesion, if any."""

    classes: tuple[str, ...]
    normal_class: str | None = None
    is_outlined: bool = False  # some training slides had outlines

    family = "classification"
    answer_type = ClassAnswer
    metrics: ClassVar[Mapping[str, Metric]] = METRICS
    headlines: ClassVar[dict[str, str]] = {
        "auc": "AUC",
        "accuracy": "Accuracy",
        "weighted_f1": "Weighted F1",
        "balanced_accuracy": "Balanced accuracy",
    }
    compared = ("accuracy", "weighted_f1", "auc")
    meaning = "AUC says how well the slides are ranked: 0.5 is chance and 1 is perfect."
    title: ClassVar[str] = "Classes"

    def __str__(self) -> str:
        return ", ".join(self.classes)

    @classmethod
    def wants(cls, label: str, settings: TargetSettings) -> bool:
        wanted = as_names(settings.classes)
        return not wanted or _as_class(label, wanted) in wanted

    @classmethod
    def from_labels(cls, labels: list[str], settings: TargetSettings, warnings: Warnings) -> Self:
        classes = _choose_classes(labels, as_names(settings.classes), warnings)
        if settings.normal_class is not None:
            return cls(classes, _find(settings.normal_class, classes, "--normal-class"))
        normal = [name for name in classes if spelling_key(name) in _NORMAL_NAMES]
        return cls(classes, normal[0] if len(normal) == 1 else None)

    def truth(self, label: str) -> int | None:
        return self.classes.index(label) if label in self.classes else None

    def spelling(self, label: str) -> str:
        return _as_class(label, self.classes)

    @property
    def has_normal_label(self) -> bool:
        return self.normal_class is not None

    @property
    def shows_tumour(self) -> bool:
        return self.has_normal_label or self.is_outlined

    def means_no_lesion(self, label: str) -> bool:
        return label == self.normal_class

    def count(self, labels: Sequence[str]) -> str:
        counts = Counter(labels)
        return ", ".join(f"{name} ({counts[name]})" for name in self.classes)

    def announce(self, labels: Sequence[str], level: str) -> Iterator[str]:
        yield f"{self.title}, with their {level}s: {self.count(labels)}."
        if self.normal_class:
            yield f"{self.normal_class!r} is taken to mean no lesion."
        else:
            yield "No class is taken to mean no lesion. If one does, name it with --normal-class."

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.classes

    def task(self, in_features: int) -> Task:
        from pgcidl.models.contract import Task

        normal = self.truth(self.normal_class) if self.normal_class else None
        return Task(in_features, len(self.classes), normal, is_outlined=self.is_outlined)

    def validate(self, slides: Sequence[LabelledLogits], criterion: Sequence[str]) -> Validation:
        logits, truth = np.array([s.logits for s in slides]), np.array([s.label for s in slides])
        losses = -log_softmax(logits, axis=1)[range(len(truth)), truth]
        once, probabilities = np.ones((1, len(truth))), softmax(logits, axis=1)
        # An undefined metric counts as 0, and leaves the choice to the loss.
        merit = np.nansum([self.metrics[name](once, truth, probabilities) for name in criterion])
        return Validation(*map(float, (losses.mean(), np.mean(logits.argmax(1) == truth), merit)))

    def frequencies(self, truths: Sequence[int]) -> list[float]:
        counts = np.bincount(truths, minlength=len(self.classes)).clip(1)
        return (counts / counts.sum()).tolist()

    def check_sensitivity(self, sensitivity: float | None) -> None:
        if len(self.classes) != 2:
            super().check_sensitivity(sensitivity)

    def calibrate(self, held_out: HeldOut, error_rate: float, point: OperatingPoint) -> Calibration:
        normal = self.truth(self.normal_class) if self.normal_class else None
        if normal is None:
            point = replace(point, false_alarms=None)
        return Calibration(held_out.slides, error_rate, point, normal or 0, held_out.frequencies)

    def decide(self, logits: Values, calibration: Calibration) -> int:
        return calibration.decide(logits)

    def score_threshold(self, output: int, calibration: Calibration) -> float | None:
        if not (self.has_normal_label and calibration.point.moves_answer):
            return None
        shifts = np.broadcast_to(calibration.shift, len(self.classes))
        return (calibration.least_margin or 0) - float(
            shifts[output] - shifts[calibration.negative]
        )

    def answer(self, logits: Values, calibration: Calibration) -> ClassAnswer:
        predicted = calibration.decide(logits)
        could_be = calibration.class_set(logits)
        call = calibration.call(logits) if calibration.point.sensitivity else None
        return self._answer(
            self.classes[predicted],
            calibration.probabilities(logits),
            [self.classes[index] for index in sorted({*could_be, predicted})] if could_be else (),
            threshold_call=None if call is None else self.classes[call],
            logits=self.by_output(logits),
            temperature=calibration.temperature,
            threshold=calibration.threshold,
        )

    def calibrated(self, logits: Values, calibration: Calibration) -> Values:
        return calibration.probabilities(logits)

    def plain_values(self, logits: Values, calibration: Calibration) -> Values:
        return softmax(logits, axis=-1)

    def _answer(
        self, prediction: str, probabilities: Values, could_be: Sequence[str], **more: Any
    ) -> ClassAnswer:
        return ClassAnswer(
            prediction=prediction,
            probabilities=self.by_output(probabilities),
            conformal_set=tuple(could_be) or None,
            uncertain=len(could_be) > 1 if could_be else None,
            **more,
        )

    def heatmap_output(self, logits: Values, calibration: Calibration) -> int:
        """The predicted class or, if that is normal, the likeliest other: hot means suspect."""
        ranked = [calibration.decide(logits), *np.argsort(-logits).tolist()]
        return next(index for index in ranked if self.classes[index] != self.normal_class)

    def cells(self, answer: ClassAnswer | None, *, of_patient: bool = False) -> dict[str, object]:
        cells = {"prediction": answer and answer.prediction, **self._number_cells(answer)}
        if not of_patient:
            could_be = answer and answer.conformal_set
            cells["conformal_set"] = could_be and json.dumps(could_be, ensure_ascii=False)
            cells["uncertain"] = answer and answer.uncertain
            cells["threshold_call"] = answer and answer.threshold_call
        return cells

    def _number_cells(self, answer: ClassAnswer | None) -> dict[str, object]:
        return {f"prob_{name}": answer and answer.probabilities[name] for name in self.classes}

    def read_cells(self, row: Mapping[str, str]) -> ClassAnswer:
        probabilities = np.array([float(row[f"prob_{name}"]) for name in self.classes])
        if not math.isclose(probabilities.sum(), 1, abs_tol=1e-4):
            raise ValueError(f"the probabilities of {row['slide_id']} do not sum to 1")
        if row["prediction"] not in self.classes:
            raise ValueError(f"the prediction of {row['slide_id']} is not a class")
        could_be = json.loads(row.get("conformal_set") or "[]")
        call = row.get("threshold_call") or None
        return self._answer(row["prediction"], probabilities, could_be, threshold_call=call)

    def joined(self, answers: Sequence[ClassAnswer]) -> ClassAnswer:
        """The mean of the probabilities, with all else on which the slides agree."""
        values = [answer.values for answer in answers]
        sets = {answer.conformal_set for answer in answers if answer.conformal_set}
        calls = {answer.threshold_call for answer in answers if answer.threshold_call}
        predictions = {answer.prediction for answer in answers}
        mean = np.mean(values if len(set(values)) > 1 else values[:1], axis=0)
        return self._answer(
            predictions.pop() if len(predictions) == 1 else self.classes[int(mean.argmax())],
            mean,
            sets.pop() if len(sets) == 1 else (),
            threshold_call=calls.pop() if len(calls) == 1 else None,
        )

    @property
    def patient_rule(self) -> str:
        return "mean of the slides' probabilities"

    def residuals(self, truth: Indices) -> Values:
        """Weighted so that each class counts as it does in the AUC."""
        has_class = truth[:, None] == np.arange(len(self.classes))
        shares = has_class.mean(0)
        return (has_class - shares) / (shares * (1 - shares)).clip(1e-12)

    def arrays_for(self, metric: str, rows: Sequence[Prediction]) -> tuple[Indices, Values]:
        truth, probabilities = self.arrays(rows)
        if metric not in OF_PREDICTIONS:
            return truth, probabilities
        return truth, np.eye(len(self.classes))[[self.classes.index(r.prediction) for r in rows]]

    def estimate(
        self, metrics: Mapping[str, Metric], rows: Sequence[Prediction]
    ) -> dict[str, Estimate]:
        """A perfect accuracy rests on all patients, and other scores on the rarest class's."""
        patients = Counter(label for label, _ in {(row.label, row.patient) for row in rows})
        rarest, everyone = min(patients.values(), default=0), len({row.patient for row in rows})
        found: dict[str, Estimate] = {}
        for of_predictions, example in ((True, "accuracy"), (False, "auc")):
            alike = {n: m for n, m in metrics.items() if (n in OF_PREDICTIONS) == of_predictions}
            found |= estimate(alike, *self.arrays_for(example, rows), patient_numbers(rows))
        for name in found.keys() & METRICS.keys() - {"brier", "calibration_error"}:
            found[name] = exact_if_perfect(found[name], everyone if name == "accuracy" else rarest)
        return {name: found[name] for name in metrics}

    def _by_class(self, key: str, rows: Sequence[Prediction]) -> dict[str, Estimate]:
        by_class = {name: CLASS_METRICS[key](index) for index, name in enumerate(self.classes)}
        found = estimate(by_class, *self.arrays_for(key, rows), patient_numbers(rows))
        for name in self.classes:
            own, others = (len({r.patient for r in rows if (r.label == name) == k}) for k in (1, 0))
            patients = {"sensitivity": own, "specificity": others}.get(key, min(own, others))
            found[name] = exact_if_perfect(found[name], patients)
        return found

    def details(self, rows: Sequence[Prediction], cross_validated: bool) -> dict[str, Any]:
        pairs = Counter((row.label, row.prediction) for row in rows)
        details = {f"{key}_by_class": self._by_class(key, rows) for key in CLASS_METRICS}
        sets = [row for row in rows if row.could_be]
        calls = [(r, call) for r in rows if (call := getattr(r.answer, "threshold_call", None))]
        recall = {
            name: estimate_ratio([(r.patient, c == name, 1) for r, c in calls if r.label == name])
            for name in self.classes
        }
        return details | {
            "classes": self.classes,
            "confusion": [
                [pairs[label, given] for given in self.classes] for label in self.classes
            ],
            "conformal": {
                "n": len(sets),
                "coverage": estimate_ratio([(r.patient, r.label in r.could_be, 1) for r in sets]),
                "uncertain": estimate_ratio([(r.patient, r.is_uncertain, 1) for r in sets]),
            },
            "threshold": {"n": len(calls), "recall": recall} if calls else None,
        }

    def doubts(self, rows: Sequence[Prediction]) -> Iterator[str]:
        if absent := [name for name in self.classes if all(row.label != name for row in rows)]:
            yield f"No scored slide is {some_of(absent)}, so the AUC is undefined."


def _choose_classes(
    labels: Sequence[str], wanted: list[str] | None, warnings: Warnings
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
        _check_for_accidents(classes, warnings)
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


def _check_for_accidents(classes: list[str], warnings: Warnings) -> None:
    """Catch labels that mean "missing", and two spellings of one label, such as 1 and 1.0."""
    meanings: dict[float | str, str] = {}
    for name in classes:
        if spelling_key(name) in MISSING_MARKS:
            warnings.add(
                f"The label {name!r} is taken as a class. If it means that the label is missing, "
                "empty those cells or leave it out of --classes."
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
