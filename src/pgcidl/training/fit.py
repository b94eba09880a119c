"""From a split cohort to a stored model: its folds side by side, or in step to share each pass."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pgcidl._console import Advance, log, progress
from pgcidl._notices import Notices
from pgcidl.compute.executors import succeeded
from pgcidl.compute.runtime import Runtime
from pgcidl.compute.threads import Read
from pgcidl.dataset.check import encode, read_summaries
from pgcidl.dataset.leaks import check_near_copies
from pgcidl.dataset.splits import split
from pgcidl.encoders.spec import is_users_own
from pgcidl.features.bags import BagFile
from pgcidl.features.loading import on_device
from pgcidl.models.bag import Bag
from pgcidl.runs.layout import MODEL_FOLDER, SLIDES_FOLDER
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.run import Epoch, Run
from pgcidl.training.dry_run import announce_time
from pgcidl.training.end_to_end_folds import CHECKPOINTS, EndToEndFoldRunner, warn_of_outcome
from pgcidl.training.folds import FoldRunner
from pgcidl.training.outlines import read_marked_tiles, read_outlines
from pgcidl.training.recipes import end_to_end_recipe
from pgcidl.training.run import TrainRun, needed_first

BagKey = tuple[str, tuple[str, ...]]  # with its slides, as a patient's may differ between targets


class FoldJob(NamedTuple):
    runner: FoldRunner
    fold_index: int

    def work(self, runtime: Runtime) -> int:
        return self.runner.work(self.runner.training.splits.folds[self.fold_index], runtime)

    def record(self, history: list[Epoch]) -> None:
        """Save the run with this fold as done."""
        run = _stored_run(self.runner)
        known = run.history | {run.splits[self.fold_index].name: history}
        run.saved(
            history={fold.name: known[fold.name] for fold in run.splits if fold.name in known}
        )


def prepare(training: TrainRun, run: Run, runtime: Runtime, notices: Notices) -> FoldRunner:
    """Encode the slides, and save the run with its final splits."""
    settings = training.settings
    extractor = training.space.extractor
    end_to_end = settings.fit.end_to_end
    if end_to_end and runtime.executor(training.workload).is_local:  # the trial times this machine
        announce_time(training, runtime)
    encoded = encode(needed_first(training.cohort, end_to_end), extractor, runtime)
    cohort = training.cohort.updated(encoded.slides)
    splits = training.splits
    if cohort.failures != training.cohort.failures:
        splits = split(cohort, settings, notices)
    training = replace(training, cohort=cohort, splits=splits).keeping(run.splits)
    splits = training.splits
    _check_for_copies(training, runtime, notices)
    if run.splits != splits.folds:  # it is new, or a slide failed in only one of two attempts
        shutil.rmtree(run.folder / SLIDES_FOLDER, ignore_errors=True)
        run.saved(target=splits.target, splits=splits.folds, history={})
    model = ModelFolder(run.folder / MODEL_FOLDER, training.card(runtime.cache))
    outlines = read_outlines(training, runtime) if settings.outlines else {}
    if end_to_end and extractor:
        return EndToEndFoldRunner(
            training,
            model,
            outlines,
            pretrained=extractor.encoder,
            recipe=end_to_end_recipe(settings, runtime.fastest),
            marked=read_marked_tiles(training, extractor.encoder) if outlines else {},
        )
    if extractor and is_users_own(extractor.identity.name):
        model.save_encoder(None, extractor.encoder)
    space = replace(training.space, extractor=None)  # a cluster need not be sent the encoder
    return FoldRunner(replace(training, space=space), model, outlines)


def _check_for_copies(training: TrainRun, runtime: Runtime, notices: Notices) -> None:
    summaries = read_summaries(training.cohort, runtime.memory)
    patients = {slide.slide_id: slide.row.patient for slide in training.cohort.slides}
    check_near_copies(summaries, patients, training.splits.folds, notices)


def fit(runner: FoldRunner, runtime: Runtime, notices: Notices) -> Run:
    """Train the folds that have no model yet, and return the run with all their histories."""
    jobs = pending_jobs(runner, runtime)
    folds = len(runner.training.splits.folds)
    if 0 < len(jobs) < folds:
        log.info(f"Resuming: {folds - len(jobs)} of {folds} models are already trained.")
    if not runner.training.goes_in_step(runtime):
        _fit_apart(runner, jobs, runtime)
    elif errors := fit_in_step(jobs, runtime):
        raise errors[0]
    runner.model.card.write(runner.model.path)  # last, so that a folder with a card is whole
    run = _stored_run(runner)
    if runner.training.settings.fit.end_to_end:
        shutil.rmtree(run.folder / CHECKPOINTS, ignore_errors=True)
        warn_of_outcome(run.history, notices)
    return run


def _stored_run(runner: FoldRunner) -> Run:
    run = Run.read(runner.model.path.parent)
    assert run
    return run


def pending_jobs(runner: FoldRunner, runtime: Runtime) -> list[FoldJob]:
    run = _stored_run(runner)
    jobs = [
        FoldJob(runner, index)
        for index, fold in enumerate(run.splits)
        if fold.name not in run.history or not runner.model.has_fold(index)
    ]
    if jobs:
        runner.read_bags(runtime)  # before any fork or thread, so that all share them
    return jobs


def fit_in_step(jobs: Sequence[FoldJob], runtime: Runtime) -> list[BaseException]:
    """Train folds of any runs on one cohort's features, and return the errors of any that fail."""
    if not jobs:
        return []
    errors = []
    files: dict[str, BagFile] = {}
    for job in jobs:
        files |= job.runner.training.cohort.features

    def load(key: BagKey) -> Bag:
        return on_device([files[slide].read(runtime.memory) for slide in key[1]], runtime.device)

    size = max(job.runner.training.fitting_bytes for job in jobs)
    with progress("Training", sum(job.work(runtime) for job in jobs)) as advance:
        fits = [partial(_fit_one, job, runtime, advance) for job in jobs]
        with closing(runtime.in_step(fits, load, size)) as ended:
            for number, outcome in ended:
                if error := outcome.exception():
                    errors.append(error)
                else:
                    jobs[number].record(outcome.result())
    return errors


def _fit_one(job: FoldJob, runtime: Runtime, advance: Advance, read: Read[Bag]) -> list[Epoch]:
    runner = job.runner
    slides_of = runner.training.splits.slides_of

    def shared(names: Sequence[str]) -> Iterator[Bag]:
        keys = [(name, tuple(slides_of[name])) for name in names]
        return map(runner.described, names, read(keys))

    return runner.fit(runtime, job.fold_index, advance, shared)


def _fit_apart(runner: FoldRunner, jobs: Sequence[FoldJob], runtime: Runtime) -> None:
    work = {job.fold_index: job.work(runtime) for job in jobs}
    executor = runtime.executor(runner.training.workload)
    with progress("Training", sum(work.values())) as advance:
        done = executor.as_completed(runner.fit, list(work), advance, work.__getitem__)
        with closing(done):
            for number, history in done:
                jobs[number].record(succeeded(history))
