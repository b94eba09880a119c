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
from pgcidl.models.contract import FACTORS
from pgcidl.reporting.report import write_report
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import INPUTS_FILE, METRICS_FILE
from pgcidl.runs.map_checks import check_maps
from pgcidl.runs.metrics import faithfulness, slide_flow, summarise
from pgcidl.runs.result import Result
from pgcidl.runs.scoring import Scoring, with_relatives_seen
from pgcidl.runs.tables import write_inputs, write_predictions

# What each report that is finished says first. The demo sets it.
NOTE: ContextVar[str] = ContextVar("note", default="")


def finish(run: Run, cohort: Cohort, cache: Cache) -> Result:
    """Write the tables, the metrics and the report of a predicted cohort, and close the run."""
    warn_of_damage(cohort, damage := Warnings(shown=False))
    run.warnings += damage
    run.note = NOTE.get()
    run.knows_patients = all(slide.row.patient_id for slide in cohort.slides)
    write_inputs(run.folder, cohort, run.splits)
    predictions = _predictions(run, cohort, cache)
    write_predictions(run.folder, predictions, run.scoring)
    score_and_report(run, predictions)
    if not cohort.usable:
        raise PgcidlError(f"No slide could be predicted. {cohort.slides[0].error}")
    run.finished = True
    run.save()
    return run.result(cohort.failures)


def _predictions(run: Run, cohort: Cohort, cache: Cache) -> list[Prediction]:
    """A row for each slide that failed or was predicted. In `train`, those are the test slides."""
    tested = [(slide_id, fold.name) for fold in run.splits for slide_id in fold.test]
    fold_of, rows = dict(tested), []
    cross_validated = len(run.splits) > 1 and len(fold_of) == len(tested)
    for slide in cohort.slides:
        name, patient_id = slide.slide_id, slide.row.patient_id
        fold = fold_of.get(name, "") if cross_validated else ""
        label = run.target.spelling(slide.row.label)
        row = Prediction(name, patient_id, slide.row.site, fold, label, slide.status, slide.message)
        if slide.error:
            rows.append(row)
        elif name in fold_of or not run.splits:
            result = run.slide(name)
            unlike = None if result.unlikeness is None else result.unlikeness > 1
            seen = run.trained_on.overlap(slide.fingerprint(cache), patient_id)
            rows.append(replace(row, answer=result.answer, seen=seen, unlike=unlike))
    return with_relatives_seen(rows)


def score_and_report(
    run: Run,
    predictions: Sequence[Prediction],
    warnings: Sequence[str] = (),
    map_scores: Mapping[str, Any] | None = None,
    scoring: Scoring | None = None,
) -> None:
    """Write `metrics.json` and the report. `warnings` are about the labels that were scored."""
    scoring, bags = scoring or run.scoring, replace(run.scoring, include_seen=True)
    curves, tumours = [], {}
    counted = {row.slide_id for row in bags.units(predictions)}
    for row in (row for row in predictions if row.answer):
        slide = run.slide(row.slide_id)  # one at a time, as its vector may be large
        if slide.removal_curves and row.slide_id in counted:
            curves.append((row.patient, slide.removal_curves))
        if slide.factors:
            tumours[row.slide_id] = slide.factors[FACTORS[0]]
    metrics = summarise(predictions, scoring)
    metrics["flow"] = slide_flow(read_csv(run.folder / INPUTS_FILE), predictions, scoring)
    metrics |= {"faithfulness": faithfulness(curves), **(map_scores or {})}
    held_out = replace(scoring, level="slide").units(predictions)
    mapped = [(row.label, tumours[row.slide_id]) for row in held_out if row.slide_id in tumours]
    counts, doubts = check_maps(mapped, run)
    metrics |= counts
    metrics["warnings"] += doubts
    for warning in metrics["warnings"]:
        log.warning(warning)
    metrics["warnings"] = [w for w in warnings if w not in run.warnings] + metrics["warnings"]
    formats.METRICS.write(run.folder / METRICS_FILE, metrics)
    write_report(run, metrics, predictions, scoring)
