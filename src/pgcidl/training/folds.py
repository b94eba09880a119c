"""Training and storing the model of each fold of one run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pgcidl._console import Advance
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.folds import Fold
from pgcidl.dataset.splits import Splits
from pgcidl.evaluation.calibration import CalibrationSource, LabelledLogits
from pgcidl.evaluation.intervals import Values
from pgcidl.evaluation.profile import fit_profile
from pgcidl.features.bags import BagFile
from pgcidl.features.loading import BagLoader, BagReader, bag_loader, one_by_one
from pgcidl.models.bag import Bag, Outline
from pgcidl.models.classifier import Classifier
from pgcidl.models.covariates import Cells, CovariateModel
from pgcidl.models.training_set import BagSummary, folds_by_site, keeps_sites_whole, shrunk_shares
from pgcidl.runs.model import HeldOutLogits, ModelFolder
from pgcidl.runs.run import Epoch
from pgcidl.training import steps
from pgcidl.training.head import HeadTrainer
from pgcidl.training.run import TrainRun
from pgcidl.training.steps import FoldResult, labelled_logits, seeded

_Reader = Callable[[Sequence[str]], BagReader]  # for the bags of some slides


@dataclass(frozen=True)
class FoldRunner:
    """Trains each fold of `training` on frozen features, and stores it in `model`."""

    training: TrainRun
    model: ModelFolder
    outlines: Mapping[str, Outline] = field(default_factory=dict)  # by bag
    _summaries: dict[str, BagSummary] = field(default_factory=dict)  # which the folds share
    wants_map = True

    def fit(
        self, runtime: Runtime, fold_index: int, advance: Advance, shared: BagReader | None = None
    ) -> list[Epoch]:
        """Train and store one fold, and return its history. It may run on another machine.

        With `shared`, it makes its passes over the bags in step with other folds.
        """
        self.read_bags(runtime)
        _, result = self.fit_head(fold_index, runtime, advance, shared)
        files = self.training.cohort.features
        read = shared or one_by_one(self.loader(files, runtime))
        return self.store(
            fold_index,
            result,
            lambda _: read,
            lambda s: files[s].statistics(runtime.memory).moments,
        )

    def read_bags(self, runtime: Runtime) -> None:
        """Gather the statistics of each bag that trains any fold. Feature files have theirs."""
        splits = self.training.splits
        files = self.training.cohort.features
        slides = [slide_id for fold in splits.folds for slide_id in fold.train + fold.val]
        names = [name for name in splits.truths_of(slides) if name not in self._summaries]
        for name in names:
            found = [files[slide].statistics(runtime.memory) for slide in splits.slides_of[name]]
            self._summaries[name] = BagSummary.joined([slide.summary for slide in found])

    def work(self, fold: Fold, runtime: Runtime) -> int:
        """How far `fit` advances the progress bar."""
        recipe = self.training.recipe
        passes = [] if self._fits_once(fold) else [fold.train]
        if self._fits_once(fold) or fold.val_is_borrowed:
            passes.append(fold.train + fold.val)
        bags = sum(len(self.training.splits.truths_of(slides)) for slides in passes)
        return bags * (recipe.epochs if recipe else 1)

    def fit_head(
        self, fold_index: int, runtime: Runtime, advance: Advance, shared: BagReader | None = None
    ) -> tuple[Classifier, FoldResult]:
        """Return the classifier that was validated, and the result with the final one.

        The final one also learns from the validation slides, unless the table chose those.
        """
        fold = self.training.splits.folds[fold_index]
        splits = self.training.splits.for_loss(fold)
        everything = splits.truths_of(fold.train + fold.val)
        val = splits.truths_of(fold.val)
        fits_once = self._fits_once(fold)
        rng = self.rng(fold_index)
        with seeded(rng, runtime.device):
            first = HeadTrainer(
                self.model.card.untrained_classifier().to(runtime.device),
                self.loader(self.training.cohort.features, runtime),
                splits.target,
                self.training.recipe,
                everything if fits_once else splits.truths_of(fold.train),
                {} if fits_once else val,
                rng,
                advance,
                self._summaries,
                balanced=self.training.settings.target.class_weighting,
                shared=shared,
                wants_map=self.wants_map,
            )
            history = first.fit()
            final = first
            if fold.val_is_borrowed and not fits_once:
                untrained = self.model.card.untrained_classifier().to(runtime.device)
                final = first.refit(untrained, everything)
        validation = [first.inner[bag] for bag in val] if fits_once else first.validation
        inner = None if final.val else [final.inner[bag] for bag in sorted(final.inner)]
        return first.classifier, FoldResult(final.classifier, history, validation, inner)

    def _fits_once(self, fold: Fold) -> bool:
        """A model that cross-validates itself need not borrow training slides to validate on."""
        is_given = bool(fold.val) and not fold.val_is_borrowed
        return self.training.cross_validates and not is_given

    def rng(self, fold_index: int) -> np.random.Generator:
        return np.random.default_rng([self.training.settings.split.seed, fold_index])

    def loader(self, files: Mapping[str, BagFile], runtime: Runtime) -> BagLoader:
        load = bag_loader(files, self.training.splits.slides_of, runtime)
        return lambda name: self.described(name, load(name))

    def described(self, name: str, bag: Bag) -> Bag:
        """The bag with what this run knows of it."""
        origin = self.training.splits.origins[name]
        return replace(bag, origin=origin, outline=self.outlines.get(name))

    def held_out(self, fold_index: int, result: FoldResult, reader: _Reader) -> HeldOutLogits:
        """What calibrates a fold, from its training and validation slides alone."""
        splits = self.training.splits
        fold = splits.folds[fold_index]
        for_loss = splits.for_loss(fold)
        learnt = fold.train + fold.val

        def logits_of_learnt() -> list[list[float]]:
            found = labelled_logits(result.classifier, reader(learnt), for_loss.truths_of(learnt))
            return [bag.logits for bag in found]

        truths = [*splits.truths_of(learnt).values()]
        frequencies = None
        if self.training.settings.target.class_weighting:
            counts = len(truths) * np.array(splits.target.objective.frequencies(truths))
            frequencies = shrunk_shares(counts).tolist()
        source = _source(splits, fold, result)
        return HeldOutLogits(
            validation=result.inner or result.validation,
            out_of_fold=_not_held_out_earlier(splits, fold_index, result),
            frequencies=frequencies,
            training=splits.target.objective.training_logits(truths, logits_of_learnt),
            score_limit=None,
            validation_source=source,
            out_of_fold_source=source,
        )

    def store(
        self,
        fold_index: int,
        result: FoldResult,
        reader: _Reader,
        moments_of: Callable[[str], Values],
    ) -> list[Epoch]:
        """Save a fold. `reader` and `moments_of` give slides as this fold's encoder sees them."""
        splits = self.training.splits
        fold = splits.folds[fold_index]
        test = _calibrating_test_slides(splits, fold, _source(splits, fold, result))
        tested, limit = self._tested_and_score_limit(fold, test, result, reader)
        logits = replace(self.held_out(fold_index, result, reader), score_limit=limit)
        if tested:
            are_new = _has_new_sites(splits, test, fold.train + fold.val)
            source = CalibrationSource("test slides", are_new)
            logits = replace(logits, out_of_fold=tested, out_of_fold_source=source)
        if columns := self.model.card.columns.get("covariates"):
            fitted = self._covariates(columns, fold, splits.for_loss(fold), result.validation)
            self.model.save_covariates(fold_index, fitted)
        shaping, limiting = _for_profile(splits, fold)
        profile = fit_profile([*map(moments_of, shaping)], [*map(moments_of, limiting)])
        self.model.save_fold(fold_index, result.classifier, logits, profile)
        return result.history

    def _tested_and_score_limit(
        self, fold: Fold, test: Sequence[str], result: FoldResult, reader: _Reader
    ) -> tuple[list[LabelledLogits], float]:
        """The `test` slides' logits, and the colour scale's end by other slides, in one pass."""
        splits = self.training.splits.for_loss(fold)
        tested = splits.truths_of(test)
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
        self, columns: Sequence[str], fold: Fold, splits: Splits, validation: list[LabelledLogits]
    ) -> CovariateModel:
        task = splits.target.objective.task(0)
        slides = self.training.cohort.by_id

        def cells(bag: str) -> Cells:
            return [[*map(slides[name].row.cell, columns)] for name in splits.slides_of[bag]]

        learnt = splits.truths_of(fold.train + fold.val)
        val = splits.truths_of(fold.val)
        model = CovariateModel.fit([*map(cells, learnt)], [*learnt.values()], task)
        logits = np.array([bag.logits for bag in validation])
        return (
            model.with_slides([*map(cells, val)], logits, [*val.values()], task) if val else model
        )


