"""Training and storing the model of each fold of one run."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pgcidl._console import Advance, log, progress
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.folds import Fold
from pgcidl.dataset.splits import Splits
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.evaluation.metrics import Values
from pgcidl.evaluation.profile import fit_profile
from pgcidl.features.bags import BagFile
from pgcidl.features.loading import BagLoader, BagReader, bag_loader, one_by_one
from pgcidl.models.bag import Bag, Outline
from pgcidl.models.classifier import Classifier
from pgcidl.models.covariates import Cells, CovariateModel
from pgcidl.models.summary import BagSummary
from pgcidl.runs.folder import Run
from pgcidl.runs.history import Epoch
from pgcidl.runs.layout import SLIDES_FOLDER
from pgcidl.runs.model import HeldOutLogits, ModelFolder
from pgcidl.training import steps
from pgcidl.training.head import HeadTrainer
from pgcidl.training.run import TrainRun
from pgcidl.training.steps import FoldResult, labelled_logits, seeded


@dataclass(frozen=True)
class FoldRunner:
    """Trains each fold of `training` on frozen features, and stores it in `model`."""

    training: TrainRun
    model: ModelFolder
    outlines: Mapping[str, Outline] = field(default_factory=dict)  # by bag
    _summaries: dict[str, BagSummary] = field(default_factory=dict)  # which the folds share

    def pending(self, run: Run) -> list[int]:
        """The folds that have no model yet."""
        folds = self.training.splits.folds
        if run.splits != folds:  # a slide failed in one attempt and not in the other
            shutil.rmtree(run.folder / SLIDES_FOLDER, ignore_errors=True)
            run.splits = folds
            run.history = {}
        pending = [
            fold_index
            for fold_index, fold in enumerate(folds)
            if fold.name not in run.history or not self.model.has_fold(fold_index)
        ]
        if 0 < len(pending) < len(folds):
            trained = len(folds) - len(pending)
            log.info(f"Resuming: {trained} of {len(folds)} models are already trained.")
        return pending

    def fit(
        self, runtime: Runtime, fold_index: int, advance: Advance, shared: BagReader | None = None
    ) -> list[Epoch]:
        """Train and store one fold, and return its history. It may run on another machine.

        With `shared`, it makes its passes over the bags in step with other folds.
        """
        self.read_bags(runtime)
        if self._fits_once(self.training.splits.folds[fold_index]):
            result = self._fit_once(fold_index, runtime, advance, shared)
        else:
            _, result = self.fit_head(fold_index, runtime, advance, shared)
        files = self.training.cohort.features
        read = shared or one_by_one(self.loader(files, runtime))
        return self.store(
            fold_index,
            result,
            lambda _: read,
            lambda s: files[s].statistics(runtime.memory).moments,
        )

    def processes(self, runtime: Runtime) -> int:
        """How many folds train side by side."""
        largest = self.training.cohort.largest_bag(self.training.settings.level)
        return runtime.processes_for(len(self.training.splits.folds), largest)

    def read_bags(self, runtime: Runtime) -> None:
        """Gather the statistics of each bag that trains any fold. Feature files have theirs."""
        splits = self.training.splits
        files = self.training.cohort.features
        slides = [slide_id for fold in splits.folds for slide_id in fold.train + fold.val]
        names = [name for name in splits.truths_of(slides) if name not in self._summaries]
        with progress("Reading features", len(names)) as advance:
            for name in names:
                found = (
                    files[slide].statistics(runtime.memory) for slide in splits.slides_of[name]
                )
                self._summaries[name] = BagSummary.joined([slide.summary for slide in found])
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
        self, fold_index: int, runtime: Runtime, advance: Advance, shared: BagReader | None = None
    ) -> tuple[Classifier, FoldResult]:
        """Return the classifier that was validated, and the result with the final one."""
        fold = self.training.splits.folds[fold_index]
        rng = self.rng(fold_index)
        with seeded(rng, runtime.device):
            trainer = self._trainer(fold, fold.train, fold.val, rng, runtime, advance, shared)
            history = trainer.fit()
            final = trainer.classifier
            validation = labelled_logits(final, trainer.read, trainer.val)
            if fold.val_is_borrowed and self.training.cross_validates:
                whole = self._fit_once(fold_index, runtime, advance, shared)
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

    def _fit_once(
        self, fold_index: int, runtime: Runtime, advance: Advance, shared: BagReader | None
    ) -> FoldResult:
        """Fit to the training and validation slides together, and validate by inner folds."""
        fold = self.training.splits.folds[fold_index]
        rng = self.rng(fold_index)
        with seeded(rng, runtime.device):
            trainer = self._trainer(fold, fold.train + fold.val, (), rng, runtime, advance, shared)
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
        shared: BagReader | None,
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
            shared=shared,
        )

    def rng(self, fold_index: int) -> np.random.Generator:
        return np.random.default_rng([self.training.settings.seed, fold_index])

    def loader(self, files: Mapping[str, BagFile], runtime: Runtime) -> BagLoader:
        load = bag_loader(files, self.training.splits.slides_of, runtime)
        return lambda name: self.described(name, load(name))

    def described(self, name: str, bag: Bag) -> Bag:
        """The bag with what this run knows of it."""
        origin = self.training.splits.origins[name]
        return replace(bag, origin=origin, outline=self.outlines.get(name))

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
        reader: Callable[[Sequence[str]], BagReader],
        moments_of: Callable[[str], Values],
    ) -> list[Epoch]:
        """Save a fold. `reader` and `moments_of` give slides as this fold's encoder sees them."""
        splits, target = self.training.splits, self.training.splits.target
        fold = splits.folds[fold_index]
        for_loss, learnt = splits.for_loss(fold), fold.train + fold.val

        def logits_of_learnt() -> list[list[float]]:
            found = labelled_logits(result.classifier, reader(learnt), for_loss.truths_of(learnt))
            return [bag.logits for bag in found]

        truths = [*splits.truths_of(learnt).values()]
        held_out = result.inner or result.validation
        tested, limit = self._tested_and_score_limit(fold, result, reader)
        logits = HeldOutLogits(
            held_out,
            tested or held_out,
            target.frequencies(truths) if self.training.settings.class_weighting else None,
            target.remembered(truths, logits_of_learnt),
            limit,
        )
        if columns := self.model.card.columns.get("covariates"):
            fitted = self._covariates(columns, fold, for_loss, result.validation)
            self.model.save_covariates(fold_index, fitted)
        profile = fit_profile(*([*map(moments_of, side)] for side in (fold.train, fold.val)))
        self.model.save_fold(fold_index, result.classifier, logits, profile)
        return result.history

    def _tested_and_score_limit(
        self, fold: Fold, result: FoldResult, reader: Callable[[Sequence[str]], BagReader]
    ) -> tuple[list[LabelledLogits], float]:
        """The held-out slides' logits, and the colour scale's end by other slides, in one pass."""
        splits = self.training.splits.for_loss(fold)
        tested = splits.truths_of(self.out_of_fold(fold))
        for_scale = () if result.score_limit else steps.for_score_limit(fold.val or fold.train)
        names = sorted(tested | splits.truths_of(for_scale))
        read = reader([slide for name in names for slide in splits.slides_of[name]])
        tops = []

        def tested_bags(_: Sequence[str]) -> Iterator[Bag]:
            for name, bag in zip(names, read(names), strict=True):
                if name in tested:
                    yield bag
                else:
                    tops.append(steps.top_score(result.classifier, bag))

        logits = labelled_logits(result.classifier, tested_bags, tested)
        return logits, result.score_limit or steps.score_limit(tops)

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
