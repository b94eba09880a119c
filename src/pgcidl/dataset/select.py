"""Selecting the slides that take part in a command: by their labels, or as one job's shard."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._names import CENSORED_MARK, some_of
from pgcidl._notices import Notices
from pgcidl._options import as_names, as_path, as_paths
from pgcidl.dataset.assignments import check_assignments
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.discover import discover
from pgcidl.dataset.given_splits import (
    folds_of_run,
    has_given_folds,
    labels_of,
    read_splits,
    with_folds_of_run,
    with_given_splits,
)
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.dataset.tables.rows import is_a_split
from pgcidl.dataset.tables.sheet import sides_of_folders
from pgcidl.outlines.files import SUFFIXES, find_by_slide
from pgcidl.outlines.marks import MASK_SUFFIXES, parse_meanings
from pgcidl.settings import StudySettings, TrainSettings
from pgcidl.targets.base import Labels
from pgcidl.targets.registry import check_target_options, kind_of

S = TypeVar("S", bound=StudySettings)


def discover_study(settings: StudySettings, notices: Notices) -> Cohort:
    """Discover the slides of `train` or `compare`, with any folds that `--splits` gives them."""
    check_target_options(settings)
    given = settings.split.splits
    runs = folds_of_run(given) if given else []
    if given and settings.split.split_by not in (("patient", "site") if runs else ("patient",)):
        raise PgcidlError("--splits and --split-by each make the folds. Leave one out.")
    sheets = read_splits(given) if given and not runs else {}
    target = settings.target
    spec = ColumnSpec.of(settings.table, settings.outcome, target.covariates)
    classes = (*(as_names(target.classes) or ()), target.normal_class or "")
    cohort = discover(
        settings,
        replace(spec, classes=classes, has_given_splits=bool(given)),
        notices,
        need_labels=True,
        prefer_pixels=settings.fit.end_to_end,
        split_labels=labels_of(sheets),
    )
    if settings.fit.end_to_end and cohort.are_features:
        raise PgcidlError("--end-to-end needs pixels. Give the slides, not their feature files.")
    if runs:
        return with_folds_of_run(cohort, runs, notices)
    if sheets:
        return with_given_splits(cohort, sheets, notices)
    if settings.split.split_by == "patient":
        return cohort if settings.split.folds else _with_split_of_folders(cohort, settings, notices)
    if has_given_folds(cohort):
        raise PgcidlError("--split-by needs a table without a column for each fold. Remove those.")
    return cohort


def _with_split_of_folders(cohort: Cohort, settings: StudySettings, notices: Notices) -> Cohort:
    """Take the split from folders such as training/ and testing/, if the table gives none."""
    slides = [slide for slide in cohort.slides if slide.row.line]
    if any(slide.row.is_placed for slide in slides):
        return cohort
    roots = [root.absolute() for root in as_paths(settings.inputs)]
    shared = len(set.intersection(*({root, *root.parents} for root in roots)))  # folders
    folders = {slide.slide_id: slide.path.absolute().parts[shared:-1] for slide in slides}
    sides = sides_of_folders(set(chain(*folders.values())))
    rows = []
    for slide in slides:
        split = next((sides[name] for name in folders[slide.slide_id] if name in sides), "")
        rows.append(replace(slide.row, split=split))
    splits = {row.split for row in rows}
    if "test" not in splits or not is_a_split(splits):
        return cohort
    notices.note(
        "named_split",
        f"The split is taken from the slides' folders: {some_of(sorted(sides))}. Slides in any "
        "other folder train. To make new folds, give --folds.",
    )
    return cohort.with_rows(replace(row, split=row.split or "train") for row in rows)


def with_outlines(cohort: Cohort, settings: TrainSettings) -> Cohort:
    """Give each slide its file in `--outlines`, if it has one."""
    if not settings.outlines:
        if settings.mask_values:
            raise PgcidlError("--mask-values says what masks mean. Give them with --outlines.")
        return cohort
    parse_meanings(as_names(settings.mask_values))
    inputs = {path.resolve() for s in cohort.discovered for path in (s.path, s.backdrop) if path}
    suffixes = (*SUFFIXES, *MASK_SUFFIXES)
    folder = as_path(settings.outlines)
    files = find_by_slide(folder, cohort.by_id, suffixes, "--outlines", "outline", inputs)
    return cohort.updated(replace(s, outline=files.get(s.slide_id)) for s in cohort.slides)


def at_level(settings: S, cohort: Cohort) -> S:
    """The settings, at the level of patients if the outcome is survival and they are known."""
    if settings.outcome.time_column and any(slide.row.patient_id for slide in cohort.slides):
        return settings.changed(level="patient")
    return settings


def training_cohort(cohort: Cohort, settings: StudySettings, notices: Notices) -> Cohort:
    """The labelled slides, once their given splits are checked."""
    kind = kind_of(settings)
    target = settings.target
    if settings.split.level == "patient":
        labels = [slide.row.label for slide in cohort.slides if slide.row.split != "test"]
        labels = [label for label in labels if label and kind.is_wanted(label, target)]
        # Only grades have a rule for slides that differ, and it needs their order.
        known = kind.learn(labels, target, Notices(shown=False)) if target.ordinal else kind
        cohort = share_labels(cohort, known, notices)
    if settings.outcome.time_column:
        _check_censored_are_kept(cohort, notices)
    cohort = _labelled(cohort, settings, notices)
    rows = [slide.row for slide in cohort.slides]
    with notices.noting_fault():
        check_assignments(rows, allow_overlap=settings.split.allow_patient_overlap)
    if settings.split.folds and any(row.is_placed for row in rows):
        text = "--folds is not used, because the table or --splits gives the folds."
        notices.note("folds_unused", text)
    return cohort


def _check_censored_are_kept(cohort: Cohort, notices: Notices) -> None:
    """Refuse a cohort in which all outcomes are events while many slides have none."""
    rows = [slide.row for slide in cohort.slides if slide.row.split != "test"]
    lacking = [row.slide_id for row in rows if not row.label]
    if notices.faults or any(row.label.endswith(CENSORED_MARK) for row in rows):
        return
    if max(2, len(rows) / 10) < len(lacking) < len(rows):
        notices.fault(
            f"No patient is censored, and {len(lacking)} slides have no outcome: "
            f"{some_of(lacking, 3)}. If those patients had no event, give them a row that says so, "
            "with the time of their last follow-up. If not, leave their slides out of the input."
        )


def share_labels(cohort: Cohort, kind: Labels | type[Labels], notices: Notices) -> Cohort:
    """Give each patient's label to all of the patient's slides."""
    rows = [slide.row for slide in cohort.slides]
    if unknown := [row.slide_id for row in rows if row.line and not row.patient_id]:
        raise PgcidlError(
            "With --level patient, and for survival, each slide needs a patient_id, and there is "
            f"none for {some_of(unknown)}. Fill it in."
        )
    lines: dict[str, dict[str, int]] = defaultdict(dict)  # of each patient's labels
    for row in rows:
        if row.label:
            lines[row.patient_id].setdefault(row.label, row.line)
    labels = {}
    graded = []
    for patient, found in lines.items():
        labels[patient] = min(found)
        if len(found) == 1:
            continue
        if isinstance(kind, Labels) and kind.worst(found):
            labels[patient] = kind.worst(found)
            graded.append(patient)
            continue
        notices.fault(
            f"The slides of {patient} have the labels "
            f"{' and '.join(map(kind.display_label, sorted(found)))}, on lines "
            f"{' and '.join(str(found[label]) for label in sorted(found))}. With --level patient, "
            "and for survival, give them the patient's one label."
        )
    notices.about("worst_grade", graded, "Patients whose slides differ get the grade of the worst")
    return cohort.with_rows(replace(row, label=labels.get(row.patient_id, "")) for row in rows)


def _labelled(cohort: Cohort, settings: StudySettings, notices: Notices) -> Cohort:
    """Keep slides with a wanted label, and test slides without one, which can be predicted."""
    kind = kind_of(settings)
    chosen = []
    unlabelled = []
    unwanted = []
    for slide in cohort.slides:
        if slide.row.label and not kind.is_wanted(slide.row.label, settings.target):
            unwanted.append(slide.slide_id)
        elif slide.row.label or slide.row.split == "test":
            chosen.append(slide)
        elif slide.row.line:
            unlabelled.append(slide.slide_id)
    notices.about("empty_label", unlabelled, "Slides with an empty label are left out")
    notices.about("outside_classes", unwanted, "Slides outside --classes are left out")
    if not chosen:
        notices.stop_on_faults()
        raise PgcidlError("No slide has a label to train on. Check the label column and --classes.")
    return replace(cohort, slides=tuple(chosen))


def shard_of(cohort: Cohort, shard: str | None) -> Cohort:
    """Keep part I of N, with whole patients. Part 0 is part N, so jobs may count from 0 or 1."""
    if shard is None:
        return cohort
    found = re.fullmatch(r"([0-9]{1,9})/([1-9][0-9]{0,8})", shard.strip())
    if not found or int(found[1]) > int(found[2]):
        raise PgcidlError(f"--shard cannot be {shard!r}. Write it as 3/10: part 3 of 10.")
    part, parts = map(int, found.groups())
    patients = sorted({slide.row.patient for slide in cohort.slides})
    chosen = set(patients[(part - 1) % parts :: parts])
    slides = tuple(slide for slide in cohort.slides if slide.row.patient in chosen)
    if not slides:
        log.info(f"Part {shard} has no slide.")
    return Cohort(slides, slides)
