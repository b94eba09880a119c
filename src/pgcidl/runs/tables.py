"""An output folder's tables: its predictions, inputs, measurements, and all that is scored."""

import json
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pgcidl._atomic import write_bytes
from pgcidl._csv import as_written, read_csv, write_csv
from pgcidl._notices import Notice
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.dataset.folds import Fold
from pgcidl.evaluation.intervals import Values
from pgcidl.evaluation.operating import operating_table, positive_index
from pgcidl.evaluation.subgroups import Groups
from pgcidl.fine.measurements import Counts, Measurements
from pgcidl.formats import EVALUATED
from pgcidl.results.answers import OK, Prediction, grouped
from pgcidl.results.slide import SlideResult
from pgcidl.runs import layout
from pgcidl.runs.run import FinishedRun, Run
from pgcidl.slides.tileset import REASONS
from pgcidl.targets.base import Target

_COLUMNS = ("slide_id", "patient_id", "site", "fold", "label", "status", "message")
_FLAGS = ("seen_in_training", "unlike_training")
_INPUTS = ("slide_id", "path", "label", "status", "message", "used_for", "tiles", "damaged_tiles")
_NO_FAILURES = OK, "other_class", "no_label", "no_split"
_COVARIATE_SOURCES = "covariates_alone", "together"
_ONE_BAG = "one bag of all slides' tiles"
_DIVIDED = "The splits divide this patient."


def labelled(row: Prediction, label: str, target: Target) -> Prediction:
    """The row with a table's label, as the outputs spell it and as it is scored."""
    label = target.labels.spelling(label)
    return replace(row, label=label, truth=target.labels.parse(label))


def marked_if_divided(row: Prediction, divided_patients: Container[str]) -> Prediction:
    if row.patient_id not in divided_patients or _DIVIDED in row.message:
        return row
    return replace(row, message=f"{row.message} {_DIVIDED}".strip())


def write_predictions(run: FinishedRun, predictions: Sequence[Prediction]) -> None:
    """Write the table of slides and, where patients are known, that of patients."""
    write_slide_rows(run.folder / layout.PREDICTIONS_FILE, predictions, run.target)
    (run.folder / layout.LATER_LABELS_FILE).unlink(missing_ok=True)
    patients = grouped(predictions, "patient_id")
    answer = run.target.labels.cells("", None, of_patient=True)
    _write_if_any(
        run.folder / layout.PATIENTS_FILE,
        [*_COLUMNS[1:], "slides", "rule", *answer, *_FLAGS],
        [_patient_row(run, patients[name]) for name in sorted(patients)],
    )


def write_slide_rows(path: Path, predictions: Sequence[Prediction], target: Target) -> None:
    rows = (
        [
            *(getattr(row, name) for name in _COLUMNS),
            *target.labels.cells(row.label, row.answer).values(),
            row.seen,
            row.unlike,
        ]
        for row in predictions
    )
    write_csv(path, [*_COLUMNS, *target.labels.cells("", None), *_FLAGS], rows)


def _patient_row(run: FinishedRun, slides: list[Prediction]) -> list[object]:
    patient = run.scoring.joined(slides)
    usable = sum(slide.status == OK for slide in slides)
    notes = []
    if usable < len(slides):
        notes.append(f"{len(slides) - usable} of {len(slides)} slides failed")
    if any(_DIVIDED in slide.message for slide in slides):
        notes.append(_DIVIDED)
    return [
        *(patient.patient_id, patient.site, patient.fold, patient.label),
        OK if usable else "no_slides",
        ". ".join(notes),
        usable,
        _ONE_BAG if run.model.level == "patient" else run.target.scores.patient_rule,
        *run.target.labels.cells(patient.label, patient.answer, of_patient=True).values(),
        max(slide.seen for slide in slides),
        max((slide.unlike for slide in slides if slide.unlike is not None), default=None),
    ]


def read_predictions(run: Run) -> list[Prediction]:
    """The rows that `metrics.json` scores."""
    rows = _read_slide_rows(run.folder / layout.PREDICTIONS_FILE, run.target)
    path = run.folder / layout.LATER_LABELS_FILE
    if not path.is_file():
        return rows
    labels = EVALUATED.read(path, dict[str, Any])["labels"]
    return [labelled(row, labels.get(row.slide_id, row.label), run.target) for row in rows]


