"""Selecting the slides that take part in a command: by their labels, or as one job's shard."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import TypeVar

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl._options import as_names, as_path
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.discover import discover
from pgcidl.dataset.folds import check_assignments
from pgcidl.dataset.given_splits import labels_of, read_splits, with_given_splits
from pgcidl.outlines import masks
from pgcidl.outlines.files import SUFFIXES, find_by_slide
from pgcidl.outlines.marks import parse_meanings
from pgcidl.settings import SplitSettings, StudySettings, TargetSettings, TrainSettings
from pgcidl.targets.base import Target
from pgcidl.targets.registry import kind_of

S = TypeVar("S", bound=SplitSettings)


def discover_study(settings: StudySettings, warnings: Warnings) -> Cohort:
    """Discover the slides of `train` or `compare`, with any folds that `--splits` gives them."""
    kind_of(settings).check_settings(settings)
    if settings.splits and settings.split_by != "patient":
        raise PgcidlError("--splits and --split-by each make the folds. Leave one out.")
    sheets = read_splits(settings.splits) if settings.splits else {}
    cohort = discover(
        settings.inputs,
        settings.labels,
        settings,
        warnings,
        need_labels=True,
        prefer_pixels=settings.end_to_end,
        own_labels=labels_of(sheets),
    )
    if settings.end_to_end and cohort.are_features:
        raise PgcidlError("--end-to-end needs pixels. Give the slides, not their feature files.")
    return with_given_splits(cohort, sheets, warnings) if sheets else cohort


def with_outlines(cohort: Cohort, settings: TrainSettings) -> Cohort:
    """Give each slide its file in `--outlines`, if it has one."""
    if not settings.outlines:
        if settings.mask_values:
            raise PgcidlError("--mask-values says what masks mean. Give them with --outlines.")
        return cohort
    parse_meanings(as_names(settings.mask_values))
    inputs = {path.resolve() for s in cohort.discovered for path in (s.path, s.backdrop) if path}
    suffixes, folder = (*SUFFIXES, *masks.SUFFIXES), as_path(settings.outlines)
    files = find_by_slide(folder, cohort.by_id, suffixes, "--outlines", "outline", inputs)
    return cohort.updated(replace(s, outline=files.get(s.slide_id)) for s in cohort.slides)


def at_level(settings: S, cohort: Cohort) -> S:
    """The settings, at the level of patients if the outcome is survival and they are known."""
    if settings.time_column and any(slide.row.patient_id for slide in cohort.slides):
        return replace(settings, level="patient")
    return settings


def training_cohort(cohort: Cohort, settings: SplitSettings, warnings: Warnings) -> Cohort:
    """The labelled slides, once their given splits are checked."""
    kind = kind_of(settings)
    if settings.level == "patient":
        labels = [slide.row.label for slide in cohort.slides if slide.row.split != "test"]
        labels = [label for label in labels if label and kind.wants(label, settings)]
        # Only grades have a rule for slides that differ, and it needs their order.
        grades = settings.ordinal and kind.from_labels(labels, settings, Warnings(shown=False))
        cohort = share_labels(cohort, grades or kind, warnings)
    cohort = labelled(cohort, settings, warnings)
    rows = [slide.row for slide in cohort.slides]
    with warnings.noting_fault():
        check_assignments(rows, allow_overlap=settings.allow_patient_overlap)
    if settings.folds and any(row.split or row.fold or row.sides for row in rows):
        warnings.add("--folds is not used, because the table has its own split or fold column.")
    return cohort


def share_labels(cohort: Cohort, target: Target | type[Target], warnings: Warnings) -> Cohort:
    """Give each patient's label to all of the patient's slides."""
    rows, lines = [slide.row for slide in cohort.slides], defaultdict[str, dict[str, int]](dict)
    if unknown := [row.slide_id for row in rows if row.line and not row.patient_id]:
        raise PgcidlError(
            "With --level patient, and for survival, each slide needs a patient_id, and there is "
            f"none for {some_of(unknown)}. Fill it in."
        )
    for row in (row for row in rows if row.label):
        lines[row.patient].setdefault(row.label, row.line)
    labels, graded = {patient: min(own) for patient, own in lines.items()}, {}
    for row in (row for row in rows if len(lines.get(row.patient, ())) > 1):
        own = lines[row.patient]
        if isinstance(target, Target) and (worst := target.worst(own)):
            labels[row.patient] = graded[row.patient_id] = worst
            continue
        found = " and ".join(target.spoken(label) for label in sorted(own))
        warnings.fault(
            f"The slides of {row.patient_id} have the labels {found}, on lines "
            f"{' and '.join(str(own[label]) for label in sorted(own))}. With --level patient, and "
            "for survival, give them the patient's one label."
        )
    warnings.about(list(graded), "Patients whose slides differ get the grade of the worst")
    return cohort.with_rows(replace(row, label=labels.get(row.patient, "")) for row in rows)


def labelled(cohort: Cohort, settings: TargetSettings, warnings: Warnings) -> Cohort:
    """Keep slides with a wanted label, and test slides without one, which can be predicted."""
    kind, chosen, unlabelled, unwanted = kind_of(settings), [], [], []
    for slide in cohort.slides:
        if slide.row.label and not kind.wants(slide.row.label, settings):
            unwanted.append(slide.slide_id)
        elif slide.row.label or slide.row.split == "test":
            chosen.append(slide)
        elif slide.row.line:
            unlabelled.append(slide.slide_id)
    warnings.about(unlabelled, "Slides with an empty label are left out")
    warnings.about(unwanted, "Slides outside --classes are left out")
    if not chosen:
        warnings.stop_on_faults()
        raise PgcidlError("No slide has a label to train on. Check the label column and --classes.")
    return replace(cohort, slides=tuple(chosen))


def shard_of(cohort: Cohort, shard: str | None) -> Cohort:
    """Keep part I of N, with whole patients. Part 0 is part N, so jobs may count from 0 or 1."""
    if shard is None:
        return cohort
    found = re.fullmatch(r"([0-9]{1,9})/([1-9][0-9]{0,8})", shard.strip())
    if not found or int(found[1]) > int(found[2]):
        raise PgcidlError(f"--shard cannot be {shard!r}. Write it as 3/10: part 3 of 10.")
    part, parts = int(found[1]), int(found[2])
    own = set(sorted({slide.row.patient for slide in cohort.slides})[(part - 1) % parts :: parts])
    if not (slides := tuple(slide for slide in cohort.slides if slide.row.patient in own)):
        log.info(f"Part {shard} has no slide.")
    return Cohort(slides, slides)
