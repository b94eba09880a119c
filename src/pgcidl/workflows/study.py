"""The engine of `train` and `compare`: one run, or several on shared folds in one locked folder."""

import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from pgcidl._atomic import write_text
from pgcidl._console import Advance, log, progress, quietly, silence
from pgcidl._errors import PgcidlError
from pgcidl._notices import Notices
from pgcidl._options import as_path
from pgcidl.compute.executors import Workload
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold, learnt_slides
from pgcidl.dataset.given_splits import has_given_folds
from pgcidl.dataset.tile_sample import TileSample
from pgcidl.evaluation.subgroups import Groups
from pgcidl.features.space import FeatureSpace
from pgcidl.inference.cohort import (
    ResultWriter,
    extractors,
)
from pgcidl.inference.fine import wants_fine_maps
from pgcidl.inference.predictor import Predictor
from pgcidl.runs.layout import MEAN_FEATURES_FILE
from pgcidl.runs.refits import discard_refits, write_answers
from pgcidl.runs.resume import Request, start_or_resume
from pgcidl.runs.run import FinishedRun, Run
from pgcidl.settings import TrainSettings
from pgcidl.training.fit import fit, fit_in_step, pending_jobs, prepare
from pgcidl.training.folds import FoldRunner
from pgcidl.training.mean_features import mean_feature_answers
from pgcidl.training.outlines import check_outlines
from pgcidl.training.refits import check_refit_splits
from pgcidl.training.run import TrainRun, plan_run, recorded_settings
from pgcidl.workflows.finishing import predict_and_finish
from pgcidl.workflows.refitting import add_refits, lacks_refits
from pgcidl.workflows.scoring import regroup

R = TypeVar("R")


@dataclass(frozen=True)
class Entry:
    """One run to train: its settings, its checked slides, and the notices about them so far."""

    settings: TrainSettings
    space: FeatureSpace
    cohort: Cohort
    notices: Notices
    is_one_of_several: bool = False  # targets
    shared_folds: tuple[Fold, ...] = ()  # those of the models that its comparison already has
    groups: Groups = field(default_factory=dict)

    def plan(self, runtime: Runtime) -> TrainRun:
        training = plan_run(self.settings, self.space, self.cohort, runtime.cache, self.notices)
        if self.settings.outlines:
            check_outlines(training, self.notices)
        training = training.keeping(self.shared_folds)
        check_refit_splits(training)
        return replace(training, is_one_of_several=self.is_one_of_several)


@dataclass(frozen=True)
class _Started:
    """An entry whose folder has its run. It has a `runner` once its slides are encoded."""

    entry: Entry
    training: TrainRun
    run: Run
    runner: FoldRunner | None = None

    @classmethod
    def of(cls, entry: Entry, training: TrainRun, runtime: Runtime, is_locked: bool) -> "_Started":
        space = entry.space
        request = Request(
            as_path(entry.settings.out),
            "train",
            recorded_settings(entry.settings, space),
            training.splits.target,
            entry.cohort,
            space.identity.weights_sha256,
        )
        retry = partial(encode, extractor=space.extractor, runtime=runtime)
        adds = lacks_refits(request.out, entry.settings)
        run = start_or_resume(request, runtime, retry, is_locked, adds or bool(entry.groups))
        if isinstance(run, FinishedRun):
            regroup(run, entry.groups, adds_refits=adds)
        return cls(entry, training, run)

    def prepared(self, runtime: Runtime) -> FoldRunner:
        return self.runner or prepare(self.training, self.run, runtime, self.entry.notices)

    def complete(self, runtime: Runtime) -> FinishedRun:
        """Finish the run first, so that nothing that is added to it can put it at risk."""
        run = self.run
        training = self.training
        if not isinstance(run, FinishedRun):
            runner = self.prepared(runtime)
            run = self._finished(runner, runtime)
            training = runner.training
        add_refits(run, training, runtime)
        return run

    def _finished(self, runner: FoldRunner, runtime: Runtime) -> FinishedRun:
        """Fit each fold, and predict its test slides with the model as it was stored."""
        settings = self.entry.settings
        space = self.entry.space
        run = fit(runner, runtime, self.entry.notices)
        discard_refits(run.folder)  # any are from before a failed slide was mended
        if answers := mean_feature_answers(runner.training, runtime):
            write_answers(run.folder / MEAN_FEATURES_FILE, answers, run.target)
        model = runner.model
        if settings.maps != "none" and not settings.fit.end_to_end:
            learnt = learnt_slides(run.splits)
            sample = TileSample.of(runner.training.cohort.only(learnt).usable, runtime.memory)
            if types := sample.tissue_types():
                model.save_tissue_types(types)
        encoder = replace(model.encoder, own_module=space.own_module)
        is_fine = wants_fine_maps(model, settings.tiles.fine)
        by_fold = has_given_folds(self.entry.cohort)
        writer = ResultWriter(Predictor(model), run, settings.maps, by_fold)
        return predict_and_finish(
            writer,
            extractors(encoder, space.extractor, is_fine, runtime),
            runner.training.cohort,
            [fold.test + runner.training.splits.corrected for fold in run.splits],
            runtime,
            self.entry.notices,
            is_fine=is_fine,
            groups=self.entry.groups,
            training=runner.training.done(len(runner.outlines), runtime),
            options=settings.portable(),
        )


