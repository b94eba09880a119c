"""The last steps of `train` and `predict`: tables, metrics and the report."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl.compute.cache import Cache
from pgcidl.dataset.check import warn_of_damage
from pgcidl.dataset.cohort import Cohort
from pgcidl.evaluation.predictions import Prediction
from pgcidl.fine.measurements import Measurements
from pgcidl.reporting.model_card import write_model_card
from pgcidl.reporting.report import write_report
from pgcidl.reporting.scores import write_metrics
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import FOLD_PREDICTIONS_FILE
from pgcidl.runs.measurements import write_measurements
from pgcidl.runs.records import SlideRecords
from pgcidl.runs.result import Result
from pgcidl.runs.resume import close
from pgcidl.runs.scoring import with_relatives_seen
from pgcidl.runs.tables import (
    DIVIDED,
    write_inputs,
    write_named,
    write_predictions,
    write_slide_rows,
)

# What each report that is finished says first. The demo sets it.
NOTE: ContextVar[str] = ContextVar("note", default="")


def finish(run: Run, cohort: Cohort, cache: Cache) -> Result:
    """Write the tables, the metrics and the report of a predicted cohort, and close the run."""
    run.warnings = warnings = Warnings(run.warnings, shown=False)
    warn_of_damage(cohort, warnings)
    run.note = " ".join(filter(None, [NOTE.get(), _overlap_note(run)]))
    run.knows_patients = all(slide.row.patient_id for slide in cohort.slides)
    write_inputs(run.folder, cohort, run.splits)
    records = SlideRecords(run)
    predictions, measured = _predictions(run, records, cohort, cache)
    has_factors = next((bool(records[name].factors) for name in measured), False)
    write_measurements(run.folder, predictions, measured, run.target, has_factors)
    write_predictions(run.folder, predictions, run.scoring)
    if run.has_given_splits and len(run.splits) > 1:
        by_fold = _by_fold(run, records, predictions)
        write_slide_rows(run.folder / FOLD_PREDICTIONS_FILE, by_fold, run.target)
    write_named(run.folder, warnings.named, predictions)
    metrics = write_metrics(run, records, predictions)
    write_report(run, metrics, predictions, run.scoring, records)
    if run.command == "train":
        write_model_card(run, metrics)
    if not cohort.usable:
        raise PgcidlError(f"No slide could be predicted. {cohort.slides[0].error}")
    close(run, cohort, cache)
    return run.result(cohort.failures)


def _overlap_note(run: Run) -> str:
    count = len(run.divided_patients)
    whom = f"{count} patients" if count > 1 else "one patient"
    return f"The given splits divide {whom}, so the scores are too good." * bool(count)


def _by_fold(
    run: Run, records: SlideRecords, predictions: Sequence[Prediction]
) -> list[Prediction]:
    """A row for each fold's own answer on each of its test slides."""
    rows = {row.slide_id: row for row in predictions if row.answer}
    apart = {name: records[name].by_fold or {} for name, row in rows.items() if not row.fold}
    return [
        replace(row, fold=fold.name, answer=apart.get(row.slide_id, {}).get(index, row.answer))
        for index, fold in enumerate(run.splits)
        for row in (rows[name] for name in fold.test if name in rows)
    ]


def _predictions(
    run: Run, records: SlideRecords, cohort: Cohort, cache: Cache
) -> tuple[list[Prediction], dict[str, Measurements]]:
    """A row for each slide that failed or was predicted. In `train`, those are the test slides."""
    measured = {}
    fold_of, rows, divided = dict[str, str](), [], set(run.divided_patients)
    for slide_id, name in ((own, fold.name) for fold in run.splits for own in fold.test):
        fold_of[slide_id] = name if len(run.splits) > 1 and slide_id not in fold_of else ""
    for slide in cohort.slides:
        name, patient_id = slide.slide_id, slide.row.patient_id
        fold = fold_of.get(name, "")
        message = f"{slide.message} {DIVIDED * (patient_id in divided)}"
        label = run.target.spelling(slide.row.label)
        row = Prediction(
            name, patient_id, slide.row.site, fold, label, slide.status, message.strip()
        )
        if slide.error:
            rows.append(row)
        elif name in fold_of or not run.splits:
            result = records[name]
            if result.measurements:
                measured[name] = result.measurements
            seen = run.trained_on.overlap(slide.fingerprint(cache), patient_id)
            rows.append(replace(row, answer=result.answer, seen=seen, unlike=result.is_unlike))
    return with_relatives_seen(rows), measured
