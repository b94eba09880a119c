"""What a stored model says of itself: `model.json` and `tested.json`. They name no one."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import InstanceOf

from pgcidl._names import spelling_key
from pgcidl._notices import Notice
from pgcidl._units import Tiling
from pgcidl.encoders.spec import EncoderIdentity
from pgcidl.formats import MODEL, entries
from pgcidl.outlines.regions import shares_tissue, slide_of
from pgcidl.results.answers import SEEN_PATIENT, SEEN_SLIDE
from pgcidl.settings import Level
from pgcidl.targets.base import Target
from pgcidl.targets.registry import stored_target, stored_values

if TYPE_CHECKING:  # it imports PyTorch, which `evaluate` must not wait for
    from pgcidl.models.classifier import Classifier

CARD_FILE = "model.json"
TESTED_FILE = "tested.json"
_TRIAL_TILES = 101  # in the bag that tries a user's module. No other axis is likely to be as long.
_ROUNDS = 5000  # ids are short, so trying all of them must at least be slow


@dataclass(frozen=True)
class Fingerprints:
    """Hashes of the training slides' content, and salted hashes of their patients' ids."""

    salt: str = ""
    slides: tuple[str, ...] = ()
    patients: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, slides: Iterable[str], patient_ids: Iterable[str], threads: int = 1
    ) -> Fingerprints:
        ordered = tuple(sorted(set(slides)))
        salt = hashlib.sha256("".join(ordered).encode()).hexdigest()
        with ThreadPoolExecutor(threads) as pool:
            patients = sorted(pool.map(partial(_hidden, salt=salt), set(patient_ids) - {""}))
        return cls(salt, ordered, tuple(patients))

    def overlap(self, slide: str, patient_id: str) -> str:
        """Say what the model has seen: `SEEN_SLIDE`, `SEEN_PATIENT`, or nothing.

        Another region of a training slide is of the same patient, unless their ids say otherwise.
        """
        same_slide = self._by_slide.get(slide_of(slide), [])
        if shares_tissue(slide, same_slide):
            return SEEN_SLIDE
        if same_slide and not (self.patients and patient_id):
            return SEEN_PATIENT
        known = self.patients and patient_id and _hidden(patient_id, self.salt) in self.patients
        return SEEN_PATIENT if known else ""

    @cached_property
    def _by_slide(self) -> dict[str, list[str]]:
        return {slide: list(found) for slide, found in groupby(sorted(self.slides), slide_of)}


@lru_cache(2**16)  # several targets of one cohort have the same patients
def _hidden(patient_id: str, salt: str) -> str:
    text = spelling_key(patient_id).encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", text, salt.encode(), _ROUNDS).hex()


@dataclass(frozen=True)
class Tested:
    """A run's main score by its title, on `count` slides or patients as `level` says.

    `caveats` are the notices about the model that its test gave. With `has_later_table`, the
    labels were those of `evaluate`.
    """

    name: str
    value: float
    ci: list[float] | None
    count: int
    patients: int
    level: str
    caveats: tuple[Notice, ...] = ()
    has_later_table: bool = False


@dataclass(frozen=True)
class ModelCard:
    """The content of `model.json`. `members` is the number of folds, each with its own head.

    `encoder` is the one that training was given. End to end, each fold stores a trained copy.
    `columns` has the options that named the table's columns, by the options' names.
    """

    model: str
    options: dict[str, Any]
    target: InstanceOf[Target]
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

    @classmethod
    def read(cls, folder: Path) -> ModelCard:
        return MODEL.read(folder / CARD_FILE, cls, lambda c: c | {"target": stored_target(c)})

    def write(self, folder: Path) -> None:
        content = entries(self)
        del content["target"]
        MODEL.write(folder / CARD_FILE, content | stored_values(self.target))

    def untrained_classifier(self) -> Classifier:
        return untrained_classifier(self.model, self.options, self.target, self.encoder, self.level)


def untrained_classifier(
    model: str,
    options: Mapping[str, object],
    target: Target,
    encoder: EncoderIdentity,
    level: Level,
) -> Classifier:
    from pgcidl.models.classifier import Classifier
    from pgcidl.models.own import PREFIX, OwnSlideModel
    from pgcidl.models.registry import build_model, model_options

    task = target.objective.task(encoder.width)
    if not model.startswith(PREFIX):
        return Classifier(build_model(model, task, options))
    tiles = 1 if encoder.is_embedding and level == "slide" else _TRIAL_TILES
    return Classifier(OwnSlideModel(task, model_options(model, options), model, tiles))
