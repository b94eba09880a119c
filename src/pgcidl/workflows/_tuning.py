"""`train --end-to-end`: its settings, its estimate, and each fold from warm start to storage."""

import copy
import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pgcidl._console import Advance, Warnings, duration, log, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl.dataset.splits import Fold
from pgcidl.encoders.encoder import Encoder
from pgcidl.evaluation.metrics import Values
from pgcidl.evaluation.profile import moments, sampled_rows
from pgcidl.features.cache import digest_of
from pgcidl.features.file import read_coords
from pgcidl.models.contract import SlideModel
from pgcidl.slides.stream import Tiles
from pgcidl.training.checkpoint import Checkpoint
from pgcidl.training.estimate import measure_pace
from pgcidl.training.history import Epoch
from pgcidl.training.recipes import Tuning, default_tuning
from pgcidl.training.steps import Fitted, NotFiniteError, seeded
from pgcidl.training.tuner import Tuner
from pgcidl.workflows._cases import Case, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._fitting import Fitting
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._study import Study

_CHECKPOINTS = "checkpoints"
_INFLATION = 2


def choose_tuning(
    kind: type[SlideModel], end_to_end: bool, epochs: int | None, **options: Any
) -> Tuning | None:
    """The recipe's defaults, with the options that are not None."""
    given = {name: value for name, value in options.items() if value is not None}
    if not end_to_end:
        given.pop("precision", None)  # it is also that of frozen features
        if given:
            flag = next(iter(given)).replace("_", "-")
            raise PgcidlError(f"--{flag} is for training the encoder. Add --end-to-end.")
        return None
    default = default_tuning(given.get("recipe", kind.end_to_end_recipe), kind.recipe())
    if kind.needs_warm_start and not default.method.starts_warm:
        raise PgcidlError("This model has two stages on frozen features. Use --recipe warm.")
    return dataclasses.replace(default, epochs=epochs or default.epochs, **given)


def on_device(tuning: Tuning, runtime: Runtime) -> Tuning:
    if tuning.precision != "auto":
        return tuning
    gains = runtime.fastest == "bfloat16"
    return dataclasses.replace(tuning, precision="bfloat16" if gains else "float32")


def announce_time(
    study: Study, cases: Sequence[Case], encoder: Encoder, tuning: Tuning, runtime: Runtime
) -> float:
    """Returns the seconds in all."""
    slides, extractor = _slides(cases), runtime.extractor(encoder)
    try:
        pace = measure_pace(runtime.worker, encoder, max(slides.values(), key=len), tuning)
    except SlideError:  # a damaged slide, which encoding is about to report
        return 0

    def sizes(slide_ids: Sequence[str]) -> list[int]:
        return [len(slides[slide_id]) for slide_id in slide_ids]

    epochs = [pace.of_epoch(sizes(fold.train), sizes(fold.val)) for fold in study.folds]
    once = [case.tiled for case in encoded_first(usable(cases)) if case.tiled]
    tiles = sum(len(slide) for slide in once if not extractor.cached(slide))
    tiles += sum(sum(sizes(fold.test)) for fold in study.folds)
    total = tuning.epochs * sum(epochs) + pace.plain * tiles
    log.info(
        f"End to end with the {tuning.recipe} recipe, in {tuning.precision}. Estimated time: "
        f"{duration(total)} in all, and {duration(epochs[0])} for each of {tuning.epochs} epochs."
    )
    return total


def encoded_first(cases: Sequence[Case]) -> list[Case]:
    """The slides to encode before training: for the warm start, and to find damage early."""
    return [case for case in cases if case.row.split != "test"]


