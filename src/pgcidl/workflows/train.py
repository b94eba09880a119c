"""`pgcidl train`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError
from pgcidl.cohort.classes import count_by_class
from pgcidl.cohort.splits import check_assignments
from pgcidl.encoders.spec import TUNED
from pgcidl.models import registry
from pgcidl.training.feeds import feed_from
from pgcidl.training.model_folder import MODEL_FOLDER, ModelCard, ModelFolder
from pgcidl.training.recipes import Precision, RecipeName, SecondPass, Tuning
from pgcidl.workflows import _tuning
from pgcidl.workflows._arguments import (
    Count,
    Inputs,
    Maps,
    Mpp,
    PathLike,
    Rate,
    Seed,
    Share,
    TileSide,
    TileUm,
    as_names,
    as_path,
    checked,
)
from pgcidl.workflows._cases import Case, are_features
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._fitting import Fitting
from pgcidl.workflows._gathering import Given, gather
from pgcidl.workflows._prediction import Predictor, finish_run
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run, check_out_folder, inputs_digest, start_or_resume
from pgcidl.workflows._runtime import Runtime, running_on
from pgcidl.workflows._scoring import already_finished
from pgcidl.workflows._source import Source, open_source
from pgcidl.workflows._study import (
    DEFAULT_FOLDS,
    Study,
    check_sensitivity,
    participants,
    plan_study,
)
from pgcidl.workflows._torchrun import shared


@dataclasses.dataclass(frozen=True)
class _Settings:
    """All that can change a run's results, with the defaults filled in."""

    model: str
    model_options: dict[str, Any]
    encoder: str
    end_to_end: bool
    tile_um: float | None
    tile_px: int
    keep_ink: bool
    slide_mpp: float | None
    classes: list[str] | None
    normal_class: str | None
    folds: int
    epochs: int
    seed: int
    error_rate: float
    sensitivity: float | None
    maps: Maps


@checked
@shared
def train(
    inputs: Inputs,
    labels: Inputs | None,
    out: PathLike,
    *,
    slide_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    tile_folders: bool = False,
    masks: PathLike | None = None,
    keep_ink: bool = False,
    model: str = "pgcidl",
    model_options: Mapping[str, object] | None = None,
    encoder: PathLike | None = None,
    end_to_end: bool = False,
    recipe: RecipeName | None = None,
    second_pass: SecondPass | None = None,
    encoder_stages: Count | None = None,
    encoder_lr: Rate | None = None,
    head_lr: Rate | None = None,
    slides_per_step: Count | None = None,
    augment: bool | None = None,
    precision: Precision | None = None,
    tile_um: TileUm | None = None,
    tile_px: TileSide | None = None,
    slide_mpp: Mpp | None = None,
    classes: str | Sequence[str] | None = None,
    normal_class: str | None = None,
    folds: Count | None = None,
    epochs: Count | None = None,
    seed: Seed = 0,
    error_rate: Share = 0.1,
    sensitivity: Share | None = None,
    maps: Maps = "all",
    device: str = "auto",
    workers: Count | None = None,
    cache: PathLike | None = None,
) -> Result:
    """Train on labelled slides or feature files; write the model, held-out metrics and maps.

    The arguments are the options of `pgcidl train`. The same call again resumes `out`. With
    no `labels`, each slide's folder is its class.
    """
    given = Given.among(locals())
    out, warnings = as_path(out), Warnings()
    model = registry.full_name(model)
    options = dataclasses.asdict(registry.model_options(model, model_options or {}))
    wanted = as_names(classes)
    tuning = _tuning.choose_tuning(
        registry.MODELS[model],
        end_to_end,
        epochs,
        recipe=recipe,
        second_pass=second_pass,
        encoder_stages=encoder_stages,
        encoder_lr=encoder_lr,
        head_lr=head_lr,
        slides_per_step=slides_per_step,
        augment=augment,
        precision=precision,
    )
    with running_on(device, workers, cache) as runtime:
        everything = gather(given, warnings, need_labels=True, prefer_pixels=end_to_end)
        cases = participants(everything, wanted, warnings)
        _check_request(cases, folds, end_to_end, warnings)
        source = open_source(cases, encoder, tile_um, tile_px, keep_ink, runtime, warnings)
        settings = _Settings(
            model=model,
            model_options=options,
            encoder=source.identity.name,
            end_to_end=end_to_end,
            tile_um=source.tiling.tile_um,
            tile_px=source.tiling.tile_px,
            keep_ink=source.tiling.keep_ink,
            slide_mpp=slide_mpp,
            classes=wanted,
            normal_class=normal_class,
            folds=folds or (1 if end_to_end else DEFAULT_FOLDS),
            epochs=tuning.epochs if tuning else epochs or registry.MODELS[model].recipe().epochs,
            seed=seed,
            error_rate=error_rate,
            sensitivity=sensitivity,
            maps=maps,
        )
        return _run(cases, everything, source, settings, tuning, out, runtime, warnings)


