"""Scoring a run and writing all that tells of it, for `train`, `predict`, `evaluate` and `compare`.

It needs no PyTorch.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pgcidl import formats
from pgcidl._atomic import write_text
from pgcidl._console import log
from pgcidl._csv import read_csv
from pgcidl._names import listed
from pgcidl._notices import Notice, Notices, gravest_first
from pgcidl.compute.threads import with_progress
from pgcidl.evaluation.annotations import MAP_SCORES, Annotations, score_maps
from pgcidl.evaluation.checks import CHECKS
from pgcidl.evaluation.scores import Scoring
from pgcidl.evaluation.stability import Stability
from pgcidl.evaluation.subgroups import Groups
from pgcidl.evaluation.summary import LabelSource, Predicted, summarise, summarise_groups
from pgcidl.evaluation.tissue_types import summarise_types
from pgcidl.formats import Record
from pgcidl.reporting.methods import methods_text
from pgcidl.reporting.overview import write_overview
from pgcidl.reporting.report import write_model_card, write_report
from pgcidl.reporting.story import Story
from pgcidl.results.answers import Prediction
from pgcidl.runs import layout, refits, tables
from pgcidl.runs.card import TESTED_FILE
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import SlideRecords, read_outline, write_outline
from pgcidl.runs.tissue_types import read_names, write_type_tables


def own_table(run: FinishedRun) -> LabelSource:
    if not run.training:
        return LabelSource()
    return LabelSource(
        divided=run.training.divided_patients, lacks_patients=not run.training.knows_patients
    )


def write_tables(run: FinishedRun, rows: Sequence[Prediction], records: SlideRecords) -> None:
    """Write each table that has the slides' labels, patients or sites."""
    tables.write_measurements(run, rows, records)
    write_type_tables(run.folder, rows, records)
    if by_fold := _by_fold(run, rows, records):
        tables.write_slide_rows(run.folder / layout.FOLD_PREDICTIONS_FILE, by_fold, run.target)
    tables.write_predictions(run, rows)
    kept = run.folder / layout.FIRST_PREDICTIONS_FILE
    if kept.is_file() and rows == tables.read_first_predictions(run):
        kept.unlink()


def score_and_report(
    run: FinishedRun,
    rows: Sequence[Prediction],
    records: SlideRecords,
    source: LabelSource,
    scoring: Scoring,
    *,
    map_scores: Mapping[str, Any] | None = None,
    shown: Sequence[Notice] = (),
    groups: Groups | None = None,
) -> None:
    """Write the metrics and the pages.

    `shown` has the command's notices so far. Without `groups`, the folder's stored ones are scored.
    """
    if groups is None:
        groups = tables.stored_groups(run.folder)
    predicted = _predicted(run, rows, records, source, scoring)
    metrics = summarise(predicted) | summarise_groups(predicted, groups) | dict(map_scores or {})
    found = gravest_first(notice for check in CHECKS for notice in check(predicted, metrics))
    for notice in found:
        if notice not in shown:
            log.warning(str(notice))
    found = gravest_first([*found, *(notice for notice in shown if notice not in run.notices)])
    metrics |= {"notices": found, "warnings": list(map(str, found))}
    stability = Stability(scoring, rows, metrics[scoring.scores.main])
    metrics["mean_features"] = stability.of_mean_features(refits.read_mean_features(run))
    metrics["tissue_types"] = summarise_types(rows, records, scoring, run.target.labels.strata)
    tables.write_operating_points(run, scoring.scored(rows))
    report(run, with_refits(run, rows, metrics), rows, records, groups)


def regroup(run: FinishedRun, groups: Groups, *, adds_refits: bool = False) -> None:
    """Score any new groups of a finished run. All else stays, also what `evaluate` has changed."""
    if not groups or groups == tables.stored_groups(run.folder):
        outcome = "Its predictions stay as they are." if adds_refits else "Nothing was changed."
        if show_type_names(run):
            outcome = "Its report now has the names of the tissue types."
        log.info(f"{run.folder} already holds this run, finished. {outcome}")
        return
    log.info(f"{run.folder} already holds this run. It is scored by {listed(list(groups))}.")
    metrics = run.metrics()
    rows = tables.read_predictions(run)
    records = SlideRecords(run)
    scoring = Story(run, metrics).scoring
    source = own_table(run)
    if "groups" in metrics:
        metrics |= summarise_groups(_predicted(run, rows, records, source, scoring), groups)
        report(run, metrics, rows, records, groups)
        return
    # An earlier release scored it, and today's pages need more.
    if (run.folder / layout.LATER_LABELS_FILE).is_file():
        source = replace(source, name=layout.LATER_LABELS_FILE)
    map_scores = {name: value for name, value in metrics.items() if name in MAP_SCORES}
    score_and_report(run, rows, records, source, scoring, map_scores=map_scores, groups=groups)


