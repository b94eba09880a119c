"""Metrics and the report, for `train`, `predict` and `evaluate` alike."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pgcidl._console import log
from pgcidl._records import read_record, write_json
from pgcidl._spreadsheet import read_csv
from pgcidl.evaluation import summary
from pgcidl.evaluation.flow import slide_flow
from pgcidl.evaluation.predictions import Prediction
from pgcidl.evaluation.units import Scoring
from pgcidl.reporting.layout import REPORT_FILE, slide_folder
from pgcidl.reporting.report import write_report
from pgcidl.reporting.slide_map import read_slide
from pgcidl.workflows._input_table import INPUTS_FILE
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run


def score_and_report(
    out: Path,
    run: Run,
    predictions: Sequence[Prediction],
    warnings: Sequence[str] = (),
    map_scores: Mapping[str, Any] | None = None,
    scoring: Scoring | None = None,
) -> None:
    """`warnings` are about the labels used here, so they are kept with the metrics."""
    scoring = scoring or run.scoring
    curves = [
        (row.patient, read_slide(slide_folder(out, row.slide_id)).removal_curves)
        for row in dataclasses.replace(run.scoring, include_seen=True).units(predictions)
    ]
    metrics = summary.summarise(predictions, scoring)
    metrics["flow"] = slide_flow(read_csv(out / INPUTS_FILE), predictions, scoring)
    metrics |= {"faithfulness": summary.faithfulness(curves), **(map_scores or {})}
    for warning in metrics["warnings"]:
        log.warning(warning)
    metrics["warnings"] = [w for w in warnings if w not in run.warnings] + metrics["warnings"]
    write_json(out / summary.METRICS_FILE, metrics, summary.FORMAT)
    write_report(out, dataclasses.asdict(run), metrics, predictions, scoring)


def result_of(out: Path, failed: dict[str, str] | None = None) -> Result:
    metrics = read_record(out / summary.METRICS_FILE, dict[str, Any], summary.FORMAT)
    return Result(out=out, report=out / REPORT_FILE, metrics=metrics, failed=failed or {})


def already_finished(out: Path) -> Result:
    log.info(f"{out} already holds this run, finished. Nothing was changed.")
    return result_of(out)
