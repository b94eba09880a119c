"""Several targets of one cohort: each one's labelled slides, on folds that all share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pgcidl._csv import read_csv
from pgcidl._errors import PgcidlError
from pgcidl._notices import Notices
from pgcidl._options import as_list, as_path
from pgcidl.comparison.target_summary import listed_targets
from pgcidl.dataset.assignments import completed
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold, make_folds
from pgcidl.dataset.select import training_cohort
from pgcidl.dataset.tables.rows import Row
from pgcidl.runs.layout import (
    INPUTS_FILE,
    TARGETS_FILE,
    TARGETS_FOLDER,
    refuse_other_files,
    target_folder,
)
from pgcidl.runs.run import Command, FinishedRun, Run
from pgcidl.settings import TableSettings, TrainSettings
from pgcidl.targets.registry import kind_of

Sides = tuple[tuple[str, str], ...]  # as in a table's row


@dataclass(frozen=True)
class TargetSpec:
    """One column to learn: its run's settings, its labelled slides, and the notices about them."""

    settings: TrainSettings
    cohort: Cohort
    notices: Notices


def earlier_runs(out: Path, command: Command) -> list[Run]:
    """The runs in a folder of several targets. Refuse a folder that holds anything else."""
    is_ours = (out / TARGETS_FILE).is_file() or (out / TARGETS_FOLDER).is_dir()
    refuse_other_files(out, is_ours=is_ours)
    folders = sorted((out / TARGETS_FOLDER).glob("*/"))
    runs = [run for run in map(Run.read, folders) if run]
    if other := {run.command for run in runs} - {command}:
        raise PgcidlError(
            f"{out} holds the output of `pgcidl {other.pop()}`. Choose another --out."
        )
    return runs


def check_same_slides(out: Path, runs: Sequence[Run], cohort: Cohort) -> None:
    """A target may join a folder only on the slides that its other targets were given."""
    given = {slide.slide_id for slide in cohort.discovered}
    for run in runs:
        if isinstance(run, FinishedRun):
            stored = {row["slide_id"] for row in read_csv(run.folder / INPUTS_FILE)}
            if stored != given:
                raise PgcidlError(f"{out} holds runs on other slides. Choose another --out.")


def joined_targets(
    out: Path, columns: Sequence[str], failed: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The folder's earlier targets with these, and the cause for each that has no finished run."""
    earlier, failed_earlier = listed_targets(out)
    causes = {
        column: cause
        for column, cause in (failed_earlier | dict(failed)).items()
        if not isinstance(Run.read(target_folder(out, column)), FinishedRun)
    }
    return list(dict.fromkeys([*earlier, *columns])), causes


def chosen_targets(columns: list[str], settings: TableSettings) -> list[str]:
    """Those of a folder's targets that `--label-column` names, or else all."""
    if unknown := [name for name in as_list(settings.label_column) if name not in columns]:
        raise PgcidlError(f"There is no target {unknown[0]}. Choose from: {', '.join(columns)}.")
    return as_list(settings.label_column) or columns


def target_specs(
    cohort: Cohort, settings: TrainSettings, notices: Notices
) -> tuple[dict[str, TargetSpec], dict[str, str]]:
    """Each column's spec, or else the cause of its failure. A fault in any row stops them all."""
    columns = as_list(settings.table.label_column)
    specs = {}
    failed = {}
    faults: dict[str, None] = {}
    for column in columns:
        alone = settings.changed(
            label_column=column, out=target_folder(as_path(settings.out), column)
        )
        labelled = cohort.with_rows(_for_target(s.row, column, columns) for s in cohort.slides)
        found = Notices(shown=False)
        try:
            specs[column] = TargetSpec(alone, training_cohort(labelled, alone, found), found)
        except PgcidlError as error:
            failed[column] = str(error)
        for fault in found.faults:
            if fault not in faults:
                notices.fault(f"For {column}: {fault}")
        faults |= found.faults
    notices.stop_on_faults()
    if not specs:
        raise PgcidlError(f"No target can be trained. {next(iter(failed.values()))}")
    return specs, failed


def _for_target(row: Row, column: str, columns: Sequence[str]) -> Row:
    covariates = tuple(cell for cell in row.extra if cell[0] not in columns)
    return replace(row, label=row.cell(column), extra=covariates)


def on_shared_folds(
    specs: Mapping[str, TargetSpec],
    checked: Cohort,
    settings: TrainSettings,
    earlier: Sequence[Run],
    notices: Notices,
) -> dict[str, TargetSpec]:
    """Give each spec its slides of the `checked` cohort, and folds that stratify all targets.

    Where the folder's `earlier` runs have placed a patient, or a site, it stays.
    """
    rows = [slide.row for slide in checked.usable]
    by_site = settings.split.split_by != "patient"
    strata_of = _strata(specs, settings)

    def strata(some: Sequence[Row]) -> list[Sequence[str]]:
        return [strata_of.get(row.slide_id, ()) for row in some]

    seed = settings.split.seed
    rows = completed(rows, seed, strata, notices)
    if (by_site and not any(row.sides for row in rows)) or not any(row.is_placed for row in rows):
        folds = make_folds(
            rows, settings.fold_count, seed, Notices(shown=False), settings.split.split_by, strata
        )
        group_of = {row.slide_id: row.site if by_site else row.patient for row in rows}
        of_group: dict[str | None, Sides] = {}
        for splits in (folds, *(run.splits for run in earlier)):
            of_group |= {group_of.get(name): found for name, found in _sides(splits).items()}
        rows = [replace(row, sides=of_group[group_of[row.slide_id]]) for row in rows]
    row_of = {row.slide_id: row for row in rows}

    def placed(spec: TargetSpec) -> TargetSpec:
        slides = []
        for slide in spec.cohort.slides:
            shared = row_of.get(slide.slide_id, slide.row)
            row = replace(slide.row, split=shared.split, fold=shared.fold, sides=shared.sides)
            slides.append(replace(checked.by_id[slide.slide_id], row=row))
        return replace(spec, cohort=spec.cohort.updated(slides))

    return {column: placed(spec) for column, spec in specs.items()}


def _sides(folds: Sequence[Fold]) -> dict[str, Sides]:
    sides: dict[str, Sides] = {}
    for fold in folds:
        for side, slide_ids in (("train", fold.train + fold.val), ("test", fold.test)):
            for slide_id in slide_ids:
                sides[slide_id] = (*sides.get(slide_id, ()), (fold.name, side))
    return sides


def _strata(specs: Mapping[str, TargetSpec], settings: TrainSettings) -> dict[str, list[str]]:
    strata: dict[str, list[str]] = {}
    for column, spec in specs.items():
        labels = [slide.row.label for slide in spec.cohort.slides]
        for slide, name in zip(spec.cohort.slides, kind_of(settings).strata(labels), strict=True):
            strata.setdefault(slide.slide_id, []).append(f"{column} {name}")
    return strata
