"""The last steps of `train`, `predict` and `evaluate`: tables, metrics and the report."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from pgcidl import formats
from pgcidl._console import Warnings, log
from pgcidl._csv import read_csv
from pgcidl._errors import PgcidlError
from pgcidl.compute.cache import Cache
from pgcidl.dataset.check import warn_of_damage
from pgcidl.dataset.cohort import Cohort
from pgcidl.evaluation.predictions import Prediction
from pgcidl.fine.measurements import Measurements
from pgcidl.reporting.model_card import write_model_card
from pgcidl.reporting.report import write_report
from pgcidl.reporting.verdict import gravest_first
from pgcidl.runs.covariates import score_covariates
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import FOLD_PREDICTIONS_FILE, INPUTS_FILE, METRICS_FILE
from pgcidl.runs.map_checks import check_maps
from pgcidl.runs.measurements import write_measurements
from pgcidl.runs.metrics import faithfulness, slide_flow, summarise
from pgcidl.runs.result import Result
from pgcidl.runs.resume import close
from pgcidl.runs.scoring import Scoring, with_relatives_seen
from pgcidl.runs.tables import (
    DIVIDED,
    read_predictions,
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
    predictions, measured = _predictions(run, cohort, cache)
    has_factors = next((bool(run.slide(name).factors) for name in measured), False)
    write_measurements(run.folder, predictions, measured, run.target, has_factors)
    write_predictions(run.folder, predictions, run.scoring)
    if run.has_given_splits and len(run.splits) > 1:
        write_slide_rows(run.folder / FOLD_PREDICTIONS_FILE, _by_fold(run, predictions), run.target)
    write_named(run.folder, warnings.named, predictions)
    metrics = score_and_report(run, predictions)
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


def _by_fold(run: Run, predictions: Sequence[Prediction]) -> list[Prediction]:
    """A row for each fold's own answer on each of its test slides."""
    rows = {row.slide_id: row for row in predictions if row.answer}
    apart = {name: run.slide(name).by_fold or {} for name, row in rows.items() if not row.fold}
    return [
        replace(row, fold=fold.name, answer=apart.get(row.slide_id, {}).get(index, row.answer))
        for index, fold in enumerate(run.splits)
        for row in (rows[name] for name in fold.test if name in rows)
    ]


def _predictions(
    run: Run, cohort: Cohort, cache: Cache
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
            result = run.slide(name)
            if result.measurements:
                measured[name] = result.measurements
            seen = run.trained_on.overlap(slide.fingerprint(cache), patient_id)
            rows.append(replace(row, answer=result.answer, seen=seen, unlike=result.is_unlike))
    return with_relatives_seen(rows), measured


def score_and_report(
    run: Run,
    predictions: Sequence[Prediction],
    warnings: Sequence[str] = (),
    map_scores: Mapping[str, Any] | None = None,
    scoring: Scoring | None = None,
    earlier: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write `metrics.json` and the report. `warnings` are about the labels that were scored.

    The maps' scores among the `earlier` metrics stay, unless there are new ones.
    """
    scoring, bags = scoring or run.scoring, replace(run.scoring, include_seen=True)
    curves, tumours = [], {}
    counted = {row.slide_id for row in bags.units(predictions)}
    for row in (row for row in predictions if row.answer):
        slide = run.slide(row.slide_id)  # one at a time, as its vector may be large
        if slide.removal_curves and row.slide_id in counted:
            curves.append((row.patient, slide.removal_curves))
        if slide.factors:
            tumours[row.slide_id] = slide.factors[run.target.factors[0]]
    metrics = summarise(predictions, scoring, _read_by_fold(run, predictions))
    metrics["covariates"] = score_covariates(run, predictions, scoring)
    metrics["n_divided_patients"] = len(run.divided_patients)
    metrics["flow"] = slide_flow(read_csv(run.folder / INPUTS_FILE), predictions, scoring)
    metrics |= {"faithfulness": faithfulness(curves), **(map_scores or {})}
    held_out = replace(scoring, level="slide").units(predictions)
    mapped = [(row.label, tumours[row.slide_id]) for row in held_out if row.slide_id in tumours]
    counts, doubts = check_maps(mapped, run)
    metrics |= counts
    metrics["warnings"] += doubts
    if earlier and not map_scores:
        metrics |= {name: own for name, own in earlier.items() if name not in {*metrics, "format"}}
    for warning in gravest_first(metrics["warnings"]):
        log.warning(warning)
    metrics["warnings"] = [w for w in warnings if w not in run.warnings] + metrics["warnings"]
    formats.METRICS.write(run.folder / METRICS_FILE, metrics)
    write_report(run, metrics, predictions, scoring)
    return metrics


def _read_by_fold(run: Run, predictions: Sequence[Prediction]) -> list[Prediction]:
    """Each fold's own rows, where it has them, with the labels that are now being scored."""
    if not (run.folder / FOLD_PREDICTIONS_FILE).is_file():
        return []
    rows = {row.slide_id: row for row in predictions}
    stored = read_predictions(run.folder, run.target, FOLD_PREDICTIONS_FILE)
    return [replace(rows[own.slide_id], fold=own.fold, answer=own.answer) for own in stored]
