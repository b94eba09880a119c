"""`predictions.csv` and `patients.csv`."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pgcidl._errors import PgcidlError
from pgcidl._spreadsheet import read_csv, write_csv

OK = "ok"
PREDICTIONS_FILE = "predictions.csv"
_COLUMNS = ("slide_id", "patient_id", "site", "fold", "label", "status", "message")
_PATIENT_COLUMNS = ("patient_id", "site", "fold", "label", "status", "message", "slides", "rule")
_PATIENT_RULE = "mean of the slides' probabilities"


@dataclass(frozen=True)
class Prediction:
    """One slide's row. A failed slide has a status other than `OK`, and no probabilities.

    `class_set` is empty where none can be promised, and `threshold_call` without a threshold.
    """

    slide_id: str
    patient_id: str = ""
    site: str = ""
    fold: str = ""
    label: str = ""
    status: str = OK
    message: str = ""
    probabilities: tuple[float, ...] = ()
    class_set: tuple[str, ...] = ()
    threshold_call: str = ""

    @property
    def patient(self) -> str:
        """What the intervals resample."""
        return f"patient {self.patient_id}" if self.patient_id else f"slide {self.slide_id}"

    @property
    def is_uncertain(self) -> bool:
        return len(self.class_set) > 1

    def predicted(self, classes: Sequence[str]) -> str:
        return classes[int(np.argmax(self.probabilities))] if self.probabilities else ""

    def is_wrong(self, classes: Sequence[str]) -> bool:
        return bool(self.label and self.probabilities) and self.predicted(classes) != self.label


def write_predictions(folder: Path, predictions: Sequence[Prediction], classes: list[str]) -> None:
    outcome = ["prediction", *(f"prob_{name}" for name in classes)]
    write_csv(
        folder / PREDICTIONS_FILE,
        [*_COLUMNS, *outcome, "conformal_set", "uncertain", "threshold_call"],
        (
            [*(getattr(row, c) for c in _COLUMNS), *_outcome(row, classes), *_confidence(row)]
            for row in predictions
        ),
    )
    patients = defaultdict(list)
    for row in predictions:
        if row.patient_id:
            patients[row.patient_id].append(row)
    if patients:
        rows = (_patient_row(name, patients[name], classes) for name in sorted(patients))
        write_csv(folder / "patients.csv", [*_PATIENT_COLUMNS, *outcome], rows)


def read_predictions(folder: Path, classes: list[str]) -> list[Prediction]:
    path = folder / PREDICTIONS_FILE
    try:
        return [
            Prediction(
                **{column: row[column] for column in _COLUMNS},
                probabilities=_probabilities(row, classes) if row["status"] == OK else (),
                class_set=tuple(json.loads(row.get("conformal_set") or "[]")),
                threshold_call=row.get("threshold_call", ""),
            )
            for row in read_csv(path)
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise PgcidlError(
            f"{path} is not as pgcidl wrote it ({error}). Restore it, or predict again."
        ) from error


def _probabilities(row: dict[str, str], classes: list[str]) -> tuple[float, ...]:
    values = tuple(float(row[f"prob_{name}"]) for name in classes)
    if not math.isclose(sum(values), 1, abs_tol=1e-4):
        raise ValueError(f"the probabilities of {row['slide_id']} do not sum to 1")
    return values


def _outcome(row: Prediction, classes: list[str]) -> list[object]:
    return [row.predicted(classes), *(row.probabilities or [""] * len(classes))]


def _confidence(row: Prediction) -> list[str]:
    if not row.class_set:
        return ["", "", row.threshold_call]
    class_set = json.dumps(row.class_set, ensure_ascii=False)
    return [class_set, json.dumps(row.is_uncertain), row.threshold_call]


def _patient_row(patient_id: str, slides: list[Prediction], classes: list[str]) -> list[object]:
    def shared(column: str) -> str:
        values = {getattr(slide, column) for slide in slides} - {""}
        return values.pop() if len(values) == 1 else ""

    usable = [slide.probabilities for slide in slides if slide.status == OK]
    mean = tuple(np.mean(usable, axis=0).tolist()) if usable else ()
    failed = len(slides) - len(usable)
    return [
        patient_id,
        *map(shared, ("site", "fold", "label")),
        OK if usable else "no_slides",
        f"{failed} of {len(slides)} slides failed" if failed else "",
        len(usable),
        _PATIENT_RULE,
        *_outcome(Prediction(patient_id, probabilities=mean), classes),
    ]
