"""A run's `model/` folder: all that prediction needs. It names no slide and no path."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from pgcidl._atomic import write_bytes
from pgcidl._errors import PgcidlError
from pgcidl._units import Tiling
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.spec import EncoderIdentity
from pgcidl.evaluation.calibration import HeldOut, LabelledLogits, OperatingPoint
from pgcidl.evaluation.profile import Profile
from pgcidl.features.encoder_file import write_encoder
from pgcidl.features.space import FeatureSpace, StoredEncoder
from pgcidl.formats import MODEL
from pgcidl.models.abilities import FollowsAnswer
from pgcidl.models.classifier import Classifier
from pgcidl.models.covariates import CovariateModel
from pgcidl.models.registry import build_model, model_class
from pgcidl.runs.fingerprints import Fingerprints
from pgcidl.runs.layout import MODEL_FOLDER, refuse_several_targets
from pgcidl.runs.scoring import Score
from pgcidl.settings import Level
from pgcidl.targets.base import Calibrator, Target
from pgcidl.targets.registry import stored_target, stored_values

_CARD_FILE, _TESTED_FILE, _FORMAT_KEY = "model.json", "tested.json", "pgcidl_format"


@dataclass(frozen=True)
class ModelCard:
    """The content of `model.json`. `members` is the number of folds, each with its own head.

    `encoder` is the one that training was given. End to end, each fold stores a trained copy.
    `columns` has the options that named the table's columns, by the options' names.
    """

    model: str
    options: dict[str, Any]
    target: Target
    encoder: EncoderIdentity
    tiling: Tiling
    end_to_end: bool
    members: int
    error_rate: float
    sensitivity: float | None
    level: Level = "slide"
    precision: str = "float32"  # of the features that it learnt from
    trained_on: Fingerprints = field(default_factory=Fingerprints)
    columns: dict[str, Any] = field(default_factory=dict)
    divided_patients: int = 0  # by its splits, which flatters its run's scores

    @property
    def operating_point(self) -> OperatingPoint:
        if not issubclass(model_class(self.model, self.target.is_number), FollowsAnswer):
            return OperatingPoint(self.sensitivity)
        false_alarms = None if self.sensitivity else self.options.get("false_alarms")
        return OperatingPoint(self.sensitivity, false_alarms, moves_answer=True)

    def untrained_classifier(self) -> Classifier:
        task = self.target.task(self.encoder.width)
        return Classifier(build_model(self.model, task, self.options))


@dataclass(frozen=True)
class HeldOutLogits:
    """One fold's logits on slides that it had not trained on, for calibration.

    `validation` calibrates the fold alone, and all folds' `out_of_fold` calibrate them together.
    `score_limit` ends its heatmaps' colour scale, unless it was stored in format 1. The others are
    as in `HeldOut`.
    """

    validation: list[LabelledLogits]
    out_of_fold: list[LabelledLogits]
    frequencies: list[float] | None
    training: list[LabelledLogits]
    score_limit: float | None


@dataclass(frozen=True)
class ModelFolder:
    """Reads and writes the files of one model. Folds are numbered from 0."""

    path: Path
    card: ModelCard

    @classmethod
    def open(cls, run: Path) -> "ModelFolder":
        """Open the output folder of `train`, or its `model` folder alone."""
        for path in (run / MODEL_FOLDER, run):
            if (file := path / _CARD_FILE).is_file():
                card = MODEL.read(file, ModelCard, lambda c: c | {"target": stored_target(c)})
                return cls(path, card)
        refuse_several_targets(run)
        raise PgcidlError(
            f"{run} holds no finished model. Name the --out folder of `pgcidl train`; if that "
            "command was interrupted, run it again to finish."
        )

    def save_card(self) -> None:
        """Call this after all folds are saved, so that a folder with a card is whole."""
        content = {name: value for name, value in asdict(self.card).items() if name != "target"}
        MODEL.write(self.path / _CARD_FILE, content | stored_values(self.card.target))

    def save_fold(
        self, fold_index: int, head: Classifier, logits: HeldOutLogits, profile: Profile | None
    ) -> None:
        arrays = {name: torch.from_numpy(v) for name, v in vars(profile).items()} if profile else {}
        _save(self._file("profile", fold_index), arrays)
        MODEL.write(self._file("calibration", fold_index), asdict(logits))
        _save(self._file("head", fold_index), head.state_dict())  # last: it marks the fold as done

    def save_tested(self, score: Score | None) -> None:
        if score:
            MODEL.write(self.path / _TESTED_FILE, asdict(score))

    def tested(self) -> Score | None:
        """Its held-out score, which a model of the first release does not have."""
        return MODEL.read(path, Score) if (path := self.path / _TESTED_FILE).is_file() else None

    def save_covariates(self, fold_index: int, model: CovariateModel) -> None:
        MODEL.write(self._file("covariates", fold_index), asdict(model))

    def covariates(self, fold_index: int) -> CovariateModel:
        return MODEL.read(self._file("covariates", fold_index), CovariateModel)

    def has_fold(self, fold_index: int) -> bool:
        """Whether all its files are there and whole."""
        try:
            self.classifier(fold_index), self.profile(fold_index)
            MODEL.read(self._file("calibration", fold_index), HeldOutLogits)
        except (PgcidlError, OSError):
            return False
        return True

    def save_encoder(self, fold_index: int | None, encoder: Encoder) -> None:
        """Save a fold's trained encoder or, with None, the frozen one that all folds share."""
        write_encoder(self._file("encoder", fold_index), encoder, self.card.tiling)

    def files(self) -> list[Path]:
        """The card and all weights, or an error if one is missing."""
        parts = ("head", "calibration", "profile", *(["encoder"] if self.card.end_to_end else []))
        parts += ("covariates",) * ("covariates" in self.card.columns)
        weights = [self._file(part, n) for n in range(self.card.members) for part in parts]
        for path in weights:
            if not path.is_file():
                raise PgcidlError(f"{path} is missing. Copy the whole model folder again.")
        return [self.path / _CARD_FILE, *weights]

    @property
    def encoder(self) -> StoredEncoder:
        card = self.card
        trained = tuple(self._file("encoder", n) for n in range(card.members) if card.end_to_end)
        space = FeatureSpace(card.encoder, card.tiling)
        return StoredEncoder(space, trained, self._file("encoder", None))

    def classifier(self, fold_index: int) -> Classifier:
        classifier = self.card.untrained_classifier()
        with _reading(self._file("head", fold_index)) as tensors:
            classifier.load_state_dict(tensors)
        return classifier.eval()

    def profile(self, fold_index: int) -> Profile | None:
        with _reading(self._file("profile", fold_index)) as tensors:
            return Profile(**{name: t.numpy() for name, t in tensors.items()}) if tensors else None

    def calibration(self, fold_indices: Sequence[int]) -> Calibrator:
        """The calibration for a slide that these folds predict together."""
        folds = [MODEL.read(self._file("calibration", n), HeldOutLogits) for n in fold_indices]
        together = [slide for fold in folds for slide in fold.out_of_fold]
        slides = folds[0].validation if len(folds) == 1 else together
        shares = [fold.frequencies for fold in folds if fold.frequencies]
        card, frequencies = self.card, np.mean(shares, axis=0).tolist() if shares else None
        held_out = HeldOut(slides, frequencies, [bag for fold in folds for bag in fold.training])
        return card.target.calibrate(held_out, card.error_rate, card.operating_point)

    def score_limit(self) -> float | None:
        """Where the colour scale of all the folds' heatmaps ends."""
        files = (self._file("calibration", index) for index in range(self.card.members))
        limits = [MODEL.read(file, HeldOutLogits).score_limit for file in files]
        return float(f"{np.mean(np.array(limits)):.2g}") if all(limits) else None

    def _file(self, part: str, fold_index: int | None) -> Path:
        stem = part if fold_index is None else f"{part}-{fold_index}"
        suffix = "json" if part in ("calibration", "covariates") else "safetensors"
        return self.path / f"{stem}.{suffix}"


def _save(path: Path, weights: Mapping[str, torch.Tensor]) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    write_bytes(path, save(tensors, metadata={_FORMAT_KEY: str(MODEL.version)}))


@contextmanager
def _reading(path: Path) -> Iterator[dict[str, torch.Tensor]]:
    """Yield a file's tensors. If they cannot be read or used, the error names the file."""
    try:
        with safe_open(path, "pt") as file:
            MODEL.refuse_newer(int((file.metadata() or {}).get(_FORMAT_KEY, 1)), path)
        yield load_file(path)
    except (OSError, SafetensorError, RuntimeError, TypeError, ValueError) as error:
        raise PgcidlError(
            f"{path} is damaged or from another model. Copy the whole model folder again."
        ) from error
