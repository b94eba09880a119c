"""Selecting the slides that take part in a command: by their labels, or as one job's shard."""

import re
from collections import defaultdict
from dataclasses import replace

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.discover import discover
from pgcidl.dataset.folds import check_assignments
from pgcidl.settings import Level, StudySettings, TargetSettings
from pgcidl.targets.registry import kind_of


def training_cohort(settings: StudySettings, warnings: Warnings) -> Cohort:
    """Discover the labelled slides of `train` or `compare`."""
    inputs, labels, end_to_end = settings.inputs, settings.labels, settings.end_to_end
    cohort = discover(
        inputs, labels, settings, warnings, need_labels=True, prefer_pixels=end_to_end
    )
    cohort = labelled(share_labels(cohort, settings.level, warnings), settings, warnings)
    rows = [slide.row for slide in cohort.slides]
    with warnings.noting_fault():
        check_assignments(rows)
    if end_to_end and cohort.are_features:
        raise PgcidlError("--end-to-end needs pixels. Give the slides, not their feature files.")
    if settings.folds and any(row.split or row.fold for row in rows):
        warnings.add("--folds is not used, because the table has its own split or fold column.")
    return cohort


def share_labels(cohort: Cohort, level: Level, warnings: Warnings) -> Cohort:
    """Where the label belongs to the patient, give it to each of the patient's slides."""
    if level == "slide":
        return cohort
    rows, labels = [slide.row for slide in cohort.slides], defaultdict[str, set[str]](set)
    if unknown := [row.slide_id for row in rows if row.line and not row.patient_id]:
        raise PgcidlError(
            f"--level patient needs each slide's patient_id, and has none for {some_of(unknown)}. "
            "Fill it in."
        )
    for row in rows:
        labels[row.patient] |= {row.label} - {""}
    for row in (row for row in rows if len(labels[row.patient]) > 1):
        warnings.fault(
            f"The slides of {row.patient_id} have the labels "
            f"{' and '.join(sorted(labels[row.patient]))}. With --level patient, give them the "
            "patient's label."
        )
    slides = tuple(
        replace(slide, row=replace(slide.row, label=min(labels[slide.row.patient], default="")))
        for slide in cohort.slides
    )
    return Cohort(slides, slides)


def labelled(cohort: Cohort, settings: TargetSettings, warnings: Warnings) -> Cohort:
    """Keep slides with a wanted label, and test slides without one, which can be predicted."""
    kind, chosen, unlabelled, unwanted = kind_of(vars(settings)), [], [], []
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
