"""An output folder and its `run.json`: what ran, and whether the same command may go on with it."""

import dataclasses
import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pgcidl._atomic import PARTIAL_FILES
from pgcidl._console import progress
from pgcidl._errors import PgcidlError
from pgcidl._records import read_record, write_json
from pgcidl.dataset.fingerprints import Fingerprints
from pgcidl.dataset.splits import Fold
from pgcidl.evaluation.units import Scoring
from pgcidl.features.cache import Cache, digest_of
from pgcidl.training.history import Epoch
from pgcidl.workflows._cases import Case
from pgcidl.workflows._runtime import Runtime

FORMAT = 1
_RUN_FILE, _LOCK_FILE = "run.json", ".lock"
_LIBRARIES = ("pgcidl", "torch", "timm", "numpy", "pillow", "openslide-python", "openslide-bin")
_REMEDY = "Choose another --out, or delete that folder; cached features are reused either way."


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


@dataclass
class Run:
    """`settings` holds what can change a result, and `inputs_sha256` covers everything read."""

    command: str
    settings: dict[str, Any]
    inputs_sha256: str
    device: str
    precision: str = "float32"  # of training the encoder
    feature_precision: str = ""
    finished: bool = False
    classes: list[str] = field(default_factory=list)
    normal_class: str | None = None
    note: str = ""
    map_caveat: str = ""
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=_versions)
    splits: list[Fold] = field(default_factory=list)
    history: dict[str, list[Epoch]] = field(default_factory=dict)
    knows_patients: bool = False
    trained_on: Fingerprints = field(default_factory=Fingerprints)  # of the model that predicted

    @property
    def scoring(self) -> Scoring:
        names = self.settings.keys() & {"level", "ordinal", "include_seen"}
        return Scoring(self.classes, **{name: self.settings[name] for name in names})

    def save(self, out: Path) -> None:
        write_json(out / _RUN_FILE, dataclasses.asdict(self), FORMAT)


def read_finished_run(out: Path) -> Run:
    run = _read(out)
    if run is None or not run.finished:
        raise PgcidlError(
            f"{out} holds no finished predictions. Name the --out folder of `pgcidl train` or "
            "`pgcidl predict`; if that command was interrupted, run it again to finish."
        )
    return run


def check_out_folder(out: Path, command: str, settings: dict[str, Any]) -> None:
    """Refuse at once a folder that holds the user's files, or the results of other settings."""
    if out.exists() and not out.is_dir():
        raise PgcidlError(f"{out} is a file. Give --out a new or empty folder.")
    earlier = _read(out)
    if earlier is None and any(out.glob("[!.]*")):
        raise PgcidlError(f"{out} already holds other files. Give --out a new or empty folder.")
    if earlier is None or not _holds_results(out):
        return
    if earlier.command != command:
        raise PgcidlError(f"{out} holds the output of `pgcidl {earlier.command}`. {_REMEDY}")
    changes = [
        f"{name} was {earlier.settings.get(name)}, now {value}"
        for name, value in json.loads(json.dumps(settings)).items()
        if earlier.settings.get(name) != value
    ]
    if changes:
        raise PgcidlError(
            f"{out} holds a run with other settings ({'; '.join(changes)}). {_REMEDY}"
        )


def start_or_resume(out: Path, run: Run, runtime: Runtime) -> Run:
    """The folder's own run if it has results to keep, else `run`. No other command may join it."""
    if not (earlier := _read(out)) or not earlier.finished:
        out.mkdir(parents=True, exist_ok=True)
        try:
            runtime.held.enter_context(FileLock(out / _LOCK_FILE, timeout=0))
        except Timeout:
            raise PgcidlError(
                f"Another pgcidl command is writing to {out}. Wait for it, or choose another --out."
            ) from None
        check_out_folder(out, run.command, run.settings)
        if runtime.cluster:
            runtime.cluster.check_shared([out / _LOCK_FILE])
        for leftover in out.rglob(PARTIAL_FILES):
            leftover.unlink()
    if (earlier := _read(out)) is None or not _holds_results(out):
        run.save(out)
        return run
    if earlier.inputs_sha256 != run.inputs_sha256:
        raise PgcidlError(f"{out} holds a run on other slides, labels or weights. {_REMEDY}")
    return earlier


def inputs_digest(cases: Sequence[Case], cache: Cache, weights: object) -> str:
    """The same for the same slides, tiles, rows and weights, wherever the files lie."""
    parts: list[object] = [weights]
    with progress("Fingerprinting slides", len(cases)) as advance:
        for case in cases:
            content = case.error.status if case.error else cache.content_hash(case.path)
            row = dataclasses.replace(case.row, path="", line=0)
            tiles = case.tiled.sha256 if case.tiled else ""
            header = case.bag and dataclasses.replace(case.bag.header, source="")
            parts.append((dataclasses.astuple(row), content, tiles, repr(header)))
            advance(1)
    return digest_of(parts)


def _read(out: Path) -> Run | None:
    path = out / _RUN_FILE
    return read_record(path, Run, FORMAT) if path.is_file() else None


def _holds_results(out: Path) -> bool:
    """Models and maps are in subfolders. A run that never got so far has nothing to lose."""
    return any(path.is_dir() for path in out.glob("[!.]*"))
