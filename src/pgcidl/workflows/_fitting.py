"""Training each fold's model, and going on from the folds that are already done."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from pgcidl._console import Warnings, log, progress
from pgcidl.cohort.splits import Fold
from pgcidl.encoders.encoder import Encoder
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Recipe
from pgcidl.training.feeds import EndToEndFeed, Feed, FrozenFeed
from pgcidl.training.history import Epoch
from pgcidl.training.loop import Trainer
from pgcidl.training.model_folder import ModelCard, ModelFolder, UnseenSlides
from pgcidl.training.two_pass import seeded
from pgcidl.workflows._cases import Case
from pgcidl.workflows._run_folder import Run
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._study import Study

_INFLATION = 2


def feed_maker(
    cases: Sequence[Case], files: Mapping[str, Path], to_train: Encoder | None, runtime: Runtime
) -> Callable[[], Feed]:
    """End to end, each fold starts from its own copy of the pretrained encoder."""
    if to_train is None:
        return lambda: FrozenFeed(files, runtime.device)
    slides = {case.slide_id: case.tiled for case in cases if case.tiled}
    return lambda: EndToEndFeed(slides, copy.deepcopy(to_train), runtime.workers)


def fit_folds(
    study: Study,
    model: ModelFolder,
    recipe: Recipe,
    new_feed: Callable[[], Feed],
    run: Run,
    runtime: Runtime,
) -> None:
    """Store a member of `model` for each fold, and its history in `run`."""
    if run.splits != study.folds:  # a slide failed in one attempt and not in the other
        run.splits, run.history = study.folds, {}
    pending = [
        (member, fold)
        for member, fold in enumerate(study.folds)
        if fold.name not in run.history or not model.has_member(member)
    ]
    if done := len(study.folds) - len(pending):
        log.info(f"Resuming: {done} of {len(study.folds)} models are already trained.")
    slides = sum(len(f.train) + len(_refit_slides(f, model.card)) for _, f in pending)
    with progress("Training", recipe.epochs * slides) as advance:
        for member, fold in pending:
            rng = np.random.default_rng([run.settings["seed"], member])
            with seeded(int(rng.integers(2**62)), runtime.device):
                classifier, feed = model.card.untrained_classifier().to(runtime.device), new_feed()
                train, val = study.labels_of(fold.train), study.labels_of(fold.val)
                trainer = Trainer(classifier, feed, recipe, train, val, rng, advance)
                history = trainer.fit()
                validation = _labelled_logits(classifier, feed, val)
                if everything := study.labels_of(_refit_slides(fold, model.card)):
                    classifier = model.card.untrained_classifier().to(runtime.device)
                    trainer.refit(classifier, everything, history)
            # Only a cross-validation's held-out slides have labels here; a test split has none.
            held_out = [s for s in fold.test if s in study.labels and len(study.folds) > 1]
            out_of_fold = _labelled_logits(classifier, feed, study.labels_of(held_out))
            unseen = UnseenSlides(validation, out_of_fold or validation)
            model.save_member(member, classifier, feed.encoder, unseen)
            run.history[fold.name] = history
            run.save(model.path.parent)
    model.save_card()


@torch.no_grad()
def _labelled_logits(
    classifier: Classifier, feed: Feed, labels: Mapping[str, int]
) -> list[LabelledLogits]:
    return [LabelledLogits(classifier(feed.bag(s)).logits.tolist(), y) for s, y in labels.items()]


def _refit_slides(fold: Fold, card: ModelCard) -> list[str]:
    """Borrowed validation slides are given back, unless that would double an end-to-end run."""
    return fold.train + fold.val if fold.val_is_borrowed and not card.end_to_end else []


def warn_of_inflation(history: Mapping[str, list[Epoch]], warnings: Warnings) -> None:
    """A trained encoder can lower PG-CIDL's loss merely by making its vectors longer."""
    for name, epochs in history.items():
        growth = max(epoch.feature_norm for epoch in epochs) / (epochs[0].feature_norm or 1)
        if growth > _INFLATION:
            warnings.add(
                f"In fold {name} the encoder's vectors grew {growth:.1f} times longer, so the "
                "training loss may have fallen for that reason alone. Go by the validation loss."
            )
