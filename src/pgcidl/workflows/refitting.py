"""Adding `--repeats` and `--learning-curve` to a finished run, whose answers stay as they are."""

from dataclasses import replace
from pathlib import Path

from pgcidl._console import log, silence
from pgcidl._errors import PgcidlError
from pgcidl._notices import Notices
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode
from pgcidl.dataset.folds import used_slides
from pgcidl.dataset.splits import split
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.refits import Refits, clear_reported, refit_table, unfinished_folder, write_answers
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import SlideRecords
from pgcidl.runs.tables import read_predictions, stored_groups
from pgcidl.settings import TrainSettings
from pgcidl.training.folds import FoldRunner
from pgcidl.training.outlines import read_outlines
from pgcidl.training.refits import plan_repeats, plan_subsets, refit
from pgcidl.training.run import TrainRun
from pgcidl.workflows.scoring import report, with_refits


def lacks_refits(out: Path, settings: TrainSettings) -> bool:
    """Whether the options ask for more than the folder has."""
    if settings.repeats == 1 and not settings.learning_curve:
        return False
    stored = Refits.read(out)
    return (
        _lacks_repeats(stored, settings)
        or _lacks_curve(stored, settings)
        or unfinished_folder(out).is_dir()
    )


def _lacks_repeats(stored: Refits, settings: TrainSettings) -> bool:
    return settings.repeats > max(1, len(stored.repeats))


def _lacks_curve(stored: Refits, settings: TrainSettings) -> bool:
    return settings.learning_curve and not stored.subsets


def add_refits(run: FinishedRun, training: TrainRun, runtime: Runtime) -> None:
    """Make the refits that are asked for and missing, and write the metrics and the pages anew."""
    settings = training.settings
    out = run.folder
    stored = Refits.read(out)
    if 1 < settings.repeats < len(stored.repeats):
        log.info(f"The run has {len(stored.repeats)} repeats already, and keeps them all.")
    if not lacks_refits(out, settings):
        return
    base = _as_trained(run, training, runtime)
    planned: dict[str, TrainRun] = {}
    if _lacks_repeats(stored, settings):
        repeats = plan_repeats(base.training)
        added = [*repeats][max(1, len(stored.repeats)) :]
        log.info(f"Repeating the run, up to the seed {added[-1].seed}.")
        planned |= {repeat.name: repeats[repeat] for repeat in added}
        stored = replace(stored, repeats=(*(stored.repeats or [*repeats][:1]), *added))
    if _lacks_curve(stored, settings):
        subsets = plan_subsets(base.training)
        log.info("Training on fewer patients, for the learning curve.")
        planned |= {subset.name: subsets[subset] for subset in [*subsets][:-1]}
        stored = replace(stored, subsets=tuple(subsets))
    unfinished_folder(out).mkdir(parents=True, exist_ok=True)
    for name, answers in refit(base, planned, runtime).items():
        write_answers(refit_table(out, name), answers, run.target)
    stored.write(out)
    rows = read_predictions(run)
    metrics = with_refits(run, rows, run.metrics())
    report(run, metrics, rows, SlideRecords(run), stored_groups(out))
    clear_reported(out, stored)


def _as_trained(run: FinishedRun, training: TrainRun, runtime: Runtime) -> FoldRunner:
    """A runner with the slides and the folds that the run recorded."""
    used = used_slides(run.splits)
    cohort = training.cohort.only(used)
    if len(cohort.features) < len(cohort.usable):
        cohort = encode(cohort, training.space.extractor, runtime)
    if cohort.failures:
        message = next(iter(cohort.failures.values()))
        raise PgcidlError(
            f"A slide that the run used now fails, so its model cannot be fitted again. {message}"
        )
    with silence():
        splits = split(cohort, training.settings, Notices(shown=False))
    training = replace(
        training,
        space=replace(training.space, extractor=None),  # a cluster need not be sent the encoder
        cohort=cohort,
        splits=replace(splits, folds=run.splits),
    )
    outlines = read_outlines(training, runtime) if training.settings.outlines else {}
    return FoldRunner(
        training, ModelFolder.open(run.folder).given(training.settings.model), outlines
    )
