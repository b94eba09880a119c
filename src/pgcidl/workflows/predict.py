"""`pgcidl predict`."""

import dataclasses
from pathlib import Path

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.compute.precision import FULL
from pgcidl.dataset.tables.rows import Level
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.spec import TUNED, EncoderSpec
from pgcidl.models import registry
from pgcidl.training.encoder_file import read_encoder_spec
from pgcidl.training.model_folder import ModelCard, ModelFolder
from pgcidl.training.recipes import Precision
from pgcidl.workflows._arguments import (
    Count,
    EncoderChoice,
    Inputs,
    Maps,
    Module,
    Mpp,
    PathLike,
    Share,
    as_path,
    as_paths,
    checked,
)
from pgcidl.workflows._cases import are_features, usable
from pgcidl.workflows._encoder_choice import choose_encoder, encoder_file, frozen_spec
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._finishing import finish_run
from pgcidl.workflows._gathering import Given, gather
from pgcidl.workflows._prediction import Predictor
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run, check_out_folder, inputs_digest, start_or_resume
from pgcidl.workflows._runtime import Machine, Runtime, running_on
from pgcidl.workflows._scoring import already_finished
from pgcidl.workflows._shards import shard_of
from pgcidl.workflows._source import Source
from pgcidl.workflows._study import bags_of, check_sensitivity, check_size, share_labels
from pgcidl.workflows._torchrun import shared


@checked
@shared
def predict(
    run: PathLike,
    inputs: Inputs,
    out: PathLike,
    *,
    labels: Inputs | None = None,
    slide_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    tile_folders: bool = False,
    masks: PathLike | None = None,
    encoder: EncoderChoice | None = None,
    slide_mpp: Mpp | None = None,
    level: Level | None = None,
    include_seen: bool = False,
    error_rate: Share | None = None,
    sensitivity: Share | None = None,
    maps: Maps = "all",
    precision: Precision | None = None,
    device: str = "auto",
    workers: Count | None = None,
    cache: PathLike | None = None,
    ray: str | None = None,
    shard: str | None = None,
) -> Result:
    """Apply the model in `run` to slides or feature files; write predictions and maps to `out`.

    The arguments are the options of `pgcidl predict`. A run's folds predict together.
    """
    given, machine = Given.among(locals()), Machine.among(locals())
    out, warnings = as_path(out), Warnings()
    stored = ModelFolder.open(as_path(run))
    card = dataclasses.replace(
        stored.card,
        level=level or stored.card.level,
        error_rate=error_rate or stored.card.error_rate,
        sensitivity=sensitivity or stored.card.sensitivity,
    )
    check_sensitivity(card.sensitivity, card.classes)
    model = ModelFolder(stored.path, card, _own_module(card, encoder))
    settings = {
        "model": registry.full_name(card.model),
        "encoder": card.encoder.name,
        "end_to_end": card.end_to_end,
        "tile_um": card.tiling.tile_um,
        "tile_px": card.tiling.tile_px,
        "stain": card.tiling.stain,
        "level": card.level,
        "ordinal": card.ordinal,
        "include_seen": include_seen,
        "slide_mpp": slide_mpp,
        "error_rate": card.error_rate,
        "sensitivity": card.sensitivity,
        "maps": maps,
        "precision": precision,
        "shard": shard,
    }
    check_out_folder(out, "predict", settings)
    cases = gather(given, warnings, prefer_pixels=not card.encoder.is_other_tools)
    share_labels(cases, card.level, warnings)
    if not (cases := shard_of(cases, shard)):
        log.info(f"Part {shard} has no slide.")
        return Result(out=out)
    if card.level == "patient" and (alone := [c.slide_id for c in cases if not c.row.patient_id]):
        warnings.add(
            f"Slides without a patient_id are predicted alone ({len(alone)}): {some_of(alone)}. "
            "To join a patient's slides, give --labels a table with that column."
        )
    if maps == "errors" and not any(case.row.label for case in cases):
        raise PgcidlError("--maps errors needs labels. Give --labels, or use --maps all or none.")
    if precision is None and card.precision == FULL:
        machine = dataclasses.replace(machine, precision=FULL)
    with running_on(machine, [*as_paths(inputs), run]) as runtime:
        weights = [runtime.cache.content_hash(path) for path in model.files()]
        source = _source(model, encoder, are_features(cases), runtime)
        source.survey(cases, runtime, warnings)
        for bag in bags_of(usable(cases), card.level):
            for case in bag:
                with case.keeping_failure():
                    check_size(bag, card.model)
        warnings.stop_on_faults()
        digest = inputs_digest(cases, runtime.cache, weights)
        record = start_or_resume(out, Run("predict", settings, digest, str(runtime)), runtime)
        if record.finished:
            return already_finished(out)
        record.classes, record.normal_class = card.classes, card.normal_class
        record.map_caveat, record.warnings = registry.MODELS[card.model].map_caveat, warnings
        predictor = Predictor(model, runtime, out, maps, warnings)
        files = feature_files(cases, source.extractor, runtime)
        answers = predictor.predict([cases] * card.members, files)
        record.feature_precision = predictor.precision
        record.trained_on = card.trained_on
        for case in usable(cases):
            seen = card.trained_on.overlap(case.fingerprint(runtime.cache), case.row.patient_id)
            answers[case.slide_id] = dataclasses.replace(answers[case.slide_id], seen=seen)
        return finish_run(out, record, cases, answers)


