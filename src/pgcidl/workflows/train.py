"""`pgcidl train`."""

from dataclasses import replace

from pgcidl._console import Warnings
from pgcidl._options import as_path, as_paths, command
from pgcidl.compute.runtime import Runtime, running_on
from pgcidl.compute.torchrun import on_first_rank
from pgcidl.dataset.check import check, choose_space
from pgcidl.dataset.select import training_cohort
from pgcidl.inference.cohort import predict_cohort
from pgcidl.inference.predictor import Predictor
from pgcidl.reporting.finish import finish
from pgcidl.runs.folder import check_out_folder, start_or_resume
from pgcidl.runs.result import Result
from pgcidl.settings import TrainSettings
from pgcidl.training.dry_run import dry_run
from pgcidl.training.fit import fit
from pgcidl.training.recipes import with_defaults
from pgcidl.training.run import TrainRun, plan_run, recorded_settings


@command(TrainSettings)
@on_first_rank
def train(settings: TrainSettings) -> Result:
    """Train on labelled slides or feature files; write the model, held-out metrics and maps.

    The same call again resumes an unfinished `out`, and leaves a finished one as it is.

    Returns
    -------
    Result
        With `out`, `report` (a path), `metrics` (the content of `metrics.json`) and `failed` (a
        message for each slide that failed). A dry run has a `plan` in place of the metrics.

    Examples
    --------
    >>> result = pgcidl.train("slides", "labels.csv", "run", epochs=5, maps="errors")
    >>> sorted(result.metrics["auc"]), result.report.name, result.failed
    (['ci', 'value'], 'report.html', {})
    """
    settings, warnings = with_defaults(settings), Warnings()
    with running_on(settings, as_paths(settings.inputs)) as runtime:
        cohort = training_cohort(settings, warnings)
        cohort, space = choose_space(cohort, settings.encoder, settings, runtime, warnings)
        check_out_folder(as_path(settings.out), "train", recorded_settings(settings, space))
        cohort = check(cohort, space, runtime, warnings)
        training = plan_run(settings, space, cohort, runtime.cache, warnings)
        if settings.dry_run:
            return dry_run(training, runtime)
        return fit_and_test(training, runtime, warnings)


def fit_and_test(training: TrainRun, runtime: Runtime, warnings: Warnings) -> Result:
    """Fit each fold, and predict its test slides with the model as it was stored."""
    settings, space, target = training.settings, training.space, training.splits.target
    out, recorded = as_path(settings.out), recorded_settings(settings, space)
    weights = space.identity.weights_sha256
    run = start_or_resume(out, "train", recorded, target, training.cohort, weights, runtime)
    if run.finished:
        return run.result()
    model, cohort = fit(training, run, runtime, warnings)
    encoder = replace(model.encoder, own_module=space.own_module)
    held_out = [fold.test for fold in run.splits]
    cohort = predict_cohort(run, Predictor(model), encoder, cohort, held_out, runtime, warnings)
    return finish(run, cohort, runtime.cache)
