"""Metrics and the report, for `train`, `predict` and `evaluate` alike."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pgcidl._console import Warnings, log
from pgcidl._names import some_of
from pgcidl._records import read_record, write_json
from pgcidl.cohort.table import Row
from pgcidl.evaluation import summary
from pgcidl.evaluation.predictions import Prediction
from pgcidl.reporting.layout import REPORT_FILE
from pgcidl.reporting.report import write_report
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run


def score_and_report(
    out: Path, run: Run, predictions: Sequence[Prediction], warnings: Sequence[str] = ()
) -> None:
    """`warnings` are about the labels used here, so they are kept with the metrics."""
    metrics = summary.summarise(predictions, run.classes)
    for warning in metrics["warnings"]:
        log.warning(warning)
    metrics["warnings"] = [w for w in warnings if w not in run.warnings] + metrics["warnings"]
    write_json(out / summary.METRICS_FILE, metrics, summary.FORMAT)
    write_report(out, dataclasses.asdict(run), metrics, predictions)


def warn_of_training_slides(rows: Iterable[Row], warnings: Warnings) -> None:
    if seen := [row.slide_id for row in rows if row.label and row.split in ("train", "val")]:
        warnings.add(
            f"The table marks {len(seen)} scored slides as train or val: {some_of(seen)}. If the "
            "model was trained on them, these metrics are too good."
        )


def result_of(out: Path, failed: dict[str, str] | None = None) -> Result:
    metrics = read_record(out / summary.METRICS_FILE, dict[str, Any], summary.FORMAT)
    return Result(out=out, report=out / REPORT_FILE, metrics=metrics, failed=failed or {})


def already_finished(out: Path) -> Result:
    log.info(f"{out} already holds this run, finished. Nothing was changed.")
    return result_of(out)
