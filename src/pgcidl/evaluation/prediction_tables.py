"""`predictions.csv` and `patients.csv`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pgcidl._errors import PgcidlError
from pgcidl._spreadsheet import read_csv, write_csv
from pgcidl.dataset.classes import grade_values
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.evaluation.units import Scoring, by_patient, joined

PREDICTIONS_FILE = "predictions.csv"
_COLUMNS = ("slide_id", "patient_id", "site", "fold", "label", "status", "message")
_FLAGS = ("conformal_set", "uncertain", "threshold_call", "seen_in_training", "unlike_training")
_PATIENT_COLUMNS = ("patient_id", "site", "fold", "label", "status", "message", "slides", "rule")
_RULES = {"slide": "mean of the slides' probabilities", "patient": "one bag of all slides' tiles"}


def write_predictions(folder: Path, predictions: Sequence[Prediction], scoring: Scoring) -> None:
    outcome = ["prediction", *(f"prob_{name}" for name in scoring.classes)]
    outcome += ["expected_grade"] * scoring.ordinal
    write_csv(
        folder / PREDICTIONS_FILE,
        [*_COLUMNS, *outcome, *_FLAGS],
        (
            [*(getattr(row, c) for c in _COLUMNS), *_outcome(row, scoring), *_flags(row)]
            for row in predictions
        ),
    )
    known = sorted((row for row in predictions if row.patient_id), key=lambda row: row.patient_id)
    if known:
        rows = (_patient_row(slides, scoring) for slides in by_patient(known))
        write_csv(folder / "patients.csv", [*_PATIENT_COLUMNS, *outcome, *_FLAGS[-2:]], rows)


def read_predictions(folder: Path, classes: list[str]) -> list[Prediction]:
    path = folder / PREDICTIONS_FILE
    try:
        return [
            Prediction(
                **{column: row[column] for column in _COLUMNS},
                probabilities=_probabilities(row, classes) if row["status"] == OK else (),
                class_set=tuple(json.loads(row.get("conformal_set") or "[]")),
                threshold_call=row.get("threshold_call", ""),
                seen=row.get("seen_in_training", ""),
                unlike=json.loads(row.get("unlike_training", "").lower() or "null"),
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


def _outcome(row: Prediction, scoring: Scoring) -> list[object]:
    classes = scoring.classes
    if not row.probabilities:
        return [""] * (1 + len(classes) + scoring.ordinal)
    grade = [float(np.dot(row.probabilities, grade_values(classes)))] if scoring.ordinal else []
    return [row.predicted(classes), *row.probabilities, *grade]


def _flags(row: Prediction) -> list[str]:
    class_set = json.dumps(row.class_set, ensure_ascii=False) if row.class_set else ""
    uncertain = _truth(row.is_uncertain if row.class_set else None)
    return [class_set, uncertain, row.threshold_call, row.seen, _truth(row.unlike)]


def _truth(value: bool | None) -> str:
    return "" if value is None else json.dumps(value)


def _patient_row(slides: list[Prediction], scoring: Scoring) -> list[object]:
    patient, usable = joined(slides), sum(slide.status == OK for slide in slides)
    failed = len(slides) - usable
    return [
        *(patient.patient_id, patient.site, patient.fold, patient.label),
        OK if usable else "no_slides",
        f"{failed} of {len(slides)} slides failed" if failed else "",
        usable,
        _RULES[scoring.level],
        *_outcome(patient, scoring),
        max(slide.seen for slide in slides),
        _truth(max((slide.unlike for slide in slides if slide.unlike is not None), default=None)),
    ]
