"""Fitting a run's model again, for its test slides' answers alone: repeats and a learning curve."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from pgcidl import formats
from pgcidl._console import Advance, log, progress, silence
from pgcidl._errors import PgcidlError
from pgcidl._notices import Notices
from pgcidl.compute.executors import succeeded
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.folds import Fold
from pgcidl.dataset.splits import split
from pgcidl.evaluation.intervals import Values
from pgcidl.evaluation.stability import Repeat, Subset
from pgcidl.features.loading import BagReader, one_by_one
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier, Ensemble
from pgcidl.results.answers import Answer
from pgcidl.runs.refits import read_answers, unfinished_folder, write_answers
from pgcidl.runs.run import Epoch
from pgcidl.settings import TrainSettings
from pgcidl.training.fit import FoldJob, fit_in_step
from pgcidl.training.folds import FoldRunner
from pgcidl.training.run import TrainRun

_SHARES = 1 / 2, 1 / 4, 1 / 8  # of a fold's patients; a step of less than a doubling shows little
_MOST_OF_NEXT_POINT = 0.75
_FEWEST_PATIENTS = 4
_SEEDS = 2**32
_SUBSET_STREAM = 1  # keeps the subsets' random numbers apart from those of the folds' fits


def check_refit_options(settings: TrainSettings) -> None:
    if not (option := _given_option(settings)):
        return
    if settings.fit.end_to_end:
        raise PgcidlError(
            f"{option} would train the encoder again for each of its fits, which takes too long. "
            "Use it on a run without --end-to-end, or make each run yourself with another --seed."
        )
    if settings.dry_run:
        log.info(f"The estimates are for the run alone. {option} adds more fits.")


def check_refit_splits(training: TrainRun) -> None:
    settings = training.settings
    folds = training.splits.folds
    option = _given_option(settings)
    if option and not any(fold.test for fold in folds):
        raise PgcidlError(f"{option} needs test slides. Add some to the split, or leave it out.")
    is_given = settings.split.splits or any(slide.row.split for slide in training.cohort.slides)
    if settings.repeats > 1 and len(folds) == 1 and not is_given:
        raise PgcidlError(
            "--repeats needs a cross-validation: with --folds 1, each repeat would score other "
            "slides. Give --folds 2 or more."
        )


def _given_option(settings: TrainSettings) -> str:
    if settings.repeats > 1:
        return "--repeats"
    return "--learning-curve" if settings.learning_curve else ""


def plan_repeats(training: TrainRun) -> dict[Repeat, TrainRun]:
    """The run itself, and then each repeat as a separate run with the next seed would be."""
    first_seed = training.settings.split.seed
    settings = training.settings
    cohort = training.cohort
    if _may_deal_again(training):
        settings = settings.changed(folds=len(training.splits.folds))
        rows = (replace(slide.row, fold="", split="", sides=()) for slide in cohort.slides)
        cohort = cohort.with_rows(rows)
    planned = {Repeat(1, first_seed, is_new_split=True): training}
    seen = [_test_sets(training.splits.folds)]
    for number in range(2, settings.repeats + 1):
        seed = (first_seed + number - 1) % _SEEDS
        reseeded = settings.changed(seed=seed)
        try:
            with silence():
                splits = split(cohort, reseeded, Notices(shown=False))
        except PgcidlError as error:
            raise PgcidlError(
                f"The run is finished, but its repeat with seed {seed} cannot be made. {error}"
            ) from error
        tested = _test_sets(splits.folds)
        repeat = Repeat(number, seed, is_new_split=tested not in seen)
        planned[repeat] = replace(training, settings=reseeded, cohort=cohort, splits=splits)
        seen.append(tested)
    return planned


def _may_deal_again(training: TrainRun) -> bool:
    """Whether the folds are a plain cross-validation, of which another would be as good."""
    splits = training.splits
    if training.settings.split.split_by == "leave-one-site-out":
        return False
    if any(fold.val and not fold.val_is_borrowed for fold in splits.folds):
        return False
    tested = sorted(slide_id for fold in splits.folds for slide_id in fold.test)
    return tested == sorted(splits.bag_of.keys() - set(splits.corrected))


def _test_sets(folds: Iterable[Fold]) -> set[frozenset[str]]:
    return {frozenset(fold.test) for fold in folds}


def plan_subsets(training: TrainRun) -> dict[Subset, TrainRun]:
    """The learning curve's points, from the smallest to the run itself."""
    whole = training.splits.folds
    points = [(fmean(_patient_counts(training, whole)), training)]
    for share in _SHARES:
        folds = tuple(_with_share(training, index, share) for index in range(len(whole)))
        counts = _patient_counts(training, folds)
        if min(counts) >= _FEWEST_PATIENTS and fmean(counts) <= _MOST_OF_NEXT_POINT * points[-1][0]:
            smaller = replace(training, splits=replace(training.splits, folds=folds))
            points.append((fmean(counts), smaller))
    return {Subset(round(patients)): run for patients, run in reversed(points)}


