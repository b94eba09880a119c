"""An output folder's tables: `predictions.csv`, `patients.csv` and `inputs.csv`."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from pgcidl._csv import as_written, read_csv, write_csv
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.runs.layout import INPUTS_FILE, PATIENTS_FILE, PREDICTIONS_FILE
from pgcidl.runs.scoring import Scoring, by_patient
from pgcidl.slides.left_out import REASONS
from pgcidl.targets.base import Target

_COLUMNS = ("slide_id", "patient_id", "site", "fold", "label", "status", "message")
_FLAGS = ("seen_in_training", "unlike_training")
_INPUTS = ("slide_id", "path", "label", "status", "message", "used_for", "tiles", "damaged_tiles")
NO_FAILURES = OK, "other_class", "no_label", "no_split"
_ONE_BAG = "one bag of all slides' tiles"
DIVIDED = "The given splits divide this patient."


def write_predictions(folder: Path, predictions: Sequence[Prediction], scoring: Scoring) -> None:
    """Write the table of slides and, where patients are known, that of patients."""
    write_slide_rows(folder / PREDICTIONS_FILE, predictions, scoring.target)
    known = sorted((row for row in predictions if row.patient_id), key=lambda row: row.patient_id)
    if known:
        own = *scoring.target.label_cells(""), *scoring.target.cells(None, of_patient=True)
        patients = (_patient_row(slides, scoring) for slides in by_patient(known))
        write_csv(
            folder / PATIENTS_FILE, [*_COLUMNS[1:], "slides", "rule", *own, *_FLAGS], patients
        )


def write_slide_rows(path: Path, predictions: Sequence[Prediction], target: Target) -> None:
    rows = (
        [
            *(getattr(row, name) for name in _COLUMNS),
            *target.label_cells(row.label).values(),
            *target.cells(row.answer).values(),
            row.seen,
            row.unlike,
        ]
        for row in predictions
    )
    write_csv(path, [*_COLUMNS, *target.label_cells(""), *target.cells(None), *_FLAGS], rows)


def read_predictions(
    folder: Path, target: Target, name: str = PREDICTIONS_FILE
) -> list[Prediction]:
    path = folder / name
    with as_written(path):
        return [
            Prediction(
                **{column: row[column] for column in _COLUMNS},
                answer=target.read_cells(row) if row["status"] == OK else None,
                seen=row.get("seen_in_training", ""),
                unlike=json.loads(row.get("unlike_training", "").lower() or "null"),
            )
            for row in read_csv(path)
        ]


def _patient_row(slides: list[Prediction], scoring: Scoring) -> list[object]:
    patient, usable = scoring.joined(slides), sum(slide.status == OK for slide in slides)
    failed = len(slides) - usable
    notes = [f"{failed} of {len(slides)} slides failed"] * bool(failed)
    notes += [DIVIDED] * any(DIVIDED in slide.message for slide in slides)
    return [
        *(patient.patient_id, patient.site, patient.fold, patient.label),
        OK if usable else "no_slides",
        ". ".join(notes),
        usable,
        _ONE_BAG if scoring.level == "patient" else scoring.target.patient_rule,
        *scoring.target.label_cells(patient.label).values(),
        *scoring.target.cells(patient.answer, of_patient=True).values(),
        max(slide.seen for slide in slides),
        max((slide.unlike for slide in slides if slide.unlike is not None), default=None),
    ]


def write_named(
    folder: Path, named: Mapping[str, Sequence[str]], predictions: Sequence[Prediction]
) -> None:
    """Write `warnings.csv`: all that each warning applies to, of which its text names a few."""
    rows = [(what, name) for what, names in named.items() for name in names]
    rows += [("Unlike the training data", row.slide_id) for row in predictions if row.unlike]
    rows += [("Seen in training", row.slide_id) for row in predictions if row.seen]
    if rows:
        write_csv(folder / "warnings.csv", ("warning", "name"), rows)


def write_inputs(folder: Path, cohort: Cohort, folds: Sequence[Fold]) -> None:
    """Write what became of every input, also of those that were not predicted."""
    uses: dict[str, dict[str, None]] = defaultdict(dict)
    for use in ("train", "val", "test"):
        for slide_id in (slide_id for fold in folds for slide_id in getattr(fold, use)):
            uses[slide_id][use] = None
    rows, has_sides = [], any(slide.row.sides for slide in cohort.slides)
    for slide in (cohort.by_id.get(found.slide_id, found) for found in cohort.discovered):
        row, status, message = slide.row, slide.status, slide.message
        if status == OK and slide.slide_id not in cohort.by_id:
            status = "other_class" if row.label else "no_label"
            message = "Its label is empty." if row.line else "It has no row in the table."
            message = "Its label is not among --classes." if row.label else message
            if has_sides and row.label and not row.sides:
                status, message = "no_split", "It is in no split."
        use = " ".join(uses[slide.slide_id]) if folds else "predict" if status == OK else ""
        tiles = (slide.facts.tiles, slide.damaged_tiles) if status == OK else ("", "")
        lost = slide.left_out
        shares = [lost[name].share if name in lost else "" for name in REASONS]
        rows.append(
            (slide.slide_id, str(slide.path), row.label, status, message, use, *tiles, *shares)
        )
    write_csv(folder / INPUTS_FILE, [*_INPUTS, *(f"{name}_share" for name in REASONS)], rows)
