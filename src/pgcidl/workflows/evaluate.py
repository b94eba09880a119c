"""`pgcidl evaluate`."""

from dataclasses import replace

import numpy as np
import shapely

from pgcidl._console import saying_each_once
from pgcidl._csv import read_csv
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl._options import as_path, command
from pgcidl.comparison.target_summary import listed_targets, trained_targets, write_summary
from pgcidl.comparison.targets import chosen_targets
from pgcidl.compute.memory import reuse_freed_memory
from pgcidl.dataset.discover import read_table
from pgcidl.dataset.groups import read_groups
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.dataset.tables.table import Table
from pgcidl.evaluation.annotations import MAP_SCORES, Annotations
from pgcidl.evaluation.summary import LabelSource
from pgcidl.reporting.overview import write_overview
from pgcidl.results.answers import Prediction, with_relatives_seen
from pgcidl.runs import tables
from pgcidl.runs.copies import copy_of_results
from pgcidl.runs.layout import INPUTS_FILE, LATER_LABELS_FILE, OVERVIEW_FILE, target_folder
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import SlideRecords, read_outline
from pgcidl.settings import EvaluateSettings
from pgcidl.workflows.results import Result
from pgcidl.workflows.scoring import own_table, score_and_report, score_outlines, write_tables


@command(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> Result:
    """Score the output of `train` or `predict` against a table, and its maps against outlines.

    The folder's tables, metrics and pages are written anew, and say whose labels they have. No
    model is run. With `out`, a copy of the results is scored there, and the folder stays as it is.

    Returns
    -------
    Result
        As from `train`.

    Examples
    --------
    >>> pgcidl.evaluate("trained", "labels.csv", level="slide").metrics["classes"]
    ['normal', 'tumour']
    """
    folder = as_path(settings.folder)
    if settings.out is None:
        return _in_place(settings)
    out = as_path(settings.out)
    with copy_of_results(folder, out) as copy:
        result = _in_place(settings.changed(folder=copy))
    return Result.in_folder(out, result.metrics or {}, result.failed)


def _in_place(settings: EvaluateSettings) -> Result:
    folder = as_path(settings.folder)
    columns = trained_targets(folder)
    if not columns:
        return Result.in_folder(folder, _evaluate(settings).metrics(), {})
    with saying_each_once():
        for column in chosen_targets(columns, settings.table):
            _evaluate(settings.changed(folder=target_folder(folder, column), label_column=None))
    columns, failed = listed_targets(folder)
    return Result.in_folder(folder, write_summary(folder, columns, failed), failed)


def _evaluate(settings: EvaluateSettings) -> FinishedRun:
    reuse_freed_memory()
    outlines = Annotations.given(settings.annotation)
    notices = Notices()
    run = FinishedRun.open(as_path(settings.folder))
    columns = {name: value for name, value in run.model.columns.items() if name != "covariates"}
    spec = ColumnSpec.for_model(settings, run.target.labels.family, columns, run.target.outputs)
    are_tiles = settings.table.tile_folders
    slide_ids = [row["slide_id"] for row in read_csv(run.folder / INPUTS_FILE)]
    table = read_table(
        settings.labels, spec, notices, need_labels=True, slide_ids=slide_ids, are_tiles=are_tiles
    )
    notices.stop_on_faults()
    table = table.for_regions(slide_ids)
    groups = read_groups(settings, spec, slide_ids) or tables.stored_groups(run.folder)
    first = tables.read_first_predictions(run)
    rows = _with_cells_of(table, first, run)
    source = _source(table, run, first, rows)
    rows = [tables.marked_if_divided(row, source.divided) for row in rows]
    scoring = replace(
        run.scoring,
        level=settings.scoring.level or run.model.level,
        include_seen=settings.scoring.include_seen or run.include_seen,
    )
    records = SlideRecords(run)
    map_scores = {name: value for name, value in run.metrics().items() if name in MAP_SCORES}
    if outlines:
        slides = replace(scoring, level="slide").units(rows)
        map_scores = score_outlines(run, slides, records, outlines, notices)
    last = tables.read_predictions(run)
    if rows != last or (run.folder / LATER_LABELS_FILE).is_file():
        _redraw_relabelled(run, records, last, rows)
        tables.keep_first_predictions(run)
        write_tables(run, rows, records)
    score_and_report(
        run, rows, records, source, scoring, map_scores=map_scores, shown=notices, groups=groups
    )
    return run


def _with_cells_of(table: Table, first: list[Prediction], run: FinishedRun) -> list[Prediction]:
    """The predictions with the table's labels. Any patients and sites replace the run's."""
    given = {spelling_key(row.slide_id): row for row in table.rows}
    predictions = []
    for old in first:
        row = given.get(spelling_key(old.slide_id))
        new = tables.labelled(old, row.label if row else "", run.target)
        if "site" in table.columns:
            new = replace(new, site=row.site if row else "")
        if "patient_id" in table.columns and row:
            seen = old.seen or run.model.trained_on.overlap("", row.patient_id)
            new = replace(new, patient_id=row.patient_id, seen=seen)
        predictions.append(new)
    if not any(row.answer and row.truth is not None for row in predictions):
        among = "" if run.target.is_number else f" among {run.target}"
        predicted = some_of((row.slide_id for row in predictions if row.answer), 3)
        raise PgcidlError(
            f"{table.path.name} gives no predicted slide a label{among}. The predicted "
            f"slides are: {predicted or 'none'}. Check the ids and the labels."
        )
    return with_relatives_seen(predictions)


def _source(
    table: Table, run: FinishedRun, first: list[Prediction], rows: list[Prediction]
) -> LabelSource:
    """What the table changes, and which of its patients the run's splits divide."""
    earlier = own_table(run)
    patient_of = {spelling_key(row.slide_id): row.patient_id for row in table.rows}
    divided = dict.fromkeys(earlier.divided)
    has_all_patients = True
    for fold in run.splits:
        learnt = {patient_of.get(spelling_key(name), "") for name in fold.train + fold.val}
        tested = {patient_of.get(spelling_key(name), "") for name in fold.test}
        divided |= dict.fromkeys(sorted(learnt & tested - {""}))
        has_all_patients &= "" not in learnt | tested
    pairs = zip(first, rows, strict=True)
    changed = [new.slide_id for old, new in pairs if new.label and old.label not in ("", new.label)]
    return LabelSource(
        name=table.path.name if rows != first else None,
        relabelled=tuple(changed),
        divided=tuple(divided),
        lacks_patients=earlier.lacks_patients and not has_all_patients,
    )


def _redraw_relabelled(
    run: FinishedRun, records: SlideRecords, last: list[Prediction], rows: list[Prediction]
) -> None:
    """A picture's title has the slide's label."""
    for old, new in zip(last, rows, strict=True):
        folder = records.folder(new.slide_id)
        if old.label != new.label and (folder / OVERVIEW_FILE).is_file():
            rings = [shapely.Polygon(np.reshape(ring, (-1, 2))) for ring in read_outline(folder)]
            slide = records.with_map(new.slide_id)
            write_overview(folder, slide, run.target, new.label, shapely.MultiPolygon(rings))
