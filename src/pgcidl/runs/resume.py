"""Starting a run in a folder, or going on with the one that the same command left there."""

import itertools
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pgcidl import formats
from pgcidl._atomic import PARTIAL_FILES
from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError
from pgcidl.compute.cache import Cache
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode
from pgcidl.dataset.cohort import Cohort
from pgcidl.features.extractor import Extractor
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import (
    BEFORE_RETRY,
    RUN_FILE,
)
from pgcidl.targets.base import Target

_LOCK_FILE = ".lock"
_REMEDY = "Choose another --out, or delete that folder; cached features are reused either way."


def start_or_resume(
    out: Path,
    command: str,
    settings: dict[str, Any],
    target: Target,
    cohort: Cohort,
    weights: str | list[str],
    runtime: Runtime,
    extractor: Extractor | None = None,
) -> Run:
    """Lock the folder, and return its earlier run if that has results to keep, or else a new one.

    `weights` has the digests of the encoder or the model files that the command reads. Slides that
    failed in a finished run are tried again, in training with the `extractor`.
    """
    earlier = Run.read(out)
    by_bytes = bool(earlier and earlier.hashes_feature_files and run_with_results(out))
    digest = _inputs_digest(cohort, runtime.cache, weights, by_bytes)
    failed = earlier.failures() if earlier and earlier.finished else {}
    if not earlier or not earlier.finished or failed:
        out.mkdir(parents=True, exist_ok=True)
        try:
            runtime.held.enter_context(FileLock(out / _LOCK_FILE, timeout=0))
        except Timeout:
            raise PgcidlError(
                f"Another pgcidl command is writing to {out}. Wait for it, or choose another --out."
            ) from None
        check_out_folder(out, command, settings)
        if runtime.cluster:
            runtime.cluster.check_shared([out / _LOCK_FILE])
        for leftover in out.rglob(PARTIAL_FILES):
            leftover.unlink()
    if earlier and failed:
        others = _inputs_digest(_without(cohort, failed), runtime.cache, "", by_bytes)
        is_same = others == earlier.others_sha256 and weights == earlier.weights
        if is_same or digest == earlier.inputs_sha256:
            _reopen(earlier, digest, encode(cohort.only(failed), extractor, runtime))
    if (run := run_with_results(out)) is None:
        if by_bytes:  # the earlier results were moved aside
            digest = _inputs_digest(cohort, runtime.cache, weights, by_bytes=False)
        run = Run(out, command, settings, target, digest, str(runtime), weights=weights)
        run.save()
    elif run.inputs_sha256 != digest:
        raise PgcidlError(f"{out} holds a run on other slides, labels or weights. {_REMEDY}")
    elif run.finished:
        log.info(f"{out} already holds this run, finished. Nothing was changed.")
    return run


def close(run: Run, cohort: Cohort, cache: Cache) -> None:
    """Mark a run as finished. It remembers enough to take in a failed slide that is mended."""
    if cohort.failures:
        others = _without(cohort, cohort.failures)
        run.others_sha256 = _inputs_digest(others, cache, "", run.hashes_feature_files)
    run.finished = True
    run.save()


def _without(cohort: Cohort, slide_ids: Collection[str]) -> Cohort:
    return cohort.only(cohort.by_id.keys() - slide_ids)


def _reopen(run: Run, digest: str, failed: Cohort) -> None:
    """Go on with a finished run if a slide that `failed` in it is now usable."""
    run.inputs_sha256, run.finished = digest, not failed.usable
    split = {name for fold in run.splits for name in fold.train + fold.val + fold.test}
    if not run.splits or all(slide.slide_id in split for slide in failed.usable):
        run.save()
        return
    # One more slide changes the folds, so all is trained again.
    names = (run.folder / f"{BEFORE_RETRY}{number}" for number in itertools.count(1))
    (aside := next(name for name in names if not name.exists())).mkdir()
    log.info(f"Slides that had failed can now be used. The earlier results move to {aside}.")
    for path in sorted(run.folder.glob("[!.]*"), key=lambda path: path.name == RUN_FILE):
        if not path.name.startswith(BEFORE_RETRY):
            path.rename(aside / path.name)


def check_out_folder(out: Path, command: str, settings: dict[str, Any]) -> None:
    """Refuse a folder that holds the user's files, or the results of other settings."""
    if out.exists() and not out.is_dir():
        raise PgcidlError(f"{out} is a file. Give --out a new or empty folder.")
    if not (out / RUN_FILE).is_file() and any(out.glob("[!.]*")):
        raise PgcidlError(f"{out} already holds other files. Give --out a new or empty folder.")
    if (earlier := run_with_results(out)) is None:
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


def _inputs_digest(cohort: Cohort, cache: Cache, weights: str | list[str], by_bytes: bool) -> str:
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
