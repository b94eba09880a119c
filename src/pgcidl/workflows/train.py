"""`pgcidl train`."""

from dataclasses import replace
from pathlib import Path

from pgcidl._console import log, saying_each_once
from pgcidl._notices import Notices
from pgcidl._options import as_list, as_path, as_paths, command
from pgcidl.comparison.target_summary import write_summary
from pgcidl.comparison.targets import (
    check_same_slides,
    earlier_runs,
    joined_targets,
    on_shared_folds,
    target_specs,
)
from pgcidl.compute.runtime import Runtime, on_first_rank, running_on
from pgcidl.dataset.check import check, choose_space, encode
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.groups import read_groups
from pgcidl.dataset.select import at_level, discover_study, training_cohort, with_outlines
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.evaluation.subgroups import Groups
from pgcidl.features.space import FeatureSpace
from pgcidl.inference.fine import check_cells, check_fine
from pgcidl.runs.resume import check_out_folder, lock_folder, refuse_retired_run
from pgcidl.settings import TrainSettings
from pgcidl.targets.registry import kind_of
from pgcidl.training.dry_run import dry_run
from pgcidl.training.recipes import with_defaults
from pgcidl.training.refits import check_refit_options
from pgcidl.training.run import needed_first, recorded_settings
from pgcidl.workflows.results import Result
from pgcidl.workflows.study import Entry, train_one, train_several


@command(TrainSettings)
@on_first_rank
def train(settings: TrainSettings) -> Result:
    """Train on labelled slides or feature files; write the model, held-out metrics and maps.

    The same call again resumes an unfinished `out`, and leaves a finished one as it is.

    Returns
    -------
    Result
        With `out`, `report` (a path), `metrics` (the content of `metrics.json`) and `failed` (a
        message for each slide that failed). `predictions` and `measurements` are DataFrames, and
        `plot()` draws the main chart. A dry run has a `plan` in place of the metrics. With several
        label columns, `metrics` is the content of `targets.json`.

    Examples
    --------
    >>> result = pgcidl.train("slides", "labels.csv", "run", maps="errors")
    >>> sorted(result.metrics["auc"]), result.report.name, result.failed
    (['ci', 'value'], 'report.html', {})
    """
    return train_with(settings, Notices())


def train_with(settings: TrainSettings, notices: Notices) -> Result:
    """`train`, starting from some notices."""
    refuse_retired_run(settings)
    settings = with_defaults(settings)
    check_refit_options(settings)
    with running_on(settings.compute, as_paths(settings.inputs)) as runtime:
        cohort = discover_study(settings, notices)
        spec = ColumnSpec.of(settings.table, settings.outcome)
        groups = read_groups(settings, spec, [slide.slide_id for slide in cohort.discovered])
        settings = at_level(settings, cohort)
        cohort = with_outlines(cohort, settings)
        if len(as_list(settings.table.label_column)) > 1:
            return _train_targets(cohort, settings, groups, runtime, notices)
        cohort = training_cohort(cohort, settings, notices)
        cohort, space = _checked(cohort, settings, [as_path(settings.out)], runtime, notices)
        entry = Entry(settings, space, cohort, notices, groups=groups)
        if settings.dry_run:
            return _dry_run(entry, runtime)
        return Result.of(train_one(entry, runtime))


def _train_targets(
    cohort: Cohort, settings: TrainSettings, groups: Groups, runtime: Runtime, notices: Notices
) -> Result:
    """Check and encode the slides once, and then train a whole run for each label column."""
    out = as_path(settings.out)
    earlier = earlier_runs(out, "train")
    check_same_slides(out, earlier, cohort)
    specs, failed = target_specs(cohort, settings, notices)
    cohort = cohort.only({name for spec in specs.values() for name in spec.cohort.by_id})
    folders = [as_path(spec.settings.out) for spec in specs.values()]
    folders += [run.folder for run in earlier]
    cohort, space = _checked(cohort, settings, folders, runtime, notices)
    notices.stop_on_faults()
    if not settings.dry_run:  # before the folds are made, which a slide that fails here changes
        lock_folder(out, runtime)
        needed = needed_first(cohort, settings.fit.end_to_end)
        cohort = cohort.updated(encode(needed, space.extractor, runtime).slides)
    specs = on_shared_folds(specs, cohort, settings, earlier, notices)
    entries = {
        column: Entry(
            spec.settings,
            space,
            spec.cohort,
            Notices([*notices, *spec.notices]),
            is_one_of_several=True,
            groups=groups,
        )
        for column, spec in specs.items()
    }
    if settings.dry_run:
        log.info("The plan is for the first target. Each other takes as long, but for encoding.")
        return replace(_dry_run(next(iter(entries.values())), runtime), out=out)
    with saying_each_once():
        failed |= train_several("target", entries, runtime, together=True)
    summary = write_summary(
        out, *joined_targets(out, as_list(settings.table.label_column), failed), notices
    )
    return Result.in_folder(out, summary, failed | cohort.failures)


def _checked(
    cohort: Cohort, settings: TrainSettings, folders: list[Path], runtime: Runtime, notices: Notices
) -> tuple[Cohort, FeatureSpace]:
    """Choose the features of some runs, and check their folders before their slides."""
    if settings.tiles.fine:
        check_fine(cohort, settings.model_name, kind_of(settings).is_number)
    cohort, space = choose_space(cohort, settings.encoder, settings.tiles, runtime, notices)
    if settings.tiles.fine and space.extractor:
        check_cells(space.extractor.encoder)
    for folder in folders:
        check_out_folder(folder, "train", recorded_settings(settings, space))
    return check(cohort, space, runtime, notices), space


def _dry_run(entry: Entry, runtime: Runtime) -> Result:
    plan = dry_run(entry.plan(runtime), runtime)
    return Result(out=as_path(entry.settings.out), plan=plan, failed=entry.cohort.failures)
