"""`pgcidl predict`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pgcidl._console import saying_each_once
from pgcidl._errors import PgcidlError
from pgcidl._notices import Notices
from pgcidl._options import as_path, as_paths, command
from pgcidl.comparison.target_summary import listed_targets, write_summary
from pgcidl.comparison.targets import (
    check_same_slides,
    chosen_targets,
    earlier_runs,
    joined_targets,
)
from pgcidl.compute.runtime import on_first_rank, running_on
from pgcidl.dataset.check import check, check_stored_cells
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.discover import discover
from pgcidl.dataset.groups import read_groups
from pgcidl.dataset.select import shard_of, share_labels
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.inference.cohort import ResultWriter, extractors, within_tile_limit
from pgcidl.inference.fine import check_fine_prediction, wants_fine_maps
from pgcidl.inference.predictor import Predictor
from pgcidl.runs.card import ModelCard
from pgcidl.runs.layout import target_folder
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.resume import Request, check_out_folder, locked, start_or_resume
from pgcidl.runs.run import FinishedRun, Run
from pgcidl.settings import PredictSettings
from pgcidl.targets.survival import NO_ERRORS_IN_SURVIVAL
from pgcidl.workflows.finishing import predict_and_finish
from pgcidl.workflows.results import Result
from pgcidl.workflows.scoring import regroup


@command(PredictSettings)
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
    run = as_path(settings.run)
    out = as_path(settings.out)
    targets, untrained = listed_targets(run)
    if not targets:
        return predict_with(settings, Notices())
    earlier = earlier_runs(out, "predict")
    columns = chosen_targets([name for name in targets if name not in untrained], settings.table)
    notices = Notices()
    if not settings.table.label_column:
        notices.about("untrained_targets", untrained, "Targets whose training failed are left out")
    failed: dict[str, str] = {}
    with saying_each_once(), locked(out):
        for column in columns:
            folders = {"run": target_folder(run, column), "out": target_folder(out, column)}
            alone = settings.changed(**folders, label_column=None)
            result = predict_with(alone, Notices(), tuple(columns), earlier)
            if not result.report:  # an empty shard
                return Result(out=out)
            failed |= result.failed
        summary = write_summary(out, *joined_targets(out, columns, {}), notices)
    return Result.in_folder(out, summary, failed)


def predict_with(
    settings: PredictSettings,
    notices: Notices,
    targets: tuple[str, ...] = (),
    siblings: Sequence[Run] = (),
) -> Result:
    """`predict` with one model, starting from some notices.

    `targets` has the command's columns if it has several, and `siblings` their folder's runs.
    """
    out = as_path(settings.out)
    model = _open_model(settings)
    card = model.card
    encoder = model.encoder.given(settings.encoder)
    cohort = _slides_to_predict(settings, card, notices, targets)
    if not cohort.slides:
        return Result(out=out)
    spec = ColumnSpec.for_model(settings, card.target.labels.family, card.columns)
    groups = read_groups(settings, spec, [slide.slide_id for slide in cohort.discovered])
    check_same_slides(out.parent.parent, siblings, cohort)
    shared = [*as_paths(settings.inputs), as_path(settings.run)]
    with running_on(model.matching(settings.compute), shared) as runtime:
        weights = [runtime.cache.content_hash(path) for path in model.files()]
        predictor = Predictor(model, model.caveats())
        space = encoder.space_for(cohort.are_features, runtime, always_cells=settings.fine)
        if settings.fine:
            check_fine_prediction(card, cohort, encoder, space)
        is_fine = wants_fine_maps(model, settings.fine)
        recorded = _recorded_settings(settings, card) | {"fine": is_fine}
        check_out_folder(out, "predict", recorded)
        cohort = within_tile_limit(check(cohort, space, runtime, notices), model)
        if settings.fine:
            check_stored_cells(cohort)
        notices.stop_on_faults()
        run = start_or_resume(
            Request(out, "predict", recorded, card.target, cohort, weights), runtime
        )
        if isinstance(run, FinishedRun):
            regroup(run, groups)
        else:
            run = predict_and_finish(
                ResultWriter(predictor, run, settings.maps),
                extractors(encoder, space.extractor, is_fine, runtime),
                cohort,
                [cohort.by_id] * card.members,
                runtime,
                notices,
                is_fine=is_fine,
                groups=groups,
                include_seen=settings.scoring.include_seen,
            )
        return Result.of(run)


def _open_model(settings: PredictSettings) -> ModelFolder:
    """The stored model, with the level, error rate and sensitivity that are asked for."""
    model = ModelFolder.open(as_path(settings.run)).given(settings.model)
    card = replace(
        model.card,
        level=settings.scoring.level or model.card.level,
        error_rate=settings.error_rate or model.card.error_rate,
        sensitivity=settings.sensitivity or model.card.sensitivity,
    )
    card.target.check_sensitivity(card.sensitivity)
    return replace(model, card=card)


def _recorded_settings(settings: PredictSettings, card: ModelCard) -> dict[str, Any]:
    """The settings as `run.json` has them, with those that the model decides."""
    return settings.recorded(
        model=card.model,
        encoder=card.encoder.name,
        level=card.level,
        error_rate=card.error_rate,
        sensitivity=card.sensitivity,
        regression=card.target.labels.family == "regression",
    )


def _slides_to_predict(
    settings: PredictSettings, card: ModelCard, notices: Notices, targets: tuple[str, ...]
) -> Cohort:
    target = card.target
    spec = ColumnSpec.for_model(settings, target.labels.family, card.columns, target.outputs)
    spec = replace(spec, other_targets=targets)
    if settings.maps == "errors" and spec.event:
        raise PgcidlError(NO_ERRORS_IN_SURVIVAL)
    cohort = discover(settings, spec, notices, prefer_pixels=not card.encoder.is_other_tools)
    # A survival model is by patient without having been asked, so it must not demand patients.
    is_unasked = spec.event and not any(slide.row.patient_id for slide in cohort.slides)
    if card.level == "patient" and not is_unasked:
        cohort = share_labels(cohort, card.target.labels, notices)
    cohort = shard_of(cohort, settings.shard)
    rows = [slide.row for slide in cohort.slides]
    notices.about(
        "predicted_alone",
        [row.slide_id for row in rows if card.level == "patient" and not row.patient_id],
        "Slides without a patient_id are predicted alone",
        "To join a patient's slides, give --labels a table with that column.",
    )
    if rows and settings.maps == "errors" and not any(row.label for row in rows):
        raise PgcidlError("--maps errors needs labels. Give --labels, or use --maps all or none.")
    return cohort