def _source(splits: Splits, fold: Fold, result: FoldResult) -> CalibrationSource | None:
    """Where the logits that calibrate a fold came from."""
    if result.inner:
        truths = splits.truths_of(fold.train + fold.val)
        origins = [splits.origins[bag] for bag in sorted(truths)]
        classes = [0 if splits.target.is_number else truths[bag] for bag in sorted(truths)]
        folds = folds_by_site(origins, classes) or []
        return CalibrationSource("inner folds", bool(folds) and keeps_sites_whole(origins, folds))
    if result.validation:
        return CalibrationSource("validation slides", _has_new_sites(splits, fold.val, fold.train))
    return None


def _has_new_sites(splits: Splits, held_out: Sequence[str], learnt: Sequence[str]) -> bool:
    origins = [splits.origins[splits.bag_of[slide]] for slide in (*held_out, *learnt)]
    return keeps_sites_whole(origins, [0] * len(held_out) + [1] * len(learnt))


def _tests_each_slide_once(folds: Sequence[Fold]) -> bool:
    tested = [slide for fold in folds for slide in fold.test]
    return len(folds) > 1 and len(set(tested)) == len(tested)


def _calibrating_test_slides(
    splits: Splits, fold: Fold, source: CalibrationSource | None
) -> list[str]:
    """The fold's test slides of a cross-validation, if they are to calibrate all folds together.

    They are not if the fold knows their hospitals, while its own `source` has new ones. Nor are
    they where folds test a slide together, or test labels would calibrate that.
    """
    are_new = _has_new_sites(splits, fold.test, fold.train + fold.val)
    if source and source.has_new_sites and not are_new:
        return []
    is_once = _tests_each_slide_once(splits.folds)
    return [slide for slide in fold.test if is_once and slide in splits.truths]


def _not_held_out_earlier(
    splits: Splits, fold_index: int, result: FoldResult
) -> list[LabelledLogits]:
    """The fold's calibration slides, without those that a cross-validation would count twice."""
    held_out = result.inner or result.validation
    if not _tests_each_slide_once(splits.folds):
        return held_out

    def bags(fold: Fold) -> list[str]:
        if result.inner:
            return sorted(splits.truths_of(fold.train + fold.val))
        return list(splits.truths_of(fold.val))

    counted = {bag for earlier in splits.folds[:fold_index] for bag in bags(earlier)}
    named = zip(bags(splits.folds[fold_index]), held_out, strict=True)
    return [logits for bag, logits in named if bag not in counted]


def _for_profile(splits: Splits, fold: Fold) -> tuple[Sequence[str], Sequence[str]]:
    """The slides that shape the profile, and those that set how far from it is unusual.

    Borrowed hospitals must not set that, or no hospital that differs as much would be flagged.
    """
    if not (fold.val_is_borrowed and _has_new_sites(splits, fold.val, fold.train)):
        return fold.train, fold.val
    learnt = sorted(fold.train + fold.val)
    some = learnt[:: len(learnt) // len(fold.val)]
    return sorted(set(learnt) - set(some)), some