def _patient_counts(training: TrainRun, folds: Sequence[Fold]) -> list[int]:
    """How many patients train each fold. A table's own validation slides do not."""
    slides = training.cohort.by_id
    learnt = [fold.train + fold.val if fold.val_is_borrowed else fold.train for fold in folds]
    return [len({slides[name].row.patient for name in names}) for names in learnt]


def _with_share(training: TrainRun, fold_index: int, share: float) -> Fold:
    """The fold with a share of its training patients. Those of a smaller share are among them."""
    fold = training.splits.folds[fold_index]
    rng = np.random.default_rng([training.settings.split.seed, fold_index, _SUBSET_STREAM])
    train = _some_patients(training, fold.train, share, rng)
    val = _some_patients(training, fold.val, share, rng) if fold.val_is_borrowed else fold.val
    return replace(fold, train=train, val=val)


def _some_patients(
    training: TrainRun, slide_ids: Sequence[str], share: float, rng: np.random.Generator
) -> tuple[str, ...]:
    """The slides of a share of each stratum's patients, and of at least one."""
    rows = [training.cohort.by_id[name].row for name in slide_ids]
    strata = training.splits.target.labels.strata([row.label for row in rows])
    strata_of = defaultdict(set)
    for row, stratum in zip(rows, strata, strict=True):
        strata_of[row.patient].add(stratum)
    # A patient with several labels counts towards the rarest.
    sizes = Counter(strata)
    members = defaultdict(list)
    for patient in sorted(strata_of):
        members[min(sorted(strata_of[patient]), key=sizes.__getitem__)].append(patient)
    chosen: set[str] = set()
    for patients in members.values():
        count = max(1, round(share * len(patients)))
        chosen.update(patients[index] for index in rng.permutation(len(patients))[:count])
    return tuple(row.slide_id for row in rows if row.patient in chosen)


