"""`pgcidl train`."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from pgcidl._console import Warnings, log, silence
from pgcidl._errors import PgcidlError
from pgcidl._options import as_list, as_path, as_paths, command
from pgcidl.comparison.runs import train_all
from pgcidl.comparison.target_summary import write_summary
from pgcidl.comparison.targets import check_targets_folder, on_shared_folds, target_specs
from pgcidl.compute.runtime import Runtime, running_on
from pgcidl.compute.torchrun import on_first_rank
from pgcidl.dataset.check import check, choose_space, encode
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.select import at_level, discover_study, training_cohort, with_outlines
from pgcidl.features.space import FeatureSpace
from pgcidl.inference.cohort import predict_cohort
from pgcidl.inference.fine import check_cells, check_fine
from pgcidl.inference.predictor import Predictor
from pgcidl.reporting.finish import finish
from pgcidl.runs.folder import Run
from pgcidl.runs.result import Result
from pgcidl.runs.resume import check_out_folder, start_or_resume
from pgcidl.runs.retired import refuse_retired_run
from pgcidl.settings import TrainSettings
from pgcidl.targets.registry import kind_of
from pgcidl.training.dry_run import dry_run
from pgcidl.training.fit import fit, prepare
from pgcidl.training.outlines import check_outlines
from pgcidl.training.recipes import with_defaults
from pgcidl.training.run import TrainRun, needed_first, plan_run, recorded_settings
from pgcidl.training.schedule import fit_in_step, pending_jobs
from pgcidl.workflows.results import with_tables


@command(TrainSettings)
@with_tables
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
    refuse_retired_run(settings)
    settings = with_defaults(settings)
    warnings = Warnings()
    with running_on(settings, as_paths(settings.inputs)) as runtime:
        settings = at_level(settings, cohort := discover_study(settings, warnings))
        cohort = with_outlines(cohort, settings)
        if len(as_list(settings.label_column)) > 1:
            return _train_targets(cohort, settings, runtime, warnings)
        cohort = training_cohort(cohort, settings, warnings)
        cohort, space = _with_space(cohort, settings, runtime, warnings)
        check_out_folder(as_path(settings.out), "train", recorded_settings(settings, space))
        cohort = check(cohort, space, runtime, warnings)
        training = _planned(settings, space, cohort, runtime, warnings)
        if settings.dry_run:
            return dry_run(training, runtime)
        return fit_and_test(training, runtime, warnings)


def _train_targets(
    cohort: Cohort, settings: TrainSettings, runtime: Runtime, warnings: Warnings
) -> Result:
    """Check and encode the slides once, and then train a whole run for each label column."""
    check_targets_folder(out := as_path(settings.out))
    specs, failed = target_specs(cohort, settings, warnings)
    cohort = cohort.only({name for spec in specs.values() for name in spec.cohort.by_id})
    cohort, space = _with_space(cohort, settings, runtime, warnings)
    for spec in specs.values():
        check_out_folder(as_path(spec.settings.out), "train", recorded_settings(settings, space))
    cohort = check(cohort, space, runtime, warnings)
    warnings.stop_on_faults()
    if not settings.dry_run:  # before the folds are made, which a slide that fails here changes
        needed = needed_first(cohort, settings.end_to_end)
        cohort = cohort.updated(encode(needed, space.extractor, runtime).slides)
    specs = on_shared_folds(specs, cohort, settings)

    def plan(column: str, runtime: Runtime) -> tuple[TrainRun, Warnings]:
        spec = specs[column]
        noted = Warnings([*warnings, *spec.warnings])
        training = _planned(spec.settings, space, spec.cohort, runtime, noted)
        return replace(training, is_one_of_several=True), noted

    def train_target(column: str, runtime: Runtime) -> Result:
        training, noted = plan(column, runtime)
        return fit_and_test(training, runtime, noted)

    for column, spec in specs.items():
        log.info(f"{column} has {len(spec.cohort.slides)} of the {len(cohort.slides)} slides.")
    if settings.dry_run:
        log.info(
            "The plan is for the first target. Each other one takes as long, but for encoding."
        )
        training, _ = plan(next(iter(specs)), runtime)
        return dry_run(training, runtime)
    _fit_together(specs, plan, runtime)
    is_small = len(specs) >= runtime.workers and not settings.end_to_end
    processes = runtime.processes_for(len(specs), cohort.largest_bag(settings.level)) * is_small
    failed |= train_all("target", list(specs), train_target, runtime, processes)
    return write_summary(out, as_list(settings.label_column), failed, cohort.failures, warnings)


def _fit_together(
    columns: Iterable[str],
    plan: Callable[[str, Runtime], tuple[TrainRun, Warnings]],
    runtime: Runtime,
) -> None:
    """Train all targets' folds in the same passes, where that pays. Each run then finds them done.

    A target that fails here fails again in its own run, which reports it.
    """
    jobs = []
    with runtime.in_one_job(is_forked=False) as locking:
        for column in columns:
            with silence(), suppress(PgcidlError):
                training, warnings = plan(column, locking)
                if not training.goes_in_step(runtime):
                    break
                run = _opened(training, locking)
                if not run.finished:
                    jobs += pending_jobs(prepare(training, run, locking, warnings), run, locking)
        fit_in_step(jobs, runtime)


def _with_space(
    cohort: Cohort, settings: TrainSettings, runtime: Runtime, warnings: Warnings
) -> tuple[Cohort, FeatureSpace]:
    if settings.fine:
        check_fine(cohort, settings.model, kind_of(settings).is_number)
    cohort, space = choose_space(cohort, settings.encoder, settings, runtime, warnings)
    if settings.fine and space.extractor:
        check_cells(space.extractor.encoder)
    return cohort, space


def _planned(
    settings: TrainSettings,
    space: FeatureSpace,
    cohort: Cohort,
    runtime: Runtime,
    warnings: Warnings,
) -> TrainRun:
    training = plan_run(settings, space, cohort, runtime.cache, warnings)
    if settings.outlines:
        check_outlines(training, warnings)
    return training


def fit_and_test(training: TrainRun, runtime: Runtime, warnings: Warnings) -> Result:
    """Fit each fold, and predict its test slides with the model as it was stored."""
    space = training.space
    run = _opened(training, runtime)
    if run.finished:
        return run.result(run.failures())
    model, cohort = fit(training, run, runtime, warnings)
    encoder = replace(model.encoder, own_module=space.own_module)
    held_out = [fold.test for fold in run.splits]
    predictor, frozen = Predictor(model), space.extractor
    cohort = predict_cohort(run, predictor, encoder, frozen, cohort, held_out, runtime, warnings)
    return finish(run, cohort, runtime.cache)


def _opened(training: TrainRun, runtime: Runtime) -> Run:
    space = training.space
    return start_or_resume(
        as_path(training.settings.out),
        "train",
        recorded_settings(training.settings, space),
        training.splits.target,
        training.cohort,
        space.identity.weights_sha256,
        runtime,
        space.extractor,
    )
