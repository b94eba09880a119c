"""Scoring a run's predictions into `metrics.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pgcidl import formats
from pgcidl._console import log
from pgcidl._csv import read_csv
from pgcidl.evaluation.predictions import Prediction
from pgcidl.reporting.verdict import gravest_first
from pgcidl.runs.covariates import score_covariates
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import FOLD_PREDICTIONS_FILE, INPUTS_FILE, METRICS_FILE
from pgcidl.runs.map_checks import check_maps
from pgcidl.runs.metrics import faithfulness, slide_flow, summarise
from pgcidl.runs.records import SlideRecords
from pgcidl.runs.scoring import Scoring
from pgcidl.runs.tables import read_predictions


def write_metrics(
    run: Run,
    records: SlideRecords,
    predictions: Sequence[Prediction],
    warnings: Sequence[str] = (),
    map_scores: Mapping[str, Any] | None = None,
    scoring: Scoring | None = None,
    earlier: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write and return `metrics.json`. `warnings` are about the labels that were scored.

    The maps' scores among the `earlier` metrics stay, unless there are new ones.
    """
    scoring = scoring or run.scoring
    bags = replace(run.scoring, include_seen=True)
    curves = []
    tumours = {}
    counted = {row.slide_id for row in bags.units(predictions)}
    for row in (row for row in predictions if row.answer):
        slide = records[row.slide_id]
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
    return metrics


def _read_by_fold(run: Run, predictions: Sequence[Prediction]) -> list[Prediction]:
    """Each fold's own rows, where it has them, with the labels that are now being scored."""
    if not (run.folder / FOLD_PREDICTIONS_FILE).is_file():
        return []
    rows = {row.slide_id: row for row in predictions}
    stored = read_predictions(run.folder, run.target, FOLD_PREDICTIONS_FILE)
    return [replace(rows[own.slide_id], fold=own.fold, answer=own.answer) for own in stored]