def show_type_names(run: FinishedRun) -> bool:
    """Write the report anew if the tissue types have been named since, and say whether it did."""
    metrics = run.metrics()
    types = metrics.get("tissue_types")
    if not types or types["name"] == read_names(run.folder):
        return False
    rows = tables.read_predictions(run)
    report(run, metrics, rows, SlideRecords(run), tables.stored_groups(run.folder))
    return True


def _predicted(
    run: FinishedRun,
    rows: Sequence[Prediction],
    records: SlideRecords,
    source: LabelSource,
    scoring: Scoring,
) -> Predicted:
    return Predicted(
        scoring=scoring,
        source=source,
        rows=rows,
        slides=records,
        inputs=read_csv(run.folder / layout.INPUTS_FILE),
        by_fold=_by_fold(run, rows, records),
        covariates=tables.read_covariates(run),
        covariate_columns=run.model.columns.get("covariates", ()),
        has_patient_bags=run.model.level == "patient",
        normal_class=run.target.normal_class,
        false_alarms=run.model.false_alarms,
        map_follows_answer=run.model.map_follows_answer,
        has_map=not run.model.why_no_map,
    )


def with_refits(run: FinishedRun, rows: Sequence[Prediction], metrics: Record) -> Record:
    """The metrics with those of the run's repeats and learning curve, by the same labels."""
    scoring = Story(run, metrics).scoring
    stability = Stability(scoring, rows, metrics[scoring.scores.main])
    stored = refits.Refits.read(run.folder)
    answers = stored.answers(run)
    return {
        **metrics,
        "repeats": stability.of_repeats(stored.repeats, answers),
        "learning_curve": stability.of_subsets(stored.subsets, answers),
    }


def report(
    run: FinishedRun,
    metrics: Record,
    rows: Sequence[Prediction],
    records: SlideRecords,
    groups: Groups,
) -> None:
    """Write the metrics, and all that tells of them."""
    if types := metrics.get("tissue_types"):
        metrics = {**metrics, "tissue_types": types | {"name": read_names(run.folder)}}
    formats.METRICS.write(run.folder / layout.METRICS_FILE, metrics)
    refits.write_score_tables(run.folder, metrics, run.target.scores.main)
    story = Story(run, run.metrics())
    tables.write_warnings(run.folder, story.notices)
    write_text(run.folder / layout.METHODS_FILE, methods_text(story))
    write_report(story, rows, records)
    model = run.folder / layout.MODEL_FOLDER
    if run.training and model.is_dir():
        write_model_card(story)
        if story.tested:
            formats.MODEL.write(model / TESTED_FILE, formats.entries(story.tested))
        else:
            (model / TESTED_FILE).unlink(missing_ok=True)
    # Last, so that an interrupted command does not find its groups already scored.
    tables.write_groups(run.folder, groups)


def _by_fold(
    run: FinishedRun, rows: Sequence[Prediction], records: SlideRecords
) -> list[Prediction]:
    """For several given splits, a row for each fold's own answer on each of its test slides."""
    if not (run.training and run.training.has_given_splits and len(run.splits) > 1):
        return []
    answered = {row.slide_id: row for row in rows if row.answer}
    found = []
    for index, fold in enumerate(run.splits):
        for row in filter(None, map(answered.get, fold.test)):
            apart = records[row.slide_id].by_fold or {}
            found.append(replace(row, fold=fold.name, answer=apart.get(index, row.answer)))
    return found


def score_outlines(
    run: FinishedRun,
    rows: Collection[Prediction],
    records: SlideRecords,
    annotations: Annotations,
    notices: Notices,
) -> dict[str, Any]:
    """The maps' scores. The outlines are drawn last, so that a faulty file changes nothing."""
    by_id = {row.slide_id: row for row in rows}
    slides = {name: records[name] for name in by_id}
    normal = run.target.normal_class
    scores, outlines = score_maps(annotations, [*rows], slides, records.with_map, normal, notices)

    def draw(name: str) -> None:
        folder = records.folder(name)
        if not outlines[name].is_empty or read_outline(folder):
            slide = records.with_map(name)
            write_overview(folder, slide, run.target, by_id[name].label, outlines[name])
            write_outline(folder, outlines[name])

    with_progress("Drawing outlines", draw, list(outlines))
    return scores
