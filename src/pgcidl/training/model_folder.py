"""`model/`: all that prediction needs, as JSON and safetensors. It names no slide and no path."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from pgcidl._atomic import write_bytes
from pgcidl._errors import PgcidlError
from pgcidl._records import read_record, write_json
from pgcidl._units import Tiling
from pgcidl.dataset.fingerprints import Fingerprints
from pgcidl.dataset.tables.rows import Level
from pgcidl.encoders.encoder import Encoder, load_pretrained
from pgcidl.encoders.spec import EncoderIdentity, EncoderSpec
from pgcidl.evaluation.calibration import Calibration, LabelledLogits
from pgcidl.evaluation.profile import Profile
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Task
from pgcidl.models.registry import build_model
from pgcidl.training.encoder_file import read_encoder_spec, write_encoder

FORMAT = 1
MODEL_FOLDER = "model"
_CARD_FILE = "model.json"


@dataclass(frozen=True)
class ModelCard:
    """`encoder` is the one given. End to end, each member stores its own trained copy."""

    model: str
    options: dict[str, Any]
    classes: list[str]
    normal_class: str | None
    encoder: EncoderIdentity
    tiling: Tiling
    end_to_end: bool
    members: int
    error_rate: float
    sensitivity: float | None
    task: str = "classification"
    level: Level = "slide"
    ordinal: bool = False
    precision: str = "float32"  # of the features that it learnt from
    trained_on: Fingerprints = field(default_factory=Fingerprints)

    @property
    def positive(self) -> int:
        """Of two classes, the one that a sensitivity refers to."""
        return 0 if self.classes[1] == self.normal_class else 1

    def untrained_classifier(self) -> Classifier:
        normal = None if self.normal_class is None else self.classes.index(self.normal_class)
        task = Task(self.encoder.width, len(self.classes), normal, self.ordinal)
        return Classifier(build_model(self.model, task, self.options))


@dataclass(frozen=True)
class UnseenSlides:
    """A member's logits on slides that it had not trained on, for calibration.

    `validation` calibrates it alone. All members' `out_of_fold` calibrate them together.
    `frequencies` are the classes' true shares, if training evened them out.
    """

    validation: list[LabelledLogits]
    out_of_fold: list[LabelledLogits]
    frequencies: list[float] | None = None


@dataclass(frozen=True)
class ModelFolder:
    """One member, numbered from 0, for each fold. `own_module` has the code of a user's encoder."""

    path: Path
    card: ModelCard
    own_module: EncoderSpec | None = None

    @classmethod
    def open(cls, run: Path) -> "ModelFolder":
        """`run` is the output of `train`, or its `model` folder alone."""
        for path in (run / MODEL_FOLDER, run):
            if (path / _CARD_FILE).is_file():
                return cls(path, read_record(path / _CARD_FILE, ModelCard, FORMAT))
        raise PgcidlError(
            f"{run} holds no finished model. Name the --out folder of `pgcidl train`; if that "
            "command was interrupted, run it again to finish."
        )

    def save_card(self) -> None:
        """Written after all members, so that a folder with a card is whole."""
        write_json(self.path / _CARD_FILE, dataclasses.asdict(self.card), FORMAT)

    def save_member(self, member: int, classifier: Classifier, unseen: UnseenSlides) -> None:
        write_json(self._file("calibration", member), dataclasses.asdict(unseen), FORMAT)
        _save(self._file("head", member), classifier.state_dict())

    def has_member(self, member: int) -> bool:
        return self._file("head", member).is_file()

    def files(self) -> list[Path]:
        """The card and all weights, or an error if one is missing."""
        parts = ("head", "calibration", "profile", *(["encoder"] if self.card.end_to_end else []))
        weights = [self._file(part, n) for n in range(self.card.members) for part in parts]
        for path in weights:
            if not path.is_file():
                raise PgcidlError(f"{path} is missing. Copy the whole model folder again.")
        return [self.path / _CARD_FILE, *weights]

    def classifier(self, member: int) -> Classifier:
        classifier = self.card.untrained_classifier()
        with _reading(path := self._file("head", member)):
            classifier.load_state_dict(load_file(path))
        return classifier.eval()

    def calibration(self, members: Sequence[int]) -> Calibration:
        """For a slide that these members predict together."""
        unseen = [read_record(self._file("calibration", n), UnseenSlides, FORMAT) for n in members]
        together = [slide for member in unseen for slide in member.out_of_fold]
        slides = unseen[0].validation if len(members) == 1 else together
        shares = [member.frequencies for member in unseen if member.frequencies]
        card, frequencies = self.card, np.mean(shares, axis=0).tolist() if shares else None
        return Calibration(slides, card.error_rate, card.sensitivity, card.positive, frequencies)

    def save_profile(self, member: int, profile: Profile | None) -> None:
        arrays = dataclasses.asdict(profile) if profile else {}
        _save(self._file("profile", member), {k: torch.from_numpy(v) for k, v in arrays.items()})

    def profile(self, member: int) -> Profile | None:
        with _reading(path := self._file("profile", member)):
            arrays = {name: tensor.numpy() for name, tensor in load_file(path).items()}
            return Profile(**arrays) if arrays else None

    def save_encoder(self, member: int | None, encoder: Encoder) -> None:
        write_encoder(self.encoder_file(member), encoder, self.card.tiling)

    def trained_encoder(self, member: int) -> Encoder:
        spec = read_encoder_spec(self.encoder_file(member), self.own_module)
        return load_pretrained(spec, self.card.tiling.tile_px)

    def encoder_file(self, member: int | None) -> Path:
        """With None: the one that all members share, if nobody could download it."""
        return (
            self.path / "encoder.safetensors" if member is None else self._file("encoder", member)
        )

    def _file(self, part: str, member: int) -> Path:
        return self.path / f"{part}-{member}.{'json' if part == 'calibration' else 'safetensors'}"


def _save(path: Path, weights: Mapping[str, torch.Tensor]) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    write_bytes(path, save(tensors, metadata={"pgcidl_format": str(FORMAT)}))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError, TypeError) as error:
        raise PgcidlError(
            f"{path} is damaged or from another model. Copy the whole model folder again."
        ) from error
