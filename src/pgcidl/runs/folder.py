"""An output folder and its `run.json`: what ran, and whether the same command may resume it."""

import itertools
import json
import platform
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pgcidl import formats
from pgcidl._atomic import PARTIAL_FILES
from pgcidl._console import log, progress
from pgcidl._csv import read_csv
from pgcidl._errors import PgcidlError
from pgcidl._units import FIRST_FILTERS, NEWEST_FILTERS
from pgcidl.compute.cache import Cache
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold, is_cross_validated
from pgcidl.evaluation.predictions import Prediction
from pgcidl.features.extractor import Extractor
from pgcidl.models import registry
from pgcidl.runs.fingerprints import Fingerprints
from pgcidl.runs.history import Epoch
from pgcidl.runs.layout import (
    BEFORE_RETRY,
    INPUTS_FILE,
    METRICS_FILE,
    REPORT_FILE,
    RUN_FILE,
    refuse_several_targets,
    slide_folder,
)
from pgcidl.runs.model import Score
from pgcidl.runs.result import Result
from pgcidl.runs.scoring import Scoring
from pgcidl.runs.slide import SlideResult
from pgcidl.runs.tables import NO_FAILURES, read_predictions
from pgcidl.settings import COMMANDS
from pgcidl.targets.base import Target
from pgcidl.targets.registry import stored_target, stored_values

_LOCK_FILE = ".lock"
_LIBRARIES = ("pgcidl", "torch", "timm", "numpy", "pillow", "openslide-python", "openslide-bin")
_REMEDY = "Choose another --out, or delete that folder; cached features are reused either way."


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


@dataclass
class Run:
    """The record of `train`, `predict` or `compare` in `folder`, which is saved as work goes on.

    `settings` holds all that can change a result, and `inputs_sha256` covers all that was read.
    """

    folder: Path
    command: str
    settings: dict[str, Any]
    target: Target
    inputs_sha256: str
    device: str
    precision: str = "float32"  # of training the encoder
    feature_precision: str = ""
    finished: bool = False
    note: str = ""
    map_caveat: str = ""
    false_alarms: float | None = None  # the share of normal slides that may show any tumour
    ignored_sites: int = 0  # how many sites the model learnt not to tell apart
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=_versions)
    splits: tuple[Fold, ...] = ()
    history: dict[str, list[Epoch]] = field(default_factory=dict)
    knows_patients: bool = False
    trained_on: Fingerprints = field(default_factory=Fingerprints)  # of the model that predicted
    outlined_slides: int = 0  # among those that train any fold
    columns: dict[str, Any] = field(default_factory=dict)  # as in the model's card
    has_given_splits: bool = False  # from --splits
    divided_patients: tuple[str, ...] = ()
    tested: Score | None = None  # of the model that predicted
    label_column: str = ""
    optimiser: str = ""  # in words
    weights: str | list[str] = ""  # their digests
    others_sha256: str = ""  # of the slides that did not fail, if any did
    filters: int = FIRST_FILTERS  # the version of the tile filters

    @classmethod
    def read(cls, folder: Path) -> "Run | None":
        def arrange(content: dict[str, Any]) -> dict[str, Any]:
            target = stored_target(content["settings"] | content)
            return content | {"folder": folder, "target": target}

        path = folder / RUN_FILE
        return formats.RUN.read(path, cls, arrange) if path.is_file() else None

    @classmethod
    def read_finished(cls, folder: Path) -> "Run":
        if (run := cls.read(folder)) is None or not run.finished:
            refuse_several_targets(folder)
            raise PgcidlError(
                f"{folder} holds no finished predictions. Name the --out folder of `pgcidl train` "
                "or `pgcidl predict`; if that command was interrupted, run it again to finish."
            )
        return run

    def save(self) -> None:
        content = {k: v for k, v in asdict(self).items() if k not in ("folder", "target")}
        formats.RUN.write(self.folder / RUN_FILE, stored_values(self.target) | content)

    @property
    def scoring(self) -> Scoring:
        names = self.settings.keys() & {"level", "include_seen"}
        own = {name: self.settings[name] for name in names}
        return Scoring(self.target, **own, cross_validated=is_cross_validated(self.splits))

    def predictions(self) -> list[Prediction]:
        return read_predictions(self.folder, self.target)

    def slide(self, slide_id: str) -> SlideResult:
        return SlideResult.read(slide_folder(self.folder, slide_id), self.target)

    def slide_with_map(self, slide_id: str) -> SlideResult:
        return self.slide(slide_id).with_table(slide_folder(self.folder, slide_id))

    def metrics(self) -> dict[str, Any]:
        return formats.METRICS.read(self.folder / METRICS_FILE, dict[str, Any])

    def failures(self) -> dict[str, str]:
        """The message for each slide that failed in a finished run."""
        rows = read_csv(path) if (path := self.folder / INPUTS_FILE).is_file() else []
        return {r["slide_id"]: r["message"] for r in rows if r["status"] not in NO_FAILURES}

    def result(self, failed: dict[str, str] | None = None) -> Result:
        out = self.folder
        return Result(
            out=out, report=out / REPORT_FILE, metrics=self.metrics(), failed=failed or {}
        )

    def close(self, cohort: Cohort, cache: Cache) -> None:
        """Mark it as finished. It remembers enough to take in a failed slide that is mended."""
        if cohort.failures:
            self.others_sha256 = _inputs_digest(_without(cohort, cohort.failures), cache, "")
        self.finished = True
        self.save()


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
    digest = _inputs_digest(cohort, runtime.cache, weights)
    if not (earlier := Run.read(out)) or not earlier.finished or earlier.failures():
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
    if earlier and earlier.finished and (failed := earlier.failures()):
        others = _inputs_digest(_without(cohort, failed), runtime.cache, "")
        is_same = others == earlier.others_sha256 and weights == earlier.weights
        if is_same or digest == earlier.inputs_sha256:
            _reopen(earlier, digest, encode(cohort.only(failed), extractor, runtime))
    if (run := _run_with_results(out)) is None:
        filters = min(
            (s.tileset.tiling.filters for s in cohort.slides if s.tileset), default=NEWEST_FILTERS
        )
        (
            run := Run(
                out,
                command,
                settings,
                target,
                digest,
                str(runtime),
                filters=filters,
                weights=weights,
            )
        ).save()
    elif run.inputs_sha256 != digest:
        raise PgcidlError(f"{out} holds a run on other slides, labels or weights. {_REMEDY}")
    elif run.finished:
        log.info(f"{out} already holds this run, finished. Nothing was changed.")
    return run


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
    """Refuse a folder that holds the user's files, or the results of other settings.

    An option that did not exist when the earlier run was made counts as having had its default.
    """
    if out.exists() and not out.is_dir():
        raise PgcidlError(f"{out} is a file. Give --out a new or empty folder.")
    if not (out / RUN_FILE).is_file() and any(out.glob("[!.]*")):
        raise PgcidlError(f"{out} already holds other files. Give --out a new or empty folder.")
    if (earlier := _run_with_results(out)) is None:
        return
    if earlier.command != command:
        raise PgcidlError(f"{out} holds the output of `pgcidl {earlier.command}`. {_REMEDY}")
    declared = COMMANDS[command].declarations()
    defaults = {name: declared[name].default for name in settings.keys() & declared.keys()}
    before = json.loads(json.dumps(defaults | earlier.settings))
    changes = [
        f"{name} was {before.get(name)}, now {value}"
        for name, value in settings.items()
        # What `predict` takes from its model is not declared, and the model's digest covers it.
        if before.get(name, value) != value
    ]
    if changes:
        raise PgcidlError(
            f"{out} holds a run with other settings ({'; '.join(changes)}). {_REMEDY}"
        )


