"""`pgcidl predict`."""

import dataclasses

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.registry import find_encoder
from pgcidl.models import registry
from pgcidl.training.model_folder import ModelCard, ModelFolder
from pgcidl.workflows._arguments import Count, Inputs, Maps, Mpp, PathLike, Share, as_path, checked
from pgcidl.workflows._cases import gather, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._prediction import Predictor, finish_run
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run, check_out_folder, inputs_digest, start_or_resume
from pgcidl.workflows._runtime import Runtime, running_on
from pgcidl.workflows._scoring import already_finished, warn_of_training_slides
from pgcidl.workflows._source import Source
from pgcidl.workflows._study import check_sensitivity


@checked
def predict(
    run: PathLike,
    inputs: Inputs,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    encoder: PathLike | None = None,
    slide_mpp: Mpp | None = None,
    error_rate: Share | None = None,
    sensitivity: Share | None = None,
    maps: Maps = "all",
    device: str = "auto",
    workers: Count | None = None,
    cache: PathLike | None = None,
) -> Result:
    """Apply the model in `run` to slides or feature files; write predictions and maps to `out`.

    The arguments are the options of `pgcidl predict`. A run's folds predict together.
    """
    out, warnings = as_path(out), Warnings()
    stored = ModelFolder.open(as_path(run))
    card = dataclasses.replace(
        stored.card,
        error_rate=error_rate or stored.card.error_rate,
        sensitivity=sensitivity or stored.card.sensitivity,
    )
    check_sensitivity(card.sensitivity, card.classes)
    model = ModelFolder(stored.path, card)
    settings = {
        "model": registry.full_name(card.model),
        "encoder": card.encoder.name,
        "end_to_end": card.end_to_end,
        "tile_um": card.tiling.tile_um,
        "tile_px": card.tiling.tile_px,
        "slide_mpp": slide_mpp,
        "error_rate": card.error_rate,
        "sensitivity": card.sensitivity,
        "maps": maps,
    }
    check_out_folder(out, "predict", settings)
    cases = gather(inputs, labels, warnings, out=out)
    if maps == "errors" and not any(case.row.label for case in cases):
        raise PgcidlError("--maps errors needs labels. Give --labels, or use --maps all or none.")
    with running_on(device, workers, cache) as runtime:
        weights = [runtime.cache.content_hash(path) for path in model.files()]
        source = _source(card, encoder, cases[0].is_feature_file, runtime)
        source.survey(cases, slide_mpp, runtime, warnings)
        digest = inputs_digest(cases, runtime.cache, weights)
        record = start_or_resume(out, Run("predict", settings, digest, str(runtime.device)))
        if record.finished:
            return already_finished(out)
        record.classes, record.normal_class = card.classes, card.normal_class
        record.map_caveat, record.warnings = registry.MODELS[card.model].map_caveat, warnings
        predictor = Predictor(model, runtime, out, maps, warnings)
        files = feature_files(cases, source.extractor)
        answers = predictor.predict([cases] * card.members, files)
        warn_of_training_slides((case.row for case in usable(cases)), warnings)
        return finish_run(out, record, cases, answers)


def _source(
    card: ModelCard, encoder: PathLike | None, from_features: bool, runtime: Runtime
) -> Source:
    if card.end_to_end and from_features:
        raise PgcidlError(
            "This model has its own trained encoder, which needs pixels. Give the slides, not "
            "feature files."
        )
    if card.end_to_end or from_features:
        return Source(card.encoder, card.tiling)
    folder = None if encoder in (None, card.encoder.name) else as_path(str(encoder))
    if folder and not folder.is_dir():
        raise PgcidlError(
            f"The model was trained on {card.encoder.name}, and {encoder} is not a folder. For "
            "predict, --encoder can only name a folder that holds those same weights."
        )
    loaded = load_pretrained(find_encoder(card.encoder.name), card.tiling.tile_px, folder)
    source = Source.encoding_with(loaded, card.tiling, runtime)
    if source.identity != card.encoder:
        raise PgcidlError(
            f"The model was trained on {card.encoder}, but {source.identity} was found. "
            "Give --encoder a folder with the original weights."
        )
    return source
