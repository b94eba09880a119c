"""`report.html`: one file that opens offline."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from pgcidl._atomic import write_text
from pgcidl._console import interval_text
from pgcidl.evaluation.intervals import RESAMPLES
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.evaluation.summary import as_arrays, scored
from pgcidl.evaluation.units import Scoring
from pgcidl.reporting.charts import learning_chart, reliability_chart, removal_chart, roc_chart
from pgcidl.reporting.layout import REPORT_FILE, overview_path
from pgcidl.reporting.methods import flow_lines, methods_paragraph, write_methods
from pgcidl.reporting.page import data_url, rendered

_MAX_PICTURES = 100  # about 10 MB, so that the file can still be mailed
_PICTURE_PX = 1200


def write_report(
    out: Path,
    run: Mapping[str, Any],
    metrics: Mapping[str, Any],
    predictions: Sequence[Prediction],
    scoring: Scoring,
) -> None:
    """`run` and `metrics` are the contents of `run.json` and `metrics.json`."""
    classes = metrics["classes"]
    # Confident errors first, then the slides that the model was least sure of.
    slides = sorted(
        (row for row in predictions if row.status == OK),
        key=lambda row: max(row.probabilities) * (-1 if row.is_wrong(classes) else 1),
    )
    drawn = [row for row in slides if overview_path(out, row.slide_id).is_file()]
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
        drawn=len(drawn),
        pictures={
            row.slide_id: _picture(overview_path(out, row.slide_id))
            for row in drawn[:_MAX_PICTURES]
        },
        **{name: data_url("svg+xml", svg) if svg else None for name, svg in charts.items()},
    )
    write_methods(out, run, metrics)
    write_text(out / REPORT_FILE, page)


def _picture(path: Path) -> str:
    with Image.open(path, formats=["PNG"]) as original:
        image = original.convert("RGB")
    image.thumbnail((_PICTURE_PX, _PICTURE_PX), Image.Resampling.LANCZOS)
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    return data_url("jpeg", jpeg.getvalue())
