"""`report.html`: one file that opens offline.

The template that is named after the target's family extends `report.html.j2`.
"""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from pgcidl._atomic import write_text
from pgcidl.evaluation import pixels
from pgcidl.evaluation.intervals import RESAMPLES
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.reporting import charts, number_charts
from pgcidl.reporting.methods import flow_lines, methods_paragraph, write_methods
from pgcidl.reporting.page import rendered
from pgcidl.reporting.slide_entries import gallery, slide_entries
from pgcidl.reporting.style import area_text, factor_colours, factor_legends
from pgcidl.reporting.triage import errors_by
from pgcidl.reporting.verdict import gravest_first, headline, slide_trust
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import REPORT_FILE
from pgcidl.runs.records import SlideRecords
from pgcidl.runs.scoring import Scoring


def write_report(
    run: Run,
    metrics: Mapping[str, Any],
    predictions: Sequence[Prediction],
    scoring: Scoring,
    records: SlideRecords | None = None,
) -> None:
    """Write the report and `methods.txt`. `metrics` is the content of `metrics.json`."""
    entries = slide_entries(run, records or SlideRecords(run), predictions)
    script = files("pgcidl.reporting").joinpath("slide_table.js").read_text()
    truth, values = run.target.arrays(scoring.scored(predictions))
    legends = zip(factor_legends(run.target), factor_colours(run.target), strict=True)
    page = rendered(
        f"{run.target.family}.html.j2",
        run=run,
        target=run.target,
        metrics=metrics,
        truth=truth,
        values=values,
        charts=charts,
        pixel_titles=pixels.TITLES,
        number_charts=number_charts,
        cross_validated=scoring.cross_validated,
        resamples=RESAMPLES,
        methods=methods_paragraph(run, metrics),
        flow=flow_lines(metrics["flow"]),
        name=run.folder.resolve().name,
        headline=headline(run, metrics),
        warnings=gravest_first([*run.warnings, *metrics["warnings"]]),
        meaning=run.target.meaning,
        slide_trust=slide_trust,
        area_text=area_text,
        errors={column: errors_by(column, predictions) for column in ("patient_id", "site")},
        slides=[row for row in predictions if row.status == OK],
        failed=[row for row in predictions if row.status != OK],
        entries=entries,
        gallery=gallery(run, entries),
        factors=dict(zip(run.target.factors, legends, strict=True)),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_methods(run, metrics)
    write_text(run.folder / REPORT_FILE, page)