def read_first_predictions(run: Run) -> list[Prediction]:
    """The rows with the labels, patients and sites of the run's own table."""
    kept = run.folder / layout.FIRST_PREDICTIONS_FILE
    path = kept if kept.is_file() else run.folder / layout.PREDICTIONS_FILE
    return _read_slide_rows(path, run.target)


def keep_first_predictions(run: Run) -> None:
    """Copy them aside, before another table's cells take their place."""
    kept = run.folder / layout.FIRST_PREDICTIONS_FILE
    if not kept.is_file():
        write_bytes(kept, (run.folder / layout.PREDICTIONS_FILE).read_bytes())


def _read_slide_rows(path: Path, target: Target) -> list[Prediction]:
    with as_written(path):
        return [
            Prediction(
                slide_id=row["slide_id"],
                patient_id=row["patient_id"],
                site=row["site"],
                fold=row["fold"],
                label=row["label"],
                truth=target.labels.parse(row["label"]),
                status=row["status"],
                message=row["message"],
                answer=target.labels.read_answer(row) if row["status"] == OK else None,
                seen=row.get("seen_in_training", ""),
                unlike=json.loads(row.get("unlike_training", "").lower() or "null"),
            )
            for row in read_csv(path)
        ]


def write_warnings(folder: Path, notices: Iterable[Notice]) -> None:
    """Write all that each notice applies to, of which its message names a few."""
    rows = [(n.text.removesuffix("."), name, n.code) for n in notices for name in n.slides]
    _write_if_any(folder / layout.WARNINGS_FILE, ("warning", "name", "code"), rows)


def write_inputs(folder: Path, cohort: Cohort, folds: Sequence[Fold]) -> None:
    """Write what became of every input, also of those that were not predicted."""
    uses: dict[str, dict[str, None]] = defaultdict(dict)
    for use in ("train", "val", "test"):
        for fold in folds:
            for slide_id in getattr(fold, use):
                uses[slide_id][use] = None
    has_sides = any(slide.row.sides for slide in cohort.slides)
    rows = []
    for found in cohort.discovered:
        slide = cohort.by_id.get(found.slide_id, found)
        takes_part = slide.error or slide.slide_id in cohort.by_id
        status, message = (slide.status, slide.message) if takes_part else _unused(slide, has_sides)
        use = " ".join(uses[slide.slide_id])
        if status == OK and not folds:
            use = "predict"
        tiles = (slide.facts.tiles, slide.damaged_tiles) if status == OK else ("", "")
        lost = slide.left_out
        shares = [lost[name].share if name in lost else "" for name in REASONS]
        known = slide.slide_id, str(slide.path), slide.row.label
        rows.append((*known, status, message, use, *tiles, *shares, slide.row.patient_id))
    columns = [*_INPUTS, *(f"{reason}_share" for reason in REASONS), "patient_id"]
    write_csv(folder / layout.INPUTS_FILE, columns, rows)


def _unused(slide: SlideInput, has_sides: bool) -> tuple[str, str]:
    """The status and the message of a sound input that took no part."""
    row = slide.row
    if not row.label:
        return "no_label", "Its label is empty." if row.line else "It has no row in the table."
    if has_sides and not row.sides:
        return "no_split", "It is in no split."
    return "other_class", "Its label is not among --classes."


def read_failures(folder: Path) -> dict[str, str]:
    """The message for each slide that failed in a finished run."""
    path = folder / layout.INPUTS_FILE
    rows = read_csv(path) if path.is_file() else []
    return {row["slide_id"]: row["message"] for row in rows if row["status"] not in _NO_FAILURES}


def write_covariates(run: Run, values: Mapping[str, Values]) -> None:
    """Store each slide's values (2, outputs): from the covariates alone, and with the slides."""
    rows = ([slide_id, *found.ravel().tolist()] for slide_id, found in values.items())
    write_csv(run.folder / layout.COVARIATES_FILE, ["slide_id", *_covariate_columns(run)], rows)


def read_covariates(run: Run) -> dict[str, Values]:
    path = run.folder / layout.COVARIATES_FILE
    if not path.is_file():
        return {}
    with as_written(path):
        return {
            row["slide_id"]: np.reshape([float(row[n]) for n in _covariate_columns(run)], (2, -1))
            for row in read_csv(path)
        }


