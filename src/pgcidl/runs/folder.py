"""An output folder and its `run.json`: what ran, and whether the same command may resume it."""

import json
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pgcidl import formats
from pgcidl._atomic import PARTIAL_FILES
from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError
from pgcidl.compute.cache import Cache
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold, is_cross_validated
from pgcidl.evaluation.predictions import Prediction
from pgcidl.models import registry
from pgcidl.runs.fingerprints import Fingerprints
from pgcidl.runs.history import Epoch
from pgcidl.runs.layout import (
    METRICS_FILE,
    REPORT_FILE,
    RUN_FILE,
    refuse_several_targets,
    slide_folder,
)
from pgcidl.runs.result import Result
from pgcidl.runs.scoring import Scoring
from pgcidl.runs.slide import SlideResult
from pgcidl.runs.tables import read_predictions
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

    def result(self, failed: dict[str, str] | None = None) -> Result:
        out = self.folder
        return Result(
            out=out, report=out / REPORT_FILE, metrics=self.metrics(), failed=failed or {}
        )


def start_or_resume(
    out: Path,
    command: str,
    settings: dict[str, Any],
    target: Target,
    cohort: Cohort,
    weights: str | list[str],
    runtime: Runtime,
) -> Run:
    """Lock the folder, and return its earlier run if that has results to keep, or else a new one.

    `weights` has the digests of the encoder or the model files that the command reads.
    """
    digest = _inputs_digest(cohort, runtime.cache, weights)
    if not (earlier := Run.read(out)) or not earlier.finished:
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
    if (run := _run_with_results(out)) is None:
        (run := Run(out, command, settings, target, digest, str(runtime))).save()
    elif run.inputs_sha256 != digest:
        raise PgcidlError(f"{out} holds a run on other slides, labels or weights. {_REMEDY}")
    elif run.finished:
        log.info(f"{out} already holds this run, finished. Nothing was changed.")
    return run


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
