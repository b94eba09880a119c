"""Training each fold's model, and going on from the folds that are already done."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from pgcidl._console import Advance, log, progress
from pgcidl.dataset.splits import Fold
from pgcidl.evaluation.metrics import Values
from pgcidl.evaluation.profile import fit_profile, moments, sampled_rows
from pgcidl.features.bags import BagFile
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Recipe
from pgcidl.reporting.layout import SLIDES_FOLDER
from pgcidl.training.feeds import Feed, feed_from
from pgcidl.training.history import Epoch
from pgcidl.training.loop import Trainer
from pgcidl.training.model_folder import ModelFolder, UnseenSlides
from pgcidl.training.steps import Fitted, labelled_logits, seeded
from pgcidl.workflows._run_folder import Run
from pgcidl.workflows._runtime import Runtime, succeeded
from pgcidl.workflows._study import Study


@dataclass(frozen=True)
class Fitting:
    """`files` has the frozen features. Members go to `model`, and their histories to `run`."""

    study: Study
    model: ModelFolder
    run: Run
    recipe: Recipe
    files: Mapping[str, BagFile]
    device: torch.device

    @property
    def feed(self) -> Feed:
        return feed_from(self.files, self.study.slides_of, self.device)

    def fit_frozen_folds(self, runtime: Runtime) -> None:
        known: dict[str, Values] = {}

        def moments_of(slide_id: str) -> Values:
            if slide_id not in known:
                features = self.files[slide_id].read().features
                known[slide_id] = moments(features[sampled_rows(len(features))])
            return known[slide_id]

        def fit(fitting: Fitting, _: Runtime, member: int, advance: Advance) -> list[Epoch]:
            fold = self.study.folds[member]
            fitted = fitting.fit_frozen(member, fold, advance)[1]
            return fitting.store(member, fold, fitted, self.files, moments_of)

        self.fit_folds(fit, runtime, self.work_of)

    def fit_folds(
        self,
        fit: Callable[["Fitting", Runtime, int, Advance], list[Epoch]],
        runtime: Runtime,
        work_of: Callable[[Fold], int],
    ) -> None:
        """`fit` stores one member and returns its history. It may run on another machine."""
        pending = self.pending()

        def job(runtime: Runtime, member: int, advance: Advance) -> list[Epoch]:
            return fit(replace(self, device=runtime.device), runtime, member, advance)

        with progress("Training", sum(map(work_of, pending.values()))) as advance:
            histories = runtime.each(job, list(pending), advance, lambda m: work_of(pending[m]))
            for fold, history in zip(pending.values(), histories, strict=True):
                self.run.history[fold.name] = succeeded(history)
                self.run.save(self.model.path.parent)
        self.model.save_card()

    def pending(self) -> dict[int, Fold]:
        """The folds that have no model yet, by member."""
        run, folds = self.run, self.study.folds
        if run.splits != folds:  # a slide failed in one attempt and not in the other
            shutil.rmtree(self.model.path.parent / SLIDES_FOLDER, ignore_errors=True)
            run.splits, run.history = folds, {}
        pending = {
            member: fold
            for member, fold in enumerate(folds)
            if fold.name not in run.history or not self.model.has_member(member)
        }
        if done := len(folds) - len(pending):
            log.info(f"Resuming: {done} of {len(folds)} models are already trained.")
        return pending

    def rng(self, member: int) -> np.random.Generator:
        return np.random.default_rng([self.run.settings["seed"], member])

    def work_of(self, fold: Fold) -> int:
        """What `fit_frozen` advances by."""
        bags = (self.study.labels_of(slides) for slides in (fold.train, _refit_slides(fold)))
        return self.recipe.epochs * sum(map(len, bags))

    def fit_frozen(self, member: int, fold: Fold, advance: Advance) -> tuple[Classifier, Fitted]:
        """The classifier that was validated, and the final one."""
        rng, labels_of = self.rng(member), self.study.labels_of
        with seeded(rng, self.device):
            validated = final = self.untrained()
            train, val = labels_of(fold.train), labels_of(fold.val)
            trainer = Trainer(validated, self.feed, self.recipe, train, val, rng, advance)
            history = trainer.fit()
            validation = labelled_logits(validated, self.feed, val)
            if everything := labels_of(_refit_slides(fold)):
                final = self.untrained()
                trainer.refit(final, everything, history)
        return validated, Fitted(final, history, validation)

    def untrained(self) -> Classifier:
        return self.model.card.untrained_classifier().to(self.device)

    def out_of_fold(self, fold: Fold) -> list[str]:
        """Only a cross-validation's held-out slides have labels here; a test split has none."""
        return [s for s in fold.test if s in self.study.labels and len(self.study.folds) > 1]

    def store(
        self,
        member: int,
        fold: Fold,
        fitted: Fitted,
        files: Mapping[str, BagFile],
        moments_of: Callable[[str], Values],
    ) -> list[Epoch]:
        """`files` and `moments_of` are as this member's encoder sees the slides."""
        study, feed = self.study, feed_from(files, self.study.slides_of, self.device)
        out_of_fold = labelled_logits(
            fitted.classifier, feed, study.labels_of(self.out_of_fold(fold))
        )
        labels = list(study.labels_of(fold.train + fold.val).values())
        counts = np.bincount(labels, minlength=len(study.classes)).clip(1)
        frequencies = (counts / counts.sum()).tolist() if self.recipe.balanced else None
        unseen = UnseenSlides(fitted.validation, out_of_fold or fitted.validation, frequencies)
        profile = fit_profile(*([*map(moments_of, side)] for side in (fold.train, fold.val)))
        self.model.save_profile(member, profile)
        self.model.save_member(member, fitted.classifier, unseen)
        return fitted.history


def _refit_slides(fold: Fold) -> list[str]:
    """Borrowed validation slides are given back."""
    return [*fold.train, *fold.val] if fold.val_is_borrowed else []
