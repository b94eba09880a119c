"""`predictions.csv` and `patients.csv`."""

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
    """One slide's row. A failed slide has a status other than `OK`, and no probabilities."""

    slide_id: str
    patient_id: str = ""
    site: str = ""
    fold: str = ""
    label: str = ""
    status: str = OK
    message: str = ""
    probabilities: tuple[float, ...] = ()

    def predicted(self, classes: Sequence[str]) -> str:
        return classes[int(np.argmax(self.probabilities))] if self.probabilities else ""

    def is_wrong(self, classes: Sequence[str]) -> bool:
        return bool(self.label and self.probabilities) and self.predicted(classes) != self.label


def write_predictions(folder: Path, predictions: Sequence[Prediction], classes: list[str]) -> None:
    outcome = ["prediction", *(f"prob_{name}" for name in classes)]
    write_csv(
        folder / PREDICTIONS_FILE,
        [*_COLUMNS, *outcome],
        ([*(getattr(row, c) for c in _COLUMNS), *_outcome(row, classes)] for row in predictions),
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
            )
            for row in read_csv(path)
        ]
    except (KeyError, ValueError) as error:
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
