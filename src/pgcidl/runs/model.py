"""A run's `model/` folder: all that prediction needs. It names no slide and no path."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from pgcidl._atomic import write_bytes
from pgcidl._errors import PgcidlError
from pgcidl._notices import DIVIDED_PATIENTS, Notice
from pgcidl.encoders.encoder import Encoder
from pgcidl.evaluation.calibration import CalibrationSource, HeldOut, LabelledLogits, OperatingPoint
from pgcidl.evaluation.profile import Profile
from pgcidl.features.space import FeatureSpace, StoredEncoder, write_encoder
from pgcidl.features.tissue_types import TissueTypes
from pgcidl.formats import MODEL, storable
from pgcidl.models.abilities import FollowsAnswer
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import SlideModel
from pgcidl.models.covariates import CovariateModel
from pgcidl.models.own import OwnModel, OwnSlideModel
from pgcidl.models.registry import model_class
from pgcidl.runs.card import CARD_FILE, TESTED_FILE, ModelCard, Tested
from pgcidl.runs.layout import MODEL_FOLDER, refuse_several_targets
from pgcidl.settings import ComputeSettings, ModelChoice
from pgcidl.targets.base import Calibrator

_FORMAT_KEY = "pgcidl_format"

_TYPES_FILE = "tissue-types.safetensors"


@dataclass(frozen=True)
class HeldOutLogits:
    """One fold's logits on slides that it had not trained on, for calibration.

    `validation` calibrates the fold alone, and all folds' `out_of_fold` calibrate them together.
    `score_limit` ends its heatmaps' colour scale. It and the sources are None in format 1, and a
    source also if there are no such slides. The others are as in `HeldOut`.
    """

    validation: list[LabelledLogits]
    out_of_fold: list[LabelledLogits]
    frequencies: list[float] | None
    training: list[LabelledLogits]
    score_limit: float | None
    validation_source: CalibrationSource | None
    out_of_fold_source: CalibrationSource | None


@dataclass(frozen=True)
class ModelFolder:
    """Reads and writes the files of one model. Folds are numbered from 0."""

    path: Path
    card: ModelCard

    @classmethod
    def open(cls, run: Path) -> "ModelFolder":
        """Open the output folder of `train`, or its `model` folder alone."""
        for path in (run / MODEL_FOLDER, run):
            if (path / CARD_FILE).is_file():
                return cls(path, ModelCard.read(path))
        refuse_several_targets(run)
        raise PgcidlError(
            f"{run} holds no finished model. Name the --out folder of `pgcidl train`; if that "
            "command was interrupted, run it again to finish."
        )

    def given(self, model: ModelChoice | None) -> "ModelFolder":
        """The folder with the user's module, of which it holds only the weights."""
        if not callable(model):
            return self
        if self.kind is not OwnSlideModel:
            raise PgcidlError(f"The model is {self.card.model}, not a module. Leave `model` out.")
        return replace(self, card=replace(self.card, model=OwnModel.of(model, self.card.model)))

    @property
    def kind(self) -> type[SlideModel]:
        return model_class(self.card.model, self.card.target.is_number)

    @property
    def operating_point(self) -> OperatingPoint:
        sensitivity = self.card.sensitivity
        if not issubclass(self.kind, FollowsAnswer):
            return OperatingPoint(sensitivity)
        false_alarms = None if sensitivity else self.card.options.get("false_alarms")
        return OperatingPoint(sensitivity, false_alarms, moves_answer=True)

    def matching(self, compute: ComputeSettings) -> ComputeSettings:
        """A model that learnt from float32 features gets them, unless others are asked for."""
        is_open = not compute.precision and self.card.precision == "float32"
        return replace(compute, precision="float32") if is_open else compute

    def save_fold(
        self, fold_index: int, head: Classifier, logits: HeldOutLogits, profile: Profile | None
    ) -> None:
        arrays = {name: torch.from_numpy(v) for name, v in vars(profile).items()} if profile else {}
        _save(self._file("profile", fold_index), arrays)
        MODEL.write(self._file("calibration", fold_index), asdict(logits))
        if isinstance(head.head, OwnSlideModel):
            head.head.note_trial()
        _save(self._file("head", fold_index), head.state_dict())  # last: it marks the fold as done

    def save_tissue_types(self, types: TissueTypes) -> None:
        arrays = {name: torch.from_numpy(values) for name, values in vars(types).items()}
        _save(self.path / _TYPES_FILE, arrays)

    def tissue_types(self) -> TissueTypes | None:
        """The types of its training slides, if it was trained with maps on frozen features."""
        path = self.path / _TYPES_FILE
        if not path.is_file():
            return None
        with _reading(path) as tensors:
            return TissueTypes(**{name: tensor.numpy() for name, tensor in tensors.items()})

    def tested(self) -> Tested | None:
        """Its held-out score, which a model of the first release does not have."""
        path = self.path / TESTED_FILE
        return MODEL.read(path, Tested) if path.is_file() else None

    def caveats(self) -> list[Notice]:
        """What its training and its test said against relying on it."""
        tested = self.tested()
        found = [DIVIDED_PATIENTS] if self.card.divided_patients else []
        found += tested.caveats if tested else ()
        return [
            replace(caveat, text=f"A warning from the model's training: {caveat.text}", remedy="")
            for caveat in {caveat.code: caveat for caveat in found}.values()
        ]

    def save_covariates(self, fold_index: int, model: CovariateModel) -> None:
        MODEL.write(self._file("covariates", fold_index), asdict(model))

    def covariates(self, fold_index: int) -> CovariateModel:
        return MODEL.read(self._file("covariates", fold_index), CovariateModel)

    def has_fold(self, fold_index: int) -> bool:
        """Whether all its files are there and whole."""
        try:
            self.classifier(fold_index)
            self.profile(fold_index)
            self._held_out([fold_index])
            if "covariates" in self.card.columns:
                self.covariates(fold_index)
            if self.card.end_to_end:
                with _reading(self._file("encoder", fold_index)):
                    pass
        except (PgcidlError, OSError):
            return False
        return True

    def save_encoder(self, fold_index: int | None, encoder: Encoder) -> None:
        """Save a fold's trained encoder or, with None, the frozen one that all folds share."""
        write_encoder(self._file("encoder", fold_index), encoder, self.card.tiling)

    def files(self) -> list[Path]:
        """The card and all weights, or an error if one is missing."""
        parts = ["head", "calibration", "profile"]
        if self.card.end_to_end:
            parts.append("encoder")
        if "covariates" in self.card.columns:
            parts.append("covariates")
        weights = [self._file(part, n) for n in range(self.card.members) for part in parts]
        for path in weights:
            if not path.is_file():
                raise PgcidlError(f"{path} is missing. Copy the whole model folder again.")
        return [self.path / CARD_FILE, *weights]

    @property
    def encoder(self) -> StoredEncoder:
        card = self.card
        trained = tuple(self._file("encoder", n) for n in range(card.members) if card.end_to_end)
        space = FeatureSpace(card.encoder, card.tiling)
        return StoredEncoder(space, trained, self._file("encoder", None))

    def classifier(self, fold_index: int) -> Classifier:
        classifier = self.card.untrained_classifier()
        with _reading(self._file("head", fold_index)) as tensors:
            if isinstance(classifier.head, OwnSlideModel):
                classifier.head.check_weights(tensors, "head.")
            classifier.load_state_dict(tensors)
        return classifier.eval()

    def profile(self, fold_index: int) -> Profile | None:
        with _reading(self._file("profile", fold_index)) as tensors:
            return Profile(**{name: t.numpy() for name, t in tensors.items()}) if tensors else None

    def _held_out(self, fold_indices: Iterable[int]) -> list[HeldOutLogits]:
        return [MODEL.read(self._file("calibration", n), HeldOutLogits) for n in fold_indices]

    def calibration_source(self, groups: Iterable[Sequence[int]]) -> CalibrationSource | None:
        """What can be said of the calibration of all these groups of folds."""
        sources = [
            fold.validation_source if len(group) == 1 else fold.out_of_fold_source
            for group in groups
            for fold in self._held_out(group)
        ]
        return min(filter(None, sources), key=lambda source: source.has_new_sites, default=None)

    def calibration(self, fold_indices: Sequence[int]) -> Calibrator:
        """The calibration for a slide that these folds predict together."""
        return self.calibration_of(self._held_out(fold_indices))

    def calibration_of(self, folds: Sequence[HeldOutLogits]) -> Calibrator:
        together = [slide for fold in folds for slide in fold.out_of_fold]
        slides = folds[0].validation if len(folds) == 1 else together
        shares = [fold.frequencies for fold in folds if fold.frequencies]
        frequencies = np.mean(shares, axis=0).tolist() if shares else None
        held_out = HeldOut(slides, frequencies, [bag for fold in folds for bag in fold.training])
        objective = self.card.target.objective
        return objective.calibrate(held_out, self.card.error_rate, self.operating_point)

    def score_limit(self) -> float | None:
        """Where the colour scale of all the folds' heatmaps ends."""
        limits = [fold.score_limit for fold in self._held_out(range(self.card.members))]
        return float(f"{np.mean(np.array(limits)):.2g}") if all(limits) else None

    def _file(self, part: str, fold_index: int | None) -> Path:
        stem = part if fold_index is None else f"{part}-{fold_index}"
        suffix = "json" if part in ("calibration", "covariates") else "safetensors"
        return self.path / f"{stem}.{suffix}"


def _save(path: Path, weights: Mapping[str, torch.Tensor]) -> None:
    write_bytes(path, save(storable(weights), metadata={_FORMAT_KEY: str(MODEL.version)}))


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