def _covariate_columns(run: Run) -> list[str]:
    return [f"{source}_{output}" for source in _COVARIATE_SOURCES for output in run.target.outputs]


def write_groups(folder: Path, groups: Groups) -> None:
    """Store each slide's group in each column of `--by`, in the order of the groups."""
    rows = []
    for column, members in groups.items():
        for name, slide_ids in members.items():
            rows += [(slide_id, column, name) for slide_id in slide_ids]
    _write_if_any(folder / layout.GROUPS_FILE, ("slide_id", "column", "group"), rows)


def stored_groups(folder: Path) -> Groups:
    path = folder / layout.GROUPS_FILE
    groups: dict[str, dict[str, list[str]]] = {}
    with as_written(path):
        for row in read_csv(path) if path.is_file() else ():
            members = groups.setdefault(row["column"], {})
            members.setdefault(row["group"], []).append(row["slide_id"])
    return groups


def write_operating_points(run: Run, scored: Sequence[Prediction]) -> None:
    """Write the rates at every threshold, if there are two classes and any row is scored."""
    path = run.folder / layout.OPERATING_POINTS_FILE
    positive = positive_index(run.target.scores, run.target.normal_class)
    if positive is None or not scored:
        path.unlink(missing_ok=True)
        return
    truth, probabilities = run.target.scores.arrays(scored)
    table = operating_table(truth == positive, probabilities[:, positive])
    rows = []
    for values in zip(*(column.tolist() for column in table.values()), strict=True):
        cells = [None if math.isnan(value) else value for value in values]
        rows.append([*cells, run.target.outputs[positive]])
    write_csv(path, [*table, "positive_class"], rows)


def write_measurements(
    run: Run, predictions: Sequence[Prediction], records: Mapping[str, SlideResult]
) -> None:
    """Write a row for each slide and for each known patient. A failed slide's cells are empty."""
    results = [records[row.slide_id] for row in predictions if row.answer]
    measured = {slide.slide_id: slide.measurements for slide in results if slide.measurements}
    if results and not measured:  # there is no map, or the first release made it
        return
    has_factors = any(slide.factors for slide in results)

    def cells(found: Measurements | None) -> dict[str, object]:
        return _cells(found or Measurements((0, 0, 0), False), run.target, has_factors)

    rows: list[list[object]] = [
        [row.slide_id, row.patient_id, *cells(measured.get(row.slide_id)).values()]
        for row in predictions
    ]
    write_csv(run.folder / layout.MEASUREMENTS_FILE, ["slide_id", "patient_id", *cells(None)], rows)
    patients = grouped((row for row in predictions if row.slide_id in measured), "patient_id")
    rows = []
    for name, slides in sorted(patients.items()):
        total = Measurements.total([measured[row.slide_id] for row in slides])
        rows.append([name, len(slides), *cells(total).values()])
    path = run.folder / layout.PATIENT_MEASUREMENTS_FILE
    _write_if_any(path, ["patient_id", "slides", *cells(None)], rows)


def _cells(found: Measurements, target: Target, has_factors: bool) -> dict[str, object]:
    first, second = target.factors[:2]
    cells: dict[str, object] = {
        f"{first}_mm2": found.amounts[0] if found.is_scaled else None,
        f"{second}_mm2": found.amounts[1] if found.is_scaled else None,
        f"{first}_share": _share(found.amounts, 0),
        f"{second}_share": _share(found.amounts, 1),
    }
    if not target.is_number:
        cells |= {
            "regions": found.regions,
            "largest_region_mm": found.largest_region_mm,
            f"{second}_within": _share(found.within, 1),
            f"{second}_around": _share(found.around, 1),
        }
    cells = {"tissue_mm2": sum(found.amounts) if found.is_scaled else None} | (
        cells if has_factors else dict.fromkeys(cells)
    )
    return {name: round(v, 9) if isinstance(v, float) else v for name, v in cells.items()}


def _share(amounts: Counts | None, factor: int) -> float | None:
    return amounts[factor] / sum(amounts) if amounts and any(amounts) else None


def _write_if_any(path: Path, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        write_csv(path, columns, rows)
    else:
        path.unlink(missing_ok=True)
