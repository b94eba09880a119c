"""Starting a run in a folder, or going on with the one that the same command left there."""

import itertools
import shlex
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pgcidl import formats
from pgcidl._atomic import PARTIAL_FILES
from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError
from pgcidl._options import as_path
from pgcidl.compute.cache import Cache
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import used_slides
from pgcidl.encoders.registry import PRESETS
from pgcidl.models.registry import RETIRED
from pgcidl.runs.layout import BEFORE_RETRY, RUN_FILE, TARGETS_FOLDER, refuse_other_files
from pgcidl.runs.run import Command, Digests, FinishedRun, Run
from pgcidl.runs.tables import read_failures
from pgcidl.settings import TrainSettings
from pgcidl.targets.base import Target

_LOCK_FILE = ".lock"
_REMEDY = "Choose another --out; cached features are reused there."


@dataclass(frozen=True)
class Request:
    """What a command wants in `out`. `weights` has the digests of its encoder or model files."""

    out: Path
    command: Command
    settings: dict[str, Any]
    target: Target
    cohort: Cohort
    weights: str | list[str] = ""


def locked(out: Path) -> AbstractContextManager[object]:
    """Hold the folder against other commands."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(out / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise PgcidlError(
            f"Another pgcidl command is writing to {out}. Wait for it, or choose another --out."
        ) from None


def lock_folder(out: Path, runtime: Runtime) -> None:
    """Hold the folder and all within it until the command ends, and clear half-written files."""
    runtime.held.enter_context(locked(out))
    runtime.check_shared([out / _LOCK_FILE])
    for leftover in out.rglob(PARTIAL_FILES):
        leftover.unlink()


def start_or_resume(
    request: Request,
    runtime: Runtime,
    retry: Callable[[Cohort], Cohort] = lambda failed: failed,
    is_locked: bool = False,
    adds: bool = False,
) -> Run:
    """Lock the folder, and return its earlier run if that has results to keep, or else a new one.

    `retry` tries again the slides that failed in a finished run. If the command `adds` files, it
    writes to a finished one too.
    """
    out = request.out
    earlier = Run.read(out)
    failed = read_failures(out) if isinstance(earlier, FinishedRun) else {}
    if not is_locked and (adds or failed or not isinstance(earlier, FinishedRun)):
        lock_folder(out, runtime)
    check_out_folder(out, request.command, request.settings)

    def digest(by_bytes: bool) -> str:
        return inputs_digest(request.cohort, runtime.cache, request.weights, by_bytes)

    run = run_with_results(out)
    if run:
        before = run.digests
        inputs = digest(before.hashes_feature_files)
        if failed:
            others = _others_digest(request.cohort, failed, runtime.cache, before)
            is_same = others == before.others and request.weights == before.weights
            if is_same or inputs == before.inputs:
                run = replace(run, digests=replace(before, inputs=inputs))
                run = _taking_in(retry(request.cohort.only(failed)), run)
    if run is None:
        return Run(
            folder=out,
            target=request.target,
            command=request.command,
            settings=request.settings,
            digests=Digests(digest(by_bytes=False), request.weights),
            device=str(runtime),
        ).saved()
    if run.digests.inputs != inputs:
        raise PgcidlError(f"{out} holds a run on other slides, labels or weights. {_REMEDY}")
    return run


def save_finished(run: FinishedRun, cohort: Cohort, cache: Cache) -> FinishedRun:
    """Store a digest of the other slides too, so that a rerun can retry the failed ones."""
    others = _others_digest(cohort, cohort.failures, cache, run.digests) if cohort.failures else ""
    return run.saved(digests=replace(run.digests, others=others))


def _others_digest(cohort: Cohort, failed: Collection[str], cache: Cache, made: Digests) -> str:
    others = cohort.only(cohort.by_id.keys() - failed)
    return inputs_digest(others, cache, "", made.hashes_feature_files)


def _taking_in(retried: Cohort, run: Run) -> Run | None:
    """A finished run, reopened if a slide that failed in it is now usable. None starts anew."""
    if not retried.usable:
        return run
    split = used_slides(run.splits)
    if not run.splits or all(slide.slide_id in split for slide in retried.usable):
        return run.reopened().saved()
    # One more slide changes the folds, so all is trained again.
    names = (run.folder / f"{BEFORE_RETRY}{number}" for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    aside.mkdir()
    log.info(f"Slides that had failed can now be used. The earlier results move to {aside}.")
    for path in sorted(run.folder.glob("[!.]*"), key=lambda path: path.name == RUN_FILE):
        if not path.name.startswith(BEFORE_RETRY):
            path.rename(aside / path.name)
    return None


def check_out_folder(out: Path, command: str, settings: dict[str, Any]) -> None:
    """Refuse a folder that holds the user's files, or the results of other settings."""
    if out.exists() and not out.is_dir():
        raise PgcidlError(f"{out} is a file. Give --out a new or empty folder.")
    refuse_other_files(out, is_ours=(out / RUN_FILE).is_file())
    earlier = run_with_results(out)
    if earlier is None:
        return
    if earlier.command != command:
        raise PgcidlError(f"{out} holds the output of `pgcidl {earlier.command}`. {_REMEDY}")
    before = earlier.settings
    changes = [
        f"{name} was {before.get(name)}, now {value}"
        for name, value in settings.items()
        # Earlier runs lack some of what `predict` takes from its model, whose digest covers it.
        # The filters only choose tiles, and the inputs' digest covers those.
        if before.get(name, value) != value and name != "filters"
    ]
    if changes:
        raise PgcidlError(
            f"{out} holds a run with other settings ({'; '.join(changes)}). {_REMEDY}"
        )


