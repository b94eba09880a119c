"""A target in three parts: its labels, the objective that learns them, and their scores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from pgcidl._errors import PgcidlError
from pgcidl._notices import Notice, Notices
from pgcidl.evaluation.calibration import HeldOut, LabelledLogits, OperatingPoint
from pgcidl.evaluation.intervals import Statistic, Values
from pgcidl.evaluation.scores import Scores
from pgcidl.models.maps import FACTORS
from pgcidl.results.answers import Answer, Truth
from pgcidl.settings import TargetSettings

if TYPE_CHECKING:  # it imports PyTorch, which `inspect` must not wait for
    from pgcidl.models.contract import Task

NUMBER_OUTPUT = "value"


@dataclass(frozen=True)
class Labels(ABC):
    """A kind of label, with what the training slides showed of it. Its fields are stored.

    `family` is the `task` of `model.json`, and names the report's template. `options` has the
    `TargetSettings` that this kind takes.
    """

    family: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    is_number: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def learn(cls, labels: list[str], settings: TargetSettings, notices: Notices) -> Self:
        """Check the labels of the slides outside the test split, and learn what they can be."""

    @abstractmethod
    def target(self) -> Target:
        """These labels, with their objective and their scores."""

    @abstractmethod
    def parse(self, label: str) -> Truth | None:
        """A table's label as a typed value. None means that the slide cannot be scored."""

    def spelling(self, label: str) -> str:
        """The label as the outputs spell it."""
        return label

    @classmethod
    def display_label(cls, label: str) -> str:
        return label

    @classmethod
    def is_wanted(cls, label: str, settings: TargetSettings) -> bool:
        """Whether a slide with this label takes part in training."""
        return True

    def worst(self, labels: Collection[str]) -> str:
        """A patient's label where the slides' differ, or "" if this kind has no rule for that."""
        return ""

    @classmethod
    def strata(cls, labels: Sequence[str]) -> list[str]:
        """Each label's group among these labels. Splits spread each group evenly over the folds."""
        return list(labels)

    def check_fold(self, title: str, training: Sequence[str], test: Sequence[str] | None) -> None:
        """Refuse a fold whose labels leave nothing to learn or, where they are given, to test."""
        return

    @abstractmethod
    def count(self, labels: Sequence[str]) -> str:
        """Summarise some labels in a few words."""

    def announce(self, labels: Sequence[str], level: str) -> Iterator[str]:
        """The lines that tell the user how the labels were understood."""
        yield f"Labels of the {level}s: {self.count(labels)}."

    @abstractmethod
    def cells(self, label: str, answer: Any | None, of_patient: bool = False) -> dict[str, object]:
        """A row's further cells in `predictions.csv` or `patients.csv`. Unknown ones are None."""

    @abstractmethod
    def read_answer(self, row: Mapping[str, str]) -> Answer:
        """The answer in a row of `predictions.csv`."""


class Calibrator(ABC):
    """Turns a model's logits into answers. The defaults are those of a model with one output.

    Its methods take *shifted* logits, which are the model's times `gain`, plus `shift`.
    """

    @property
    def gain(self) -> float:
        return 1.0

    @property
    @abstractmethod
    def shift(self) -> Values | float: ...

    def shifted(self, logits: Values) -> Values:
        return self.gain * logits + self.shift

    @abstractmethod
    def answer(self, logits: Values) -> Answer: ...

    def values(self, logits: Values) -> Values:
        """The `values` of the answer for each row of logits: (M, outputs) -> the same."""
        return logits

    def uncalibrated_values(self, logits: Values) -> Values:
        """The values to score from the unshifted logits of another model of the same labels."""
        return logits

    def decide(self, logits: Values) -> int:
        """The index of the output that the answer names."""
        return 0

    def heatmap_output(self, logits: Values) -> int:
        """The index of the output that a slide's heatmap shows."""
        return 0

    def score_threshold(self, output: int) -> float | None:
        """The unshifted logit from which an output is the answer, where that is one number."""
        return None

    def shortfalls(self) -> list[Notice]:
        """What the calibration slides are too few to give."""
        return []


class Validation(NamedTuple):
    """An epoch's scores on the validation slides. The epoch with the highest `merit` is kept."""

    loss: float | None = None
    accuracy: float | None = None
    merit: float = 0.0


class Objective(ABC):
    """How a model learns a kind of label, and how its logits are calibrated.

    For the methods, `description` says how it learns, and `calibrated` what held-out slides set.
    """

    description: ClassVar[str] = ""
    calibrated: ClassVar[str] = ""

    @abstractmethod
    def task(self, in_features: int) -> Task:
        """What a model is built for, including the loss of a slide's logits."""

    def for_loss(self, truths: Sequence[Truth], training: Sequence[Truth]) -> list[Truth]:
        """The truths as the loss takes them, on a scale that only those of `training` decide."""
        return list(truths)

    @abstractmethod
    def validate(self, slides: Sequence[LabelledLogits], criterion: Sequence[str]) -> Validation:
        """Score at least one validation slide. `criterion` names the metrics that give merit."""

    def training_logits(
        self, truths: Sequence[Truth], logits: Callable[[], Sequence[list[float]]]
    ) -> list[LabelledLogits]:
        """What calibration needs of a fold's training bags. Their `logits` may be costly."""
        return []

    def frequencies(self, truths: Sequence[Truth]) -> list[float] | None:
        """The true shares of the strata, for calibration to restore after balanced training."""
        return None

    @abstractmethod
    def calibrate(self, held_out: HeldOut, error_rate: float, point: OperatingPoint) -> Calibrator:
        """Fit the calibration on slides that the model did not train on."""


@dataclass(frozen=True)
class NumberObjective(Objective):
    """An objective with one output. A model that chooses its epoch by a metric goes by `merit`."""

    merit: Statistic

    def validate(self, slides: Sequence[LabelledLogits], criterion: Sequence[str]) -> Validation:
        import torch

        logits = np.array([slide.logits for slide in slides])
        truth = np.array([slide.label for slide in slides])
        loss = self.task(1).loss(torch.from_numpy(logits), torch.from_numpy(truth))
        if not criterion:
            return Validation(float(loss))
        merit = self.merit(np.ones((1, len(truth))), truth, logits)[0]
        return Validation(float(loss), merit=float(np.nan_to_num(merit, nan=-1)))


@dataclass(frozen=True)
class Target:
    """What a run predicts. `outputs` names each of the model's logits.

    `number_name` is what readers call a model's one output, such as "risk". `normal_class` is the
    label that means no lesion. A map `shows_tumour` if normal slides or outlines taught it that.
    """

    labels: Labels
    objective: Objective
    scores: Scores
    answer_type: type[Answer]
    outputs: tuple[str, ...] = (NUMBER_OUTPUT,)
    number_name: str = ""
    normal_class: str | None = None
    shows_tumour: bool = False

    def __str__(self) -> str:
        return str(self.labels)

    @property
    def is_number(self) -> bool:
        return self.labels.is_number

    @property
    def factors(self) -> tuple[str, str, str]:
        """The names of the three groups of tiles."""
        return ("raises", "lowers", "neutral") if self.is_number else FACTORS

    def check_sensitivity(self, sensitivity: float | None) -> None:
        if sensitivity is not None and len(self.outputs) != 2:
            found = self.labels.family if self.is_number else len(self.outputs)
            raise PgcidlError(f"--sensitivity is for two classes, not {found}. Leave it out.")