def model_in(out: Path, name: str) -> str:
    """The full name of the model to train in `out`.

    An alias such as `pgcidl` stands for its newest version, unless `out` holds a run of another.
    """
    earlier = _run_with_results(out) if name in registry.ALIASES else None
    own = str(earlier.settings.get("model")) if earlier else ""
    return registry.full_name(own if own.startswith(f"{name}-v") else name)


def filters_in(out: Path) -> int:
    """The version of the tile filters for `out`: that of any run there, or else the newest."""
    folders = [out, *(path.parent for path in out.glob(f"*/*/{RUN_FILE}"))]
    return next((run.filters for run in map(_run_with_results, folders) if run), NEWEST_FILTERS)


def _inputs_digest(cohort: Cohort, cache: Cache, weights: str | list[str]) -> str:
    """A digest that is the same for the same slides, tiles, rows and weights, wherever they lie."""
    keys = []
    with progress("Fingerprinting slides", len(cohort.slides)) as advance:
        for slide in cohort.slides:
            content = slide.status if slide.error else cache.content_hash(slide.path)
            content += cache.content_hash(slide.outline) if slide.outline else ""
            tiles = slide.tileset.sha256 if slide.tileset else ""
            header = asdict(slide.features.header) if slide.features and not tiles else None
            keys.append(formats.input_key(vars(slide.row), content, tiles, header))
            advance(1)
    return formats.inputs_digest(weights, keys)


def _run_with_results(out: Path) -> Run | None:
    """Models and maps are in subfolders, so a run without any has nothing to lose."""
    run = Run.read(out)
    return run if run and any(path.is_dir() for path in out.glob("[!.]*")) else None