def _check_request(
    cases: list[Case], folds: int | None, end_to_end: bool, warnings: Warnings
) -> None:
    with warnings.noting_fault():
        check_assignments([case.row for case in cases])
    if end_to_end and are_features(cases):
        raise PgcidlError("--end-to-end needs pixels. Give the slides, not their feature files.")
    if folds and any(case.row.split or case.row.fold for case in cases):
        warnings.add("--folds is not used, because the table has its own split or fold column.")


def _run(
    cases: list[Case],
    everything: list[Case],
    source: Source,
    settings: _Settings,
    tuning: Tuning | None,
    out: Path,
    runtime: Runtime,
    warnings: Warnings,
) -> Result:
    def plan() -> Study:
        classes, normal_class = settings.classes, settings.normal_class
        study = plan_study(cases, classes, normal_class, settings.folds, settings.seed, warnings)
        check_sensitivity(settings.sensitivity, study.classes)
        return study

    recorded = dataclasses.asdict(settings) | (dataclasses.asdict(tuning) if tuning else {})
    check_out_folder(out, "train", recorded)
    source.survey(cases, runtime, warnings)
    with warnings.noting_fault():
        _announce(plan(), cases)
    warnings.stop_on_faults()
    digest = inputs_digest(cases, runtime.cache, source.identity.weights_sha256)
    run = start_or_resume(out, Run("train", recorded, digest, str(runtime.device)), runtime.held)
    if run.finished:
        return already_finished(out)

    encoder = source.encoder
    if tuning and encoder:
        tuning = _tuning.on_device(tuning, runtime)
        run.precision = tuning.precision
        _tuning.announce_time(plan(), cases, encoder, tuning, runtime)
    files = feature_files(_tuning.encoded_first(cases) if tuning else cases, source.extractor)
    study, kind = plan(), registry.MODELS[settings.model]
    run.classes, run.normal_class = study.classes, study.normal_class
    run.map_caveat, run.warnings = kind.map_caveat, warnings
    model = ModelFolder(out / MODEL_FOLDER, _card(settings, source, study))
    recipe = kind.recipe() if tuning else dataclasses.replace(kind.recipe(), epochs=settings.epochs)
    fitting = Fitting(study, model, run, recipe, feed_from(files, runtime.device), runtime.device)
    if tuning and encoder:
        _tuning.tune_folds(fitting, cases, files, encoder, tuning, runtime)
        _tuning.warn_of_outcome(run.history, warnings)
    else:
        if encoder and encoder.spec.name.endswith(TUNED):  # nobody could download it
            model.save_encoder(None, encoder)
        fitting.fit_frozen_folds()

    by_id = {case.slide_id: case for case in cases}
    held_out = [[by_id[slide_id] for slide_id in fold.test] for fold in study.folds]
    answers = Predictor(model, runtime, out, settings.maps, warnings).predict(held_out, files)
    return finish_run(out, run, cases, answers, everything)


def _card(settings: _Settings, source: Source, study: Study) -> ModelCard:
    return ModelCard(
        model=settings.model,
        options=settings.model_options,
        classes=study.classes,
        normal_class=study.normal_class,
        encoder=source.identity,
        tiling=source.tiling,
        end_to_end=settings.end_to_end,
        members=len(study.folds),
        error_rate=settings.error_rate,
        sensitivity=settings.sensitivity,
    )


def _announce(study: Study, cases: list[Case]) -> None:
    labels = [case.row.label for case in cases if not case.error]
    log.info(f"Classes: {count_by_class(labels, study.classes)}.")
    if study.normal_class:
        log.info(f"{study.normal_class!r} is taken to mean no lesion.")
    else:
        log.info("No class is taken to mean no lesion. If one does, name it with --normal-class.")
    first = study.folds[0]
    which = f"{len(study.folds)} folds; the first has" if len(study.folds) > 1 else "One split:"
    log.info(
        f"{which} {len(first.train)} training, {len(first.val)} validation and "
        f"{len(first.test)} test slides."
    )
