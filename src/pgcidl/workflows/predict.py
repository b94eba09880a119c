"""`pgcidl predict`."""

from dataclasses import replace

from pgcidl._console import Warnings, saying_each_once
from pgcidl._options import as_path, as_paths, command
from pgcidl.comparison.target_summary import trained_targets, write_summary
from pgcidl.comparison.targets import check_targets_folder, chosen_targets
from pgcidl.compute.runtime import running_on
from pgcidl.compute.torchrun import on_first_rank
from pgcidl.dataset.check import check, check_stored_cells
from pgcidl.inference import request
from pgcidl.inference.cohort import predict_cohort
from pgcidl.inference.fine import check_fine_prediction, wants_fine_maps
from pgcidl.inference.predictor import Predictor
from pgcidl.reporting.finish import finish
from pgcidl.runs.layout import target_folder
from pgcidl.runs.result import Result
from pgcidl.runs.resume import check_out_folder, start_or_resume
from pgcidl.settings import PredictSettings
from pgcidl.workflows.results import with_tables


@command(PredictSettings)
@with_tables
@on_first_rank
def predict(settings: PredictSettings) -> Result:
    """Apply a trained model to slides or feature files; write predictions, maps and a report.

    The encoder and the tiling are the run's, and the models of all its folds predict together.
    A run of several targets gives a folder for each.

    Returns
    -------
    Result
        As from `train`. The metrics count the slides that `labels` gives a label.

    Examples
    --------
    >>> result = pgcidl.predict("trained", "new-slides", "predicted")
    >>> (result.out / "predictions.csv").is_file(), result.failed
    (True, {})
    """
    if not (columns := trained_targets(run := as_path(settings.run))):
        return _predict(settings)
    check_targets_folder(out := as_path(settings.out))
    columns, failed = chosen_targets(columns, settings), dict[str, str]()
    with saying_each_once():
        for column in columns:
            own = replace(settings, run=target_folder(run, column), out=target_folder(out, column))
            if not (result := _predict(replace(own, label_column=None))).report:
                return Result(out=out)  # an empty shard
            failed |= result.failed
    return write_summary(out, columns, {}, failed)


def _predict(settings: PredictSettings) -> Result:
    out, model, warnings = as_path(settings.out), request.open_model(settings), Warnings()
    card, encoder = model.card, model.encoder.given(settings.encoder)
    cohort = request.slides_to_predict(settings, card, warnings)
    if not cohort.slides:
        return Result(out=out)
    # A model that learnt from float32 features gets them, unless another precision is asked for.
    precision = settings.precision or ("float32" if card.precision == "float32" else None)
    shared = [*as_paths(settings.inputs), as_path(settings.run)]
    with running_on(replace(settings, precision=precision), shared) as runtime:
        weights = [runtime.cache.content_hash(path) for path in model.files()]
        predictor = Predictor(model)
        space = encoder.space_for(cohort.are_features, runtime, always_cells=settings.fine)
        if settings.fine:
            check_fine_prediction(card, cohort, encoder, space)
        is_fine = wants_fine_maps(card, settings.fine)
        recorded = request.recorded_settings(replace(settings, fine=is_fine), card)
        check_out_folder(out, "predict", recorded)
        cohort = request.within_limit(check(cohort, space, runtime, warnings), card)
        if settings.fine:
            check_stored_cells(cohort)
        warnings.stop_on_faults()
        run = start_or_resume(out, "predict", recorded, card.target, cohort, weights, runtime)
        if run.finished:
            return run.result(run.failures())
        run.target, run.warnings, run.trained_on = card.target, warnings, card.trained_on
        run.columns, run.tested = card.columns, model.tested()
        folds, frozen = [cohort.by_id] * card.members, space.extractor
        cohort = predict_cohort(run, predictor, encoder, frozen, cohort, folds, runtime, warnings)
        return finish(run, cohort, runtime.cache)