def train_one(entry: Entry, runtime: Runtime) -> FinishedRun:
    return _Started.of(entry, entry.plan(runtime), runtime, is_locked=False).complete(runtime)


def train_several(
    noun: str, entries: Mapping[str, Entry], runtime: Runtime, *, together: bool
) -> dict[str, str]:
    """Train each model or target within a locked folder, and return the cause of each failure.

    Runs that go `together` have the same features. They share passes over them, or the cores.
    """
    failed: dict[str, str] = {}
    started = {}
    for name, entry in entries.items():
        log.info(f"Planning the {noun} {name}, on {len(entry.cohort.slides)} slides.")
        training = _attempted(entry, partial(entry.plan, runtime))
        if isinstance(training, str):
            failed[name] = training
        else:  # a folder that holds another run stops them all
            started[name] = _Started.of(entry, training, runtime, is_locked=True)
    for name, run in started.items():
        if together and not isinstance(run.run, FinishedRun) and run.training.goes_in_step(runtime):
            with suppress(PgcidlError):
                started[name] = replace(run, runner=run.prepared(runtime))
    # A run that fails here fails again by itself, and reports it then.
    runners = [run.runner for run in started.values() if run.runner]
    fit_in_step([job for runner in runners for job in pending_jobs(runner, runtime)], runtime)
    # With fewer runs than cores, it is faster to let each spread its own work.
    loads = [run.training.workload for run in started.values()]
    is_heavy = not together or len(loads) < runtime.workers or any(w.is_heavy for w in loads)
    largest = max((load.largest_bag for load in loads), default=1)
    failed |= _complete_all(noun, started, Workload(len(loads), largest, 0, is_heavy), runtime)
    for name, cause in failed.items():
        log.warning(f"{name} failed. {cause}")
    if len(failed) == len(entries):
        raise PgcidlError(f"No {noun} could be trained. {next(iter(failed.values()))}")
    return failed


def _complete_all(
    noun: str, started: Mapping[str, _Started], workload: Workload, runtime: Runtime
) -> dict[str, str]:
    """Runs that go side by side or on other machines say nothing, and share one progress bar."""
    executor = runtime.executor(workload)
    is_quiet = executor.at_once > 1 or not executor.is_local
    names = list(started)

    def complete(runtime: Runtime, name: str, advance: Advance) -> str:
        with silence(is_quiet):
            log.info(f"{noun.title()} {names.index(name) + 1} of {len(names)}: {name}.")
            outcome = _attempted(started[name].entry, partial(started[name].complete, runtime))
        advance(1)
        return outcome if isinstance(outcome, str) else ""

    with progress(f"Training {noun}s", len(names) if is_quiet else 0) as advance:
        causes = executor.map(complete, names, advance if is_quiet else quietly)
        return {name: str(cause) for name, cause in zip(names, causes, strict=True) if cause}


def _attempted(entry: Entry, step: Callable[[], R]) -> R | str:
    """A step's result, or the cause of its failure."""
    try:
        return step()
    except OSError:  # a full disk would fail all the others too
        raise
    except PgcidlError as error:
        return str(error)
    except Exception as error:
        path = Path(f"{as_path(entry.settings.out)}.error.txt")
        write_text(path, traceback.format_exc())
        return f"{type(error).__name__}: {error}. For a bug report, the traceback is in {path}."
