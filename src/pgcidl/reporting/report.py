"""`report.html`: one file that opens offline."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from pgcidl._atomic import write_text
from pgcidl._console import interval_text
from pgcidl.evaluation.intervals import RESAMPLES
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.evaluation.summary import as_arrays, scored
from pgcidl.evaluation.units import Scoring
from pgcidl.models.contract import FACTORS
from pgcidl.reporting.charts import learning_chart, reliability_chart, removal_chart, roc_chart
from pgcidl.reporting.layout import REPORT_FILE
from pgcidl.reporting.methods import flow_lines, methods_paragraph, write_methods
from pgcidl.reporting.page import data_url, rendered
from pgcidl.reporting.slide_entries import gallery, slide_entries
from pgcidl.reporting.style import FACTOR_COLOURS, FACTOR_LEGENDS


def write_report(
    out: Path,
    run: Mapping[str, Any],
    metrics: Mapping[str, Any],
    predictions: Sequence[Prediction],
    scoring: Scoring,
) -> None:
    """`run` and `metrics` are the contents of `run.json` and `metrics.json`."""
    classes = metrics["classes"]
    entries = slide_entries(out, predictions, classes)
    slides = [row for row in predictions if row.status == OK]
    script = files("pgcidl.reporting").joinpath("slide_table.js").read_text()
    aucs = {name: estimate["value"] for name, estimate in metrics["auc_by_class"].items()}
    outcomes = as_arrays(scored(scoring.units(predictions), classes), classes)
    charts = {
        "roc": any(auc is not None for auc in aucs.values()) and roc_chart(*outcomes, aucs),
        "reliability": metrics["n"] and reliability_chart(*outcomes),
        "removal": slides and removal_chart(metrics["faithfulness"]),
        "learning": run["history"] and learning_chart(run["history"]),
    }
    page = rendered(
        "report.html.j2",
        run=run,
        metrics=metrics,
        classes=classes,
        resamples=RESAMPLES,
        methods=methods_paragraph(run, metrics),
        flow=flow_lines(metrics["flow"]),
        interval_text=interval_text,
        slides=slides,
        failed=[row for row in predictions if row.status != OK],
        entries=entries,
        gallery=gallery(out, entries),
        factors=dict(zip(FACTORS, zip(FACTOR_LEGENDS, FACTOR_COLOURS, strict=True), strict=True)),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **{name: data_url("svg+xml", svg) if svg else None for name, svg in charts.items()},
    )
    write_methods(out, run, metrics)
    write_text(out / REPORT_FILE, page)