@dataclass(frozen=True, kw_only=True)
class RefitRunner(FoldRunner):
    """Fits folds as the run of the stored `model` did, and stores only their test slides' answers.

    Folds that test a slide together are one job, which goes by the index of the first.
    """

    name: str
    wants_map = False

    @property
    def teams(self) -> dict[int, list[int]]:
        """The folds of each job."""
        folds = self.training.splits.folds
        testing = [index for index, fold in enumerate(folds) if fold.test]
        tested = [slide_id for fold in folds for slide_id in fold.test]
        if len(set(tested)) < len(tested):
            return {testing[0]: testing}
        return {index: [index] for index in testing}

    def part(self, fold_index: int) -> Path:
        """A job's file. Its name covers the slides, so that other folds' answers are never used."""
        folds = [self.training.splits.folds[index] for index in self.teams[fold_index]]
        key = formats.digest([(fold.train, fold.val, fold.test) for fold in folds])[:16]
        return unfinished_folder(self.model.path.parent) / f"{self.name}-{key}.csv"

    def answers(self) -> dict[str, Answer]:
        """All its test slides' answers, once each job is done."""
        found: dict[str, Answer] = {}
        for fold_index in self.teams:
            found |= read_answers(self.part(fold_index), self.model.card.target)
        return found

    def fit(
        self, runtime: Runtime, fold_index: int, advance: Advance, shared: BagReader | None = None
    ) -> list[Epoch]:
        self.read_bags(runtime)
        splits = self.training.splits
        read = shared or one_by_one(self.loader(self.training.cohort.features, runtime))
        classifiers = {}
        held_out = {}
        testers = defaultdict(list)
        for index in self.teams[fold_index]:
            _, result = self.fit_head(index, runtime, advance, shared)
            classifiers[index] = result.classifier.eval()
            held_out[index] = self.held_out(index, result, lambda _: read)
            for name in {splits.bag_of[slide_id] for slide_id in splits.folds[index].test}:
                testers[name].append(index)
        calibrators = {
            together: self.model.calibration_of([held_out[index] for index in together])
            for together in set(map(tuple, testers.values()))
        }
        answers: dict[str, Answer] = {}
        names = sorted(testers)
        for name, bag in zip(names, read(names), strict=True):
            logits = _logits([classifiers[index] for index in testers[name]], bag)
            calibrator = calibrators[tuple(testers[name])]
            answer = calibrator.answer(calibrator.shifted(logits))
            answers |= dict.fromkeys(splits.slides_of[name], answer)
        write_answers(self.part(fold_index), answers, self.model.card.target)
        return []


@torch.no_grad()
def _logits(classifiers: Sequence[Classifier], bag: Bag) -> Values:
    if len(classifiers) == 1:  # which needs no map
        return classifiers[0].logits([bag])[0].cpu().double().numpy()
    return Ensemble(classifiers, [bag] * len(classifiers)).explain().logits


class _RefitJob(FoldJob):
    runner: RefitRunner

    def work(self, runtime: Runtime) -> int:
        folds = self.runner.training.splits.folds
        team = self.runner.teams[self.fold_index]
        return sum(self.runner.work(folds[index], runtime) for index in team)

    def record(self, history: list[Epoch]) -> None:
        """The job has stored all that is kept of it."""


def refit(
    base: FoldRunner, planned: Mapping[str, TrainRun], runtime: Runtime
) -> dict[str, dict[str, Answer]]:
    """The test slides' answers of each planned refit. Jobs that were done earlier are kept."""
    base.read_bags(runtime)  # before any fork or thread, so that all share them
    runners = [
        RefitRunner(training, base.model, base.outlines, base._summaries, name=name)
        for name, training in planned.items()
    ]
    jobs = [_RefitJob(runner, index) for runner in runners for index in runner.teams]
    pending = [job for job in jobs if not job.runner.part(job.fold_index).is_file()]
    if 0 < len(pending) < len(jobs):
        log.info(f"Resuming: {len(jobs) - len(pending)} of {len(jobs)} further fits are done.")
    if not base.training.goes_in_step(runtime):
        _fit_apart(pending, base.training, len(jobs), runtime)
    elif errors := fit_in_step(pending, runtime):
        raise errors[0]
    return {runner.name: runner.answers() for runner in runners}


def _fit_apart(jobs: Sequence[_RefitJob], training: TrainRun, total: int, runtime: Runtime) -> None:
    def fit(runtime: Runtime, number: int, advance: Advance) -> None:
        jobs[number].runner.fit(runtime, jobs[number].fold_index, advance)

    work = [job.work(runtime) for job in jobs]
    executor = runtime.executor(replace(training.workload, jobs=total))
    with progress("Training", sum(work)) as advance:
        done = executor.as_completed(fit, range(len(jobs)), advance, work.__getitem__)
        with closing(done):
            for _, outcome in done:
                succeeded(outcome)
