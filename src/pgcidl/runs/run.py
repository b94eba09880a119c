"""An output folder's `run.json`: what was asked, the state of each fold, and what was done."""

import platform
from dataclasses import dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import InstanceOf

from pgcidl import formats
from pgcidl._errors import PgcidlError
from pgcidl._notices import Notice
from pgcidl._units import StainMethod
from pgcidl.dataset.folds import Fold, is_cross_validated
from pgcidl.encoders.spec import EMBEDDINGS
from pgcidl.evaluation.calibration import CalibrationSource
from pgcidl.evaluation.scores import Scoring
from pgcidl.runs.card import Fingerprints, Tested
from pgcidl.runs.layout import METRICS_FILE, RUN_FILE, refuse_several_targets
from pgcidl.settings import Level, SplitBy
from pgcidl.targets.base import Target
from pgcidl.targets.registry import stored_target, stored_values

Command = Literal["train", "predict", "compare"]

_LIBRARIES = ("pgcidl", "torch", "timm", "numpy", "pillow", "openslide-python", "openslide-bin")


@dataclass(frozen=True)
class Digests:
    """What a run read: the digest of all its `inputs`, and those of the `weights` among them.

    `others` covers the slides that did not fail, so that a rerun can retry those that did. With
    `hashes_feature_files`, such a file was known by its bytes, and not by its header.
    """

    inputs: str
    weights: str | list[str] = ""
    others: str = ""
    hashes_feature_files: bool = False


@dataclass(frozen=True)
class Epoch:
    """One epoch's losses and time. Stages and epochs count from 1.

    `train_loss` is the model's whole loss, and `val_loss` the target's alone. `feature_norm` is the
    mean length of the encoder's vectors. `kept` marks the epoch whose weights a stage ended with;
    an `end_to_end` stage has none if the frozen start was better. A model that solves for its
    weights has one entry, without a training loss.
    """

    stage: int
    epoch: int
    train_loss: float | None
    val_loss: float | None
    val_accuracy: float | None
    feature_norm: float
    kept: bool = False
    end_to_end: bool = False
    seconds: float | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class FeaturesUsed:
    """The features that a run's slides had. Another tool's have a `tile_px` of 0.

    `filters` counts the `slides` that each quality filter ran on, and `masked` those whose tissue
    was given as a mask. With `has_edge_tiles`, partial tiles were filled up by mirroring.
    """

    encoder: str
    tile_um: float | None
    tile_px: int
    stain: StainMethod | None
    precision: str
    slides: int
    filters: dict[str, int]
    masked: int
    has_edge_tiles: bool
    regions: int = 0  # how many of the `slides` are regions

    @property
    def are_embeddings(self) -> bool:
        return self.encoder.startswith(EMBEDDINGS)


@dataclass(frozen=True, kw_only=True)
class ModelUsed:
    """The model that gave a run's answers. Only `predict` records `trained_on` and `tested`.

    `false_alarms` is the share of normal slides that may be called lesions. `columns` is as in
    the model's card. `why_no_map` is a sentence, if the model gives no map at all.
    """

    name: str
    level: Level
    end_to_end: bool
    error_rate: float
    sensitivity: float | None
    false_alarms: float | None
    calibration: CalibrationSource | None
    map_caveat: str
    map_follows_answer: bool
    has_fine_maps: bool
    columns: dict[str, Any]
    trained_on: Fingerprints = field(default_factory=Fingerprints)
    tested: Tested | None = None
    why_no_map: str = ""


@dataclass(frozen=True)
class Tuning:
    """How the encoder was trained. It ran for a number of `steps`, or else of `epochs`."""

    recipe: str
    steps: int | None
    epochs: int | None
    slides_per_step: int | None
    precision: str


@dataclass(frozen=True, kw_only=True)
class TrainingDone:
    """How a run's model was trained.

    `fitting` says in a sentence how it learnt from frozen features. With `has_inner_folds`, those
    stood in for validation slides. It could give less weight to how `damped_sites` differ.
    """

    citation: str
    fitting: str
    seed: int
    class_weighting: bool
    outlined_bags: int
    damped_sites: int
    split_by: SplitBy
    has_given_splits: bool
    knows_patients: bool
    divided_patients: tuple[str, ...]
    has_inner_folds: bool
    tuning: Tuning | None


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


@dataclass(frozen=True, kw_only=True)
class Run:
    """The record of a command that has started in `folder`.

    `settings` has all options that can change a result. They only decide whether a later command
    is the same one: pages and methods go by a `FinishedRun`'s records. A fold of `splits` is done
    once it has a `history`.
    """

    folder: Path
    target: InstanceOf[Target]
    command: Command
    settings: dict[str, Any]
    digests: Digests
    device: str
    versions: dict[str, str] = field(default_factory=_versions)
    splits: tuple[Fold, ...] = ()
    history: dict[str, list[Epoch]] = field(default_factory=dict)

    @staticmethod
    def read(folder: Path) -> "Run | None":
        """The folder's run, which may be a `FinishedRun`."""
        path = folder / RUN_FILE
        if not path.is_file():
            return None
        content = formats.RUN.read(path, dict[str, Any])
        with formats.blaming(path):
            content |= {"folder": folder, "target": stored_target(content)}
            return formats.as_record(content, FinishedRun if content["finished"] else Run)

    def saved(self, **changes: Any) -> Self:
        """Write the record with these changes, and return it."""
        run = replace(self, **changes)
        content = formats.entries(run)
        del content["folder"], content["target"]
        content["finished"] = isinstance(run, FinishedRun)
        if isinstance(run, FinishedRun):
            content["warnings"] = list(map(str, run.notices))
        formats.RUN.write(run.folder / RUN_FILE, stored_values(run.target) | content)
        return run

    def _started(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(Run)}

    def finished(self, **done: Any) -> "FinishedRun":
        return FinishedRun(**self._started(), **done)

    def reopened(self) -> "Run":
        return Run(**self._started())


@dataclass(frozen=True, kw_only=True)
class FinishedRun(Run):
    """A run with all its answers. `notices` are those that do not depend on the scored labels."""

    features: FeaturesUsed
    model: ModelUsed
    training: TrainingDone | None
    include_seen: bool
    notices: tuple[Notice, ...]

    @classmethod
    def open(cls, folder: Path) -> Self:
        run = cls.read(folder)
        if not isinstance(run, cls):
            refuse_several_targets(folder)
            raise PgcidlError(
                f"{folder} holds no finished predictions. Name the --out folder of `pgcidl train` "
                "or `pgcidl predict`; if that command was interrupted, run it again to finish."
            )
        return run

    @property
    def scoring(self) -> Scoring:
        """What its scores count, unless `evaluate` is told otherwise."""
        cross_validated = is_cross_validated(self.splits)
        return Scoring(self.target.scores, self.model.level, self.include_seen, cross_validated)

    @property
    def label_column(self) -> str:
        columns = self.model.columns
        return columns.get("time_column") or columns.get("label_column", "")

    def metrics(self) -> dict[str, Any]:
        return formats.METRICS.read(self.folder / METRICS_FILE, dict[str, Any])
