"""`pgcidl evaluate`."""

from dataclasses import replace

import numpy as np
import shapely

from pgcidl._console import Warnings, saying_each_once
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl._options import as_path, command
from pgcidl.comparison.target_summary import listed_targets, trained_targets, write_summary
from pgcidl.comparison.targets import chosen_targets
from pgcidl.compute.memory import reuse_freed_memory
from pgcidl.dataset.discover import read_table
from pgcidl.dataset.tables.table import Table
from pgcidl.dataset.tables.wanted import Wanted
from pgcidl.evaluation.predictions import Prediction
from pgcidl.reporting.annotations import Annotations, score_maps
from pgcidl.reporting.overview import write_overview
from pgcidl.reporting.report import write_report
from pgcidl.reporting.scores import write_metrics
from pgcidl.runs.evaluated import read_outline, with_last_labels, write_labels
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import OVERVIEW_FILE, slide_folder, target_folder
from pgcidl.runs.records import SlideRecords
from pgcidl.runs.result import Result
from pgcidl.runs.scoring import Scoring, with_relatives_seen
from pgcidl.settings import EvaluateSettings
from pgcidl.workflows.results import with_tables


@command(EvaluateSettings)
@with_tables
def evaluate(settings: EvaluateSettings) -> Result:
    """Score the output of `train` or `predict` against a table, and its maps against outlines.

    The folder's `metrics.json` and report are written anew. No model is run.

    Returns
    -------
    Result
        As from `train`.

    Examples
    --------
    >>> pgcidl.evaluate("trained", "labels.csv", level="slide").metrics["classes"]
    ['normal', 'tumour']
    """
    if not (columns := trained_targets(folder := as_path(settings.folder))):
        return _evaluate(settings)
    with saying_each_once():
        for column in chosen_targets(columns, settings):
            _evaluate(replace(settings, folder=target_folder(folder, column), label_column=None))
    return write_summary(folder, *listed_targets(folder), {})


def _evaluate(settings: EvaluateSettings) -> Result:
    reuse_freed_memory()
    outlines = Annotations.given(settings)
    warnings = Warnings()
    run = Run.read_finished(as_path(settings.folder))
    outcome = {name: own for name, own in run.columns.items() if name != "covariates"}
    wanted = Wanted.for_model(settings, run.target.family, outcome)
    table = read_table(settings.labels, settings, warnings, wanted, need_labels=True)
    warnings.stop_on_faults()
    predictions = _relabelled(run, table)
    include_seen = settings.include_seen or run.scoring.include_seen
    slides = Scoring(run.target, "slide", include_seen).units(predictions)
    records = SlideRecords(run)
    map_scores = score_maps(run, records, slides, outlines, warnings) if outlines else None
    _redraw_relabelled(run, predictions)
    write_labels(run.folder, predictions)
    level = settings.level or run.scoring.level
    scoring = replace(run.scoring, level=level, include_seen=include_seen)
    metrics = write_metrics(run, records, predictions, warnings, map_scores, scoring, run.metrics())
    write_report(run, metrics, predictions, scoring, records)
    return run.result()


def _redraw_relabelled(run: Run, predictions: list[Prediction]) -> None:
    """A picture's title has the slide's label."""
    for old, new in zip(with_last_labels(run.folder, run.predictions()), predictions, strict=True):
        folder = slide_folder(run.folder, new.slide_id)
        if old.label != new.label and (folder / OVERVIEW_FILE).is_file():
            rings = [shapely.Polygon(np.reshape(ring, (-1, 2))) for ring in read_outline(folder)]
            slide = run.slide_with_map(new.slide_id)
            write_overview(folder, slide, run.target, new.label, shapely.MultiPolygon(rings))


def _relabelled(run: Run, table: Table) -> list[Prediction]:
    """The run's predictions, with the table's labels, patients and sites."""
    rows, predictions = {spelling_key(row.slide_id): row for row in table.rows}, []
    for old in run.predictions():
        if (row := rows.get(spelling_key(old.slide_id))) is None:
            predictions.append(replace(old, label=""))
            continue
        label = run.target.spelling(row.label)
        patient_id, site = row.patient_id or old.patient_id, row.site or old.site
        seen = old.seen or run.trained_on.overlap("", row.patient_id)
        predictions.append(replace(old, label=label, patient_id=patient_id, site=site, seen=seen))
    if not run.target.scored(predictions):
        among = "" if run.target.is_number else f" among {run.target}"
        predicted = some_of((row.slide_id for row in predictions if row.answer), 3)
        raise PgcidlError(
            f"{table.path.name} gives no predicted slide a label{among}. The predicted "
            f"slides are: {predicted or 'none'}. Check the ids and the labels."
        )
    return with_relatives_seen(predictions)