def tune_folds(
    fitting: Fitting,
    cases: Sequence[Case],
    pretrained: Encoder,
    tuning: Tuning,
    runtime: Runtime,
) -> None:
    slides = _slides(cases)
    for slide_id, file in fitting.files.items():
        if file.header.damaged_tiles:
            slides[slide_id] = dataclasses.replace(slides[slide_id], coords=read_coords(file.path))
    model, by_id = fitting.model, {case.slide_id: case for case in cases}
    checkpoints = model.path.parent / _CHECKPOINTS

    def fit(fitting: Fitting, runtime: Runtime, member: int, _: Advance) -> list[Epoch]:
        fold, encoder = fitting.study.folds[member], copy.deepcopy(pretrained).to(runtime.device)
        folder = checkpoints / digest_of(member, list(fold.train), list(fold.val))[:16]
        fitted = _tune(fitting, member, fold, slides, encoder, tuning, runtime, folder)
        if _encoder_learnt(fitted.history):
            seen = (runtime.cache.content_hash(by_id[s].path) for s in fold.train + fold.val)
            encoder.spec = encoder.spec.tuned_on(seen)
        model.save_encoder(member, encoder)
        held_out = [by_id[slide_id] for slide_id in fitting.out_of_fold(fold)]
        files = feature_files(held_out, runtime.extractor(encoder), runtime) if held_out else {}
        moments_of = partial(_moments, slides, encoder, runtime)
        history = fitting.store(member, fold, fitted, files, moments_of)
        shutil.rmtree(folder)
        return history

    # Here, each fold shows its own progress.
    fitting.fit_folds(fit, runtime, lambda _: int(bool(runtime.cluster)))
    shutil.rmtree(checkpoints, ignore_errors=True)


def _tune(
    fitting: Fitting,
    member: int,
    fold: Fold,
    slides: Mapping[str, Tiles],
    encoder: Encoder,
    tuning: Tuning,
    runtime: Runtime,
    folder: Path,
) -> Fitted:
    rng, labels_of = fitting.rng(member), fitting.study.labels_of
    with seeded(rng, runtime.device):
        classifier = fitting.untrained()
    train, val, seed = labels_of(fold.train), labels_of(fold.val), int(rng.integers(2**62))
    checkpoint = Checkpoint(folder)
    bags = {name: [slides[s] for s in fitting.study.slides_of[name]] for name in train | val}
    worker, balanced = runtime.worker, fitting.recipe.balanced
    tuner = Tuner(classifier, encoder, tuning, bags, train, val, worker, checkpoint, seed, balanced)
    if not tuner.resume() and tuning.method.starts_warm:
        with progress("Warming the head", fitting.work_of(fold)) as advance:
            tuner.start_from(*fitting.fit_frozen(member, fold, advance), fitting.feed)
    try:
        return tuner.fit()
    except NotFiniteError as error:
        raise PgcidlError(
            f"{error.cause} The last good checkpoint is kept in {folder}. Start again with another "
            "--out, and a lower --encoder-lr, --precision float32 or without that slide."
        ) from error


def _moments(slides: Mapping[str, Tiles], encoder: Encoder, runtime: Runtime, name: str) -> Values:
    tiles = slides[name]
    return moments(runtime.worker.encode(encoder, tiles[sampled_rows(len(tiles))]).cpu().numpy())


def warn_of_outcome(history: Mapping[str, list[Epoch]], warnings: Warnings) -> None:
    for name, epochs in history.items():
        where = f"In fold {name}" if len(history) > 1 else "In training,"
        if not _encoder_learnt(epochs):
            warnings.add(
                f"{where} no end-to-end epoch had a lower validation loss than the frozen start, "
                "so the frozen model was kept."
            )
        # A trained encoder can lower PG-CIDL's loss merely by making its vectors longer.
        growth = max(epoch.feature_norm for epoch in epochs) / (epochs[0].feature_norm or 1)
        if growth > _INFLATION:
            warnings.add(
                f"{where} the encoder's vectors grew {growth:.1f} times longer, so the training "
                "loss may have fallen for that reason alone. Go by the validation loss."
            )


def _encoder_learnt(history: Sequence[Epoch]) -> bool:
    return any(epoch.kept and epoch.end_to_end for epoch in history)


def _slides(cases: Sequence[Case]) -> dict[str, Tiles]:
    return {case.slide_id: case.tiled.tiles for case in usable(cases) if case.tiled}
