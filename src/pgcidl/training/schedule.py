"""Running the folds that are left: side by side, or in step so that they share each pass."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from pgcidl._console import Advance, progress
from pgcidl.compute.passes import Read
from pgcidl.compute.runtime import Runtime, succeeded
from pgcidl.features.bags import BagFile
from pgcidl.features.loading import on_device
from pgcidl.models.bag import Bag
from pgcidl.runs.folder import Run
from pgcidl.runs.history import Epoch
from pgcidl.training.folds import FoldRunner

BagKey = tuple[str, tuple[str, ...]]  # with its slides, as a patient's may differ between targets


class FoldJob(NamedTuple):
    runner: FoldRunner
    run: Run
    fold_index: int

    def work(self, runtime: Runtime) -> int:
        return self.runner.work(self.run.splits[self.fold_index], runtime)

    def record(self, history: list[Epoch]) -> None:
        """Save the run with this fold as done."""
        run = self.run
        known = run.history | {run.splits[self.fold_index].name: history}
        run.history = {fold.name: known[fold.name] for fold in run.splits if fold.name in known}
        run.save()


def fit_folds(runner: FoldRunner, run: Run, runtime: Runtime) -> None:
    """Train the folds that have no model yet, and save `run` after each."""
    jobs = pending_jobs(runner, run, runtime)
    if runner.training.goes_in_step(runtime):
        errors = fit_in_step(jobs, runtime)
        if errors:
            raise errors[0]
    else:
        _fit_apart(runner, jobs, runtime)
    runner.model.save_card()


def pending_jobs(runner: FoldRunner, run: Run, runtime: Runtime) -> list[FoldJob]:
    jobs = [FoldJob(runner, run, fold_index) for fold_index in runner.pending(run)]
    if jobs and not runtime.cluster:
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
    processes = runner.processes(runtime)
    if runner.training.fitting_bytes:
        processes = min(processes, runtime.memory.room_for(runner.training.fitting_bytes))
    with progress("Training", sum(work.values())) as advance:
        done = runtime.as_finished(runner.fit, list(work), advance, work.__getitem__, processes)
        with closing(done):
            for number, history in done:
                jobs[number].record(succeeded(history))
