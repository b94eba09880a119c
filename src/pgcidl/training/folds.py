"""Training and storing each fold's model, and resuming after the folds that are already done."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from pgcidl._console import Advance, log, progress
from pgcidl.compute.hardware import reuse_freed_memory
from pgcidl.compute.runtime import Runtime, succeeded
from pgcidl.dataset.folds import Fold
from pgcidl.dataset.splits import Splits
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.evaluation.metrics import Values
from pgcidl.evaluation.profile import fit_profile, moments, sampled_rows
from pgcidl.features.bags import BagFile
from pgcidl.features.loading import BagLoader, bag_loader, on_device
from pgcidl.models.bag import Bag, Outline
from pgcidl.models.classifier import BagSummary, Classifier
from pgcidl.models.covariates import Cells, CovariateModel
from pgcidl.runs.folder import Run
from pgcidl.runs.history import Epoch
from pgcidl.runs.layout import SLIDES_FOLDER
from pgcidl.runs.model import HeldOutLogits, ModelFolder
from pgcidl.training.head import HeadTrainer
from pgcidl.training.run import TrainRun
from pgcidl.training.steps import FoldResult, for_score_limit, labelled_logits, score_limit, seeded


@dataclass(frozen=True)
class FoldRunner:
    """Trains each fold of `training` on frozen features, and stores it in `model`."""

    training: TrainRun
    model: ModelFolder
    outlines: Mapping[str, Outline] = field(default_factory=dict)  # by bag
    # What the folds have in common, by slide and by bag.
    _moments: dict[str, Values] = field(default_factory=dict)
    _summaries: dict[str, BagSummary] = field(default_factory=dict)

    def fit_all(self, run: Run, runtime: Runtime) -> None:
        """Train the folds that have no model yet, and save `run` after each."""
        folds = self.training.splits.folds
        if run.splits != folds:  # a slide failed in one attempt and not in the other
            shutil.rmtree(run.folder / SLIDES_FOLDER, ignore_errors=True)
            run.splits, run.history = folds, {}
        pending = [
            fold_index
            for fold_index, fold in enumerate(folds)
            if fold.name not in run.history or not self.model.has_fold(fold_index)
        ]
        if trained := len(folds) - len(pending):
            log.info(f"Resuming: {trained} of {len(folds)} models are already trained.")
        work = {fold_index: self.work(folds[fold_index], runtime) for fold_index in pending}
        if pending and not runtime.cluster:
            self.read_bags(runtime)  # before any fork, so that all share them
        processes = self.processes(runtime)
        with progress("Training", sum(work.values())) as advance:
            done = runtime.as_finished(self.fit, pending, advance, work.__getitem__, processes)
            with closing(done):
                for number, history in done:
                    known = run.history | {folds[pending[number]].name: succeeded(history)}
                    run.history = {f.name: known[f.name] for f in folds if f.name in known}
                    run.save()
        self.model.save_card()

    def fit(self, runtime: Runtime, fold_index: int, advance: Advance) -> list[Epoch]:
        """Train and store one fold, and return its history. It may run on another machine."""
        reuse_freed_memory()
        self.read_bags(runtime)
        result = self._fit_frozen(fold_index, runtime, advance)
        load = self.loader(self.training.cohort.features, runtime)
        return self.store(fold_index, result, lambda _: load, self._moments.__getitem__)

    def processes(self, runtime: Runtime) -> int:
        """How many folds train side by side."""
        largest = self.training.cohort.largest_bag(self.training.settings.level)
        return runtime.processes_for(len(self.training.splits.folds), largest)

    def read_bags(self, runtime: Runtime) -> None:
        """Read each bag that trains any fold: keep it if it fits, and take its statistics."""
        splits, files = self.training.splits, self.training.cohort.features
        slides = [slide_id for fold in splits.folds for slide_id in fold.train + fold.val]
        names = [name for name in splits.truths_of(slides) if name not in self._summaries]
        with progress("Reading features", len(names)) as advance:
            for name in names:
                arrays = {own: files[own].keep(runtime.memory) for own in splits.slides_of[name]}
                for slide_id, own in arrays.items():
                    self._moments[slide_id] = moments(own.features[sampled_rows(len(own.features))])
                self._summaries[name] = BagSummary.of(on_device([*arrays.values()], runtime.device))
                advance(1)

    def work(self, fold: Fold, runtime: Runtime) -> int:
        """How far `fit` advances the progress bar."""
        recipe = self.training.recipe
        passes = [fold.train, _refit_slides(fold)]
        if self._fits_once(fold):
            passes = [fold.train + fold.val]
        bags = sum(len(self.training.splits.truths_of(slides)) for slides in passes)
        return bags * (recipe.epochs if recipe else 1)

    def fit_head(
        self, fold_index: int, runtime: Runtime, advance: Advance
    ) -> tuple[Classifier, FoldResult]:
        """Return the classifier that was validated, and the result with the final one."""
        fold = self.training.splits.folds[fold_index]
        rng = self.rng(fold_index)
        with seeded(rng, runtime.device):
            trainer = self._trainer(fold, fold.train, fold.val, rng, runtime, advance)
            history = trainer.fit()
            final = trainer.classifier
            validation = labelled_logits(final, trainer.load, trainer.val)
            if fold.val_is_borrowed and self.training.cross_validates:
                whole = self._fit_once(fold_index, runtime, advance)
                return trainer.classifier, replace(whole, history=history, validation=validation)
            if fold.val_is_borrowed:
                final = self.model.card.untrained_classifier().to(runtime.device)
                everything = self.training.splits.for_loss(fold).truths_of(_refit_slides(fold))
                trainer.refit(final, everything)
        return trainer.classifier, FoldResult(final, history, validation)

    def _fits_once(self, fold: Fold) -> bool:
        """A model that cross-validates itself need not borrow training slides to validate on."""
        is_given = bool(fold.val) and not fold.val_is_borrowed
        return self.training.cross_validates and not is_given

    def _fit_frozen(self, fold_index: int, runtime: Runtime, advance: Advance) -> FoldResult:
        if self._fits_once(self.training.splits.folds[fold_index]):
            return self._fit_once(fold_index, runtime, advance)
        return self.fit_head(fold_index, runtime, advance)[1]

    def _fit_once(self, fold_index: int, runtime: Runtime, advance: Advance) -> FoldResult:
        """Fit to the training and validation slides together, and validate by inner folds."""
        fold = self.training.splits.folds[fold_index]
        rng = self.rng(fold_index)
        with seeded(rng, runtime.device):
            trainer = self._trainer(fold, fold.train + fold.val, (), rng, runtime, advance)
            history = trainer.fit()
        validation = [trainer.inner[bag] for bag in self.training.splits.truths_of(fold.val)]
        return FoldResult(trainer.classifier, history, validation, [*trainer.inner.values()])

    def _trainer(
        self,
        fold: Fold,
        train: Sequence[str],
        val: Sequence[str],
        rng: np.random.Generator,
        runtime: Runtime,
        advance: Advance,
    ) -> HeadTrainer:
        splits = self.training.splits.for_loss(fold)
        return HeadTrainer(
            self.model.card.untrained_classifier().to(runtime.device),
            self.loader(self.training.cohort.features, runtime),
            splits.target,
            self.training.recipe,
            splits.truths_of(train),
            splits.truths_of(val),
            rng,
            advance,
            self._summaries,
            balanced=self.training.settings.class_weighting,
        )

    def rng(self, fold_index: int) -> np.random.Generator:
        return np.random.default_rng([self.training.settings.seed, fold_index])

    def loader(self, files: Mapping[str, BagFile], runtime: Runtime) -> BagLoader:
        splits = self.training.splits
        load = bag_loader(files, splits.slides_of, runtime)
        return lambda name: replace(
            load(name), origin=splits.origins[name], outline=self.outlines.get(name)
        )

    def out_of_fold(self, fold: Fold) -> list[str]:
        """The held-out slides of a cross-validation, which calibrate all folds together.

        There are none where folds test a slide together, or test labels would calibrate that.
        """
        splits = self.training.splits
        tested = [name for other in splits.folds for name in other.test]
        is_once = len(splits.folds) > 1 and len(set(tested)) == len(tested)
        return [name for name in fold.test if is_once and name in splits.truths]

    def store(
        self,
        fold_index: int,
        result: FoldResult,
        load: Callable[[Sequence[str]], BagLoader],
        moments_of: Callable[[str], Values],
    ) -> list[Epoch]:
        """Save a fold. `load` and `moments_of` give slides as this fold's encoder sees them."""
        splits, target = self.training.splits, self.training.splits.target
        fold = splits.folds[fold_index]
        for_loss, learnt = splits.for_loss(fold), fold.train + fold.val

        def logits_of(slides: Sequence[str]) -> list[LabelledLogits]:
            return labelled_logits(result.classifier, load(slides), for_loss.truths_of(slides))

        truths = [*splits.truths_of(learnt).values()]
        held_out = result.inner or result.validation
        some = for_score_limit(fold.val or fold.train)
        logits = HeldOutLogits(
            held_out,
            logits_of(self.out_of_fold(fold)) or held_out,
            target.frequencies(truths) if self.training.settings.class_weighting else None,
            target.remembered(truths, lambda: [bag.logits for bag in logits_of(learnt)]),
            result.score_limit or score_limit(result.classifier, self._bags_of(some, load)),
        )
        if columns := self.model.card.columns.get("covariates"):
            fitted = self._covariates(columns, fold, for_loss, result.validation)
            self.model.save_covariates(fold_index, fitted)
        profile = fit_profile(*([*map(moments_of, side)] for side in (fold.train, fold.val)))
        self.model.save_fold(fold_index, result.classifier, logits, profile)
        return result.history

    def _bags_of(
        self, slides: Sequence[str], load: Callable[[Sequence[str]], BagLoader]
    ) -> Iterable[Bag]:
        splits = self.training.splits
        names = splits.truths_of(slides)
        return map(load([slide for name in names for slide in splits.slides_of[name]]), names)

    def _covariates(
        self,
        columns: Sequence[str],
        fold: Fold,
        splits: Splits,
        validation: Sequence[LabelledLogits],
    ) -> CovariateModel:
        task, slides = splits.target.task(0), self.training.cohort.by_id

        def cells(bags: Iterable[str]) -> list[Cells]:
            rows = ([slides[name].row for name in splits.slides_of[bag]] for bag in bags)
            return [[[*map(row.cell, columns)] for row in own] for own in rows]

        learnt, val = splits.truths_of(fold.train + fold.val), splits.truths_of(fold.val)
        model = CovariateModel.fit(cells(learnt), [*learnt.values()], task)
        logits = np.array([bag.logits for bag in validation])
        return model.with_slides(cells(val), logits, [*val.values()], task) if val else model


def _refit_slides(fold: Fold) -> Sequence[str]:
    """Refit on the training and validation slides together, unless the table chose the latter."""
    return fold.train + fold.val if fold.val_is_borrowed else ()