def inputs_digest(cohort: Cohort, cache: Cache, weights: str | list[str], by_bytes: bool) -> str:
    """A digest that is the same for the same slides, tiles, rows and weights, wherever they lie.

    A feature file is known by its fingerprint and header, or else `by_bytes`, which reads it again.
    """
    keys = []
    with progress("Fingerprinting slides", len(cohort.slides)) as advance:
        for slide in cohort.slides:
            if slide.error:
                content = slide.status
            else:
                content = cache.content_hash(slide.path) if by_bytes else slide.fingerprint(cache)
            content += cache.content_hash(slide.outline) if slide.outline else ""
            tiles = slide.tileset.sha256 if slide.tileset else ""
            header = asdict(slide.features.header) if slide.features and not tiles else None
            keys.append(formats.input_key(vars(slide.row), content, tiles, header))
            advance(1)
    return formats.inputs_digest(weights, keys)


def run_with_results(out: Path) -> Run | None:
    """Models and maps are in subfolders, so a run without any has nothing to lose."""
    run = Run.read(out)
    return run if run and any(path.is_dir() for path in out.glob("[!.]*")) else None


def refuse_retired_run(settings: TrainSettings) -> None:
    """Refuse a run of a model that can no longer be trained, and say how to train it anew."""
    out = as_path(settings.out)
    folders = [out, *sorted((out / TARGETS_FOLDER).glob("*"))]
    earlier = next(filter(None, map(_retired_run, folders)), None)
    if earlier is None:
        return
    anew = settings.changed(out=f"{out}-new")
    if settings.model in RETIRED:
        anew = anew.changed(model="pgcidl")
    # The default encoder has changed, and the cached features are those of the run's own.
    if settings.encoder is None and earlier.settings["encoder"] in PRESETS:
        anew = anew.changed(encoder=earlier.settings["encoder"])
    raise PgcidlError(
        f"{_described(earlier)} To train anew, with the features that are cached, run: "
        + shlex.join(["pgcidl", "train", *anew.as_flags()])
    )


def refuse_retired_entry(settings: TrainSettings) -> None:
    """Refuse an entry of a comparison whose folder holds a run of such a model."""
    if earlier := _retired_run(as_path(settings.out)):
        raise PgcidlError(
            f"{_described(earlier)} In --models, leave that entry out, or write {settings.model} "
            "for its model, which then gets a folder of its own."
        )


def _retired_run(folder: Path) -> Run | None:
    run = run_with_results(folder) if folder.is_dir() else None
    if run and run.command == "train" and run.settings["model"] in RETIRED:
        return run
    return None


def _described(run: Run) -> str:
    state = "a finished" if isinstance(run, FinishedRun) else "an unfinished"
    return (
        f"{run.folder} holds {state} run of {run.settings['model']}, which can no longer be "
        "trained. It is left as it is."
    )
