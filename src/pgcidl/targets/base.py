"""The interface of a target: all that depends on what is predicted."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl.evaluation.calibration import HeldOut, LabelledLogits, OperatingPoint
from pgcidl.evaluation.intervals import Estimate, estimate
from pgcidl.evaluation.metrics import Metric, Values
from pgcidl.evaluation.predictions import Answer, Prediction, patient_numbers
from pgcidl.models.maps import FACTORS
from pgcidl.settings import TargetSettings

if TYPE_CHECKING:  # it imports PyTorch, which `inspect` must not wait for
    from pgcidl.models.contract import Task

Truth = Any  # a label as the loss and the metrics take it, such as a class's index


class Validation(NamedTuple):
    """An epoch's scores on the validation slides. The epoch with the highest `merit` is kept."""

    loss: float | None = None
    accuracy: float | None = None
    merit: float = 0.0


class Calibrator(Protocol):
    """What a target fits on held-out slides. Logits are taken times `gain`, plus `shift`."""

    @property
    def gain(self) -> float: ...

    @property
    def shift(self) -> Values | float: ...

    def shortfalls(self) -> list[str]: ...


@dataclass(frozen=True)
class Target(ABC):
    """What a run predicts. A subclass's fields are stored in `run.json` and `model.json`.

    `family` is the `task` of `model.json`, and names the report's template. `headlines` has the
    title of each metric that a reader sees first. Models are `compared` by some of them, the last
    of which is the main one, with the value `chance` for a useless model, and a `meaning` for a
    reader who has not met it. `factors` names the three groups of tiles, and `options` the
    settings that only this kind takes.
    """

    family: ClassVar[str]
    answer_type: ClassVar[type[Answer]]
    metrics: ClassVar[Mapping[str, Metric]]
    headlines: ClassVar[dict[str, str]]
    compared: ClassVar[tuple[str, ...]]
    meaning: ClassVar[str]
    chance: ClassVar[float] = 0.5
    is_number: ClassVar[bool] = False
    factors: ClassVar[tuple[str, str, str]] = FACTORS
    options: ClassVar[tuple[str, ...]] = ()

    @property
    def main_metric(self) -> str:
        return self.compared[-1]

    # Parsing and strata

    @classmethod
    def check_settings(cls, settings: TargetSettings) -> None:
        """Refuse options that belong to another kind."""
        for name, needed in (("horizon", "--time-column"), ("worst_slide", "--ordinal")):
            if getattr(settings, name) and name not in cls.options:
                raise PgcidlError(f"--{name.replace('_', '-')} needs {needed}.")

    @classmethod
    def wants(cls, label: str, settings: TargetSettings) -> bool:
        """Whether a slide with this label takes part in training."""
        return True

    @classmethod
    @abstractmethod
    def from_labels(cls, labels: list[str], settings: TargetSettings, warnings: Warnings) -> Self:
        """Check the labels of the slides outside the test split, and learn what they can be."""

    @abstractmethod
    def truth(self, label: str) -> Truth | None:
        """Parse a label. None means that the slide cannot be scored."""

    def spelling(self, label: str) -> str:
        """The label as the outputs spell it."""
        return label

    @classmethod
    def spoken(cls, label: str) -> str:
        """The label as a reader is shown it."""
        return label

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

    @property
    def has_normal_label(self) -> bool:
        """Whether some label means no lesion."""
        return False

    @property
    def shows_tumour(self) -> bool:
        """Whether the map can be said to show tumour: by normal slides, or by outlines."""
        return False

    def means_no_lesion(self, label: str) -> bool:
        return False

    @abstractmethod
    def count(self, labels: Sequence[str]) -> str:
        """Summarise some labels in a few words."""

    def announce(self, labels: Sequence[str], level: str) -> Iterator[str]:
        """The lines that tell the user how the labels were understood."""
        yield f"Labels of the {level}s: {self.count(labels)}."

    # Loss and calibration

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """The name of each of the model's logits."""

    def output_name(self, output: str) -> str:
        """What a reader calls an output."""
        return output

    @abstractmethod
    def task(self, in_features: int) -> Task:
        """What a model is built for, including the loss of a slide's logits."""

    def for_loss(self, truths: Sequence[Truth], training: Sequence[Truth]) -> list[Truth]:
        """The truths as the loss takes them, on a scale that only those of `training` decide."""
        return list(truths)

    def remembered(
        self, truths: Sequence[Truth], logits: Callable[[], Sequence[list[float]]]
    ) -> list[LabelledLogits]:
        """What calibration needs of a fold's training bags. Their `logits` may be costly."""
        return []

    @abstractmethod
    def validate(self, slides: Sequence[LabelledLogits], criterion: Sequence[str]) -> Validation:
        """Score at least one validation slide. `criterion` names the metrics that give merit."""

    def frequencies(self, truths: Sequence[Truth]) -> list[float] | None:
        """The true shares of the strata, for calibration to restore after balanced training."""
        return None

    def check_sensitivity(self, sensitivity: float | None) -> None:
        """Refuse a `--sensitivity` that this target cannot give."""
        if sensitivity is not None:
            raise PgcidlError(
                f"--sensitivity needs two classes, and there are {len(self.outputs)}. Leave it out."
            )

    @abstractmethod
    def calibrate(self, held_out: HeldOut, error_rate: float, point: OperatingPoint) -> Calibrator:
        """Fit the calibration on slides that the model did not train on."""

    @abstractmethod
    def answer(self, logits: Values, calibration: Any) -> Answer:
        """Turn shifted logits into an answer, with the result of `calibrate`."""

    @abstractmethod
    def calibrated(self, logits: Values, calibration: Any) -> Values:
        """The `values` of the answer for each row of shifted logits: (M, outputs) -> the same."""

    @abstractmethod
    def plain_values(self, logits: Values, calibration: Any) -> Values:
        """The values to score from the logits of another model of the same labels."""

    def decide(self, logits: Values, calibration: Any) -> int:
        """The index of the output that the answer names, from shifted logits."""
        return 0

    def score_threshold(self, output: int, calibration: Any) -> float | None:
        """The unshifted logit from which an output is the answer, where that is one number."""
        return None

    def heatmap_output(self, logits: Values, calibration: Any) -> int:
        """The index of the output that a slide's heatmap shows."""
        return 0

    def by_output(self, values: Values) -> dict[str, float]:
        return dict(zip(self.outputs, values.tolist(), strict=True))

    # Columns

    def label_cells(self, label: str) -> dict[str, object]:
        """Further cells that spell out a label."""
        return {}

    @abstractmethod
    def cells(self, answer: Any | None, *, of_patient: bool = False) -> dict[str, object]:
        """An answer's cells in `predictions.csv` or `patients.csv`. Without one, all are None."""

    @abstractmethod
    def read_cells(self, row: Mapping[str, str]) -> Answer:
        """The answer in a row of `predictions.csv`."""

    @abstractmethod
    def joined(self, answers: Sequence[Any]) -> Answer:
        """A patient's answer, from those of the slides."""

    def joined_label(self, labels: Collection[str]) -> str:
        """A patient's label, from the different ones of the slides."""
        return next(iter(labels)) if len(labels) == 1 else ""

    @property
    def patient_rule(self) -> str:
        """What `joined` does, in words."""
        return "mean of the slides' values"

    # Metrics

    def scored(self, rows: Sequence[Prediction]) -> list[Prediction]:
        """The rows that have an answer, and a label that can be scored."""
        return [row for row in rows if row.answer and self.truth(row.label) is not None]

    def arrays(self, rows: Sequence[Prediction]) -> tuple[NDArray[Any], Values]:
        """The truths (N,) and the calibrated values (N, outputs) of scored rows."""
        values = np.array([row.values for row in rows]).reshape(len(rows), len(self.outputs))
        return np.array([self.truth(row.label) for row in rows]), values

    def arrays_for(self, metric: str, rows: Sequence[Prediction]) -> tuple[NDArray[Any], Values]:
        """The `arrays` as the metric of this name takes them."""
        return self.arrays(rows)

    def estimate(
        self, metrics: Mapping[str, Metric], rows: Sequence[Prediction]
    ) -> dict[str, Estimate]:
        return estimate(metrics, *self.arrays(rows), patient_numbers(rows))

    @abstractmethod
    def residuals(self, truth: NDArray[Any]) -> Values:
        """How far each truth lies above what all of them would lead one to expect: (N, outputs)."""

    def details(self, rows: Sequence[Prediction], cross_validated: bool) -> dict[str, Any]:
        """This kind's further entries of `metrics.json`, from the scored rows."""
        return {}

    def doubts(self, rows: Sequence[Prediction]) -> Iterator[str]:
        """Warnings about the metrics of these scored rows."""
        yield from ()
