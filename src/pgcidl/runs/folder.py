"""An output folder and its `run.json`, the record of what ran."""

import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pgcidl import formats
from pgcidl._csv import read_csv
from pgcidl._errors import PgcidlError
from pgcidl.dataset.folds import Fold, is_cross_validated
from pgcidl.evaluation.predictions import Prediction
from pgcidl.runs.fingerprints import Fingerprints
from pgcidl.runs.history import Epoch
from pgcidl.runs.layout import (
    INPUTS_FILE,
    METRICS_FILE,
    REPORT_FILE,
    RUN_FILE,
    refuse_several_targets,
    slide_folder,
)
from pgcidl.runs.result import Result
from pgcidl.runs.scoring import Score, Scoring
from pgcidl.runs.slide import SlideResult
from pgcidl.runs.tables import NO_FAILURES, read_predictions
from pgcidl.targets.base import Target
from pgcidl.targets.registry import stored_target, stored_values

_LIBRARIES = ("pgcidl", "torch", "timm", "numpy", "pillow", "openslide-python", "openslide-bin")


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
    false_alarms: float | None = None  # the share of normal slides that may be called lesions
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
    cross_validates: bool = False  # the model does, on frozen features
    map_follows_answer: bool = False
    has_fine_maps: bool = False
    hashes_feature_files: bool = False  # its digests were made so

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

    @property
    def is_calibrated_within(self) -> bool:
        """Whether inner folds stood in for validation slides."""
        return self.cross_validates and all(f.val_is_borrowed or not f.val for f in self.splits)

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