def _source(
    model: ModelFolder, encoder: EncoderChoice | None, from_features: bool, runtime: Runtime
) -> Source:
    card = model.card
    place = None if model.own_module else _weights_folder(card.encoder.name, encoder)
    if card.encoder.is_other_tools and not from_features:
        raise PgcidlError(
            f"The model was trained on another tool's features, of {card.encoder}. Give feature "
            "files that were made in the same way."
        )
    if card.end_to_end:
        _check_own_encoder(model, place, from_features, runtime)
    if card.end_to_end or from_features:
        return Source(card.encoder, card.tiling)
    loaded = load_pretrained(frozen_spec(model, place), card.tiling.tile_px)
    source = Source.encoding_with(loaded, card.tiling, runtime)
    if source.identity != card.encoder:
        raise PgcidlError(
            f"The model was trained on {card.encoder}, but {source.identity} was found. "
            "Give --encoder a folder with the original weights."
        )
    return source


def _own_module(card: ModelCard, encoder: EncoderChoice | None) -> EncoderSpec | None:
    if not isinstance(encoder, Module):
        return None
    spec = choose_encoder(encoder)
    if spec.name != card.encoder.name.removesuffix(TUNED):
        raise PgcidlError(
            f"The model was trained on {card.encoder.name}, not on {spec.name}. Give that "
            "module, or leave `encoder` out."
        )
    return spec


def _weights_folder(name: str, encoder: EncoderChoice | None) -> Path | None:
    if encoder in (None, name):
        return None
    place = as_path(str(encoder).removeprefix(f"{name}="))
    if not place.exists():
        raise PgcidlError(
            f"The model was trained on {name}, and {encoder} is not a folder. For predict, "
            "--encoder can only name a folder that holds those same weights."
        )
    return place


def _check_own_encoder(
    model: ModelFolder, place: Path | None, from_features: bool, runtime: Runtime
) -> None:
    if from_features:
        raise PgcidlError(
            "This model has its own trained encoder, which needs pixels. Give the slides, not "
            "feature files."
        )
    read_encoder_spec(model.encoder_file(0), model.own_module)
    content_of = runtime.cache.content_hash
    if place and content_of(encoder_file(place)) not in map(content_of, model.files()):
        raise PgcidlError("This model has its own trained encoder. Leave out --encoder.")
