"""The interface of a target: all that depends on what is predicted."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.evaluation.intervals import Estimate, estimate
from pgcidl.evaluation.metrics import Metric, Values
from pgcidl.evaluation.predictions import Answer, Prediction, patient_numbers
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
    """What a target fits on held-out slides. `shift` is added to the model's logits."""

    @property
    def shift(self) -> Values | float: ...

    def shortfalls(self) -> list[str]: ...


@dataclass(frozen=True)
class Target(ABC):
    """What a run predicts. A subclass's fields are stored in `run.json` and `model.json`.

    `option` is the setting that chooses the kind. `family` is the `task` of `model.json`, and names
    the report's template. `headlines` has the title of each metric that a reader sees first.
    """

    option: ClassVar[str] = ""
    family: ClassVar[str]
    answer_type: ClassVar[type[Answer]]
    metrics: ClassVar[Mapping[str, Metric]]
    headlines: ClassVar[dict[str, str]]

    # Parsing and strata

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

    @abstractmethod
    def stratum(self, label: str) -> str:
        """The group that splits spread evenly over the folds."""

    @property
    def has_normal_label(self) -> bool:
        """Whether some label means no lesion. Only then can a map be said to show tumour."""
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

    @abstractmethod
    def task(self, in_features: int) -> Task:
        """What a model is built for, including the loss of a slide's logits."""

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
    def calibrate(
        self,
        slides: Sequence[LabelledLogits],
        frequencies: Sequence[float] | None,
        error_rate: float,
        sensitivity: float | None,
    ) -> Calibrator:
        """Fit the calibration on slides that the model did not train on."""

    @abstractmethod
    def answer(self, logits: Values, calibration: Any) -> Answer:
        """Turn shifted logits into an answer, with the result of `calibrate`."""

    def calibrated(self, logits: Values, calibration: Any) -> Values:
        """The `values` of the answer for each row of shifted logits: (M, outputs) -> the same."""
        return np.array([self.answer(row, calibration).values for row in logits])

    def heatmap_output(self, logits: Values) -> int:
        """The index of the output that a slide's heatmap shows."""
        return 0

    def by_output(self, values: Values) -> dict[str, float]:
        return dict(zip(self.outputs, values.tolist(), strict=True))

    # Columns

    @abstractmethod
    def cells(self, answer: Any | None, *, of_patient: bool = False) -> dict[str, object]:
        """An answer's cells in `predictions.csv` or `patients.csv`. Without one, all are None."""

    @abstractmethod
    def read_cells(self, row: Mapping[str, str]) -> Answer:
        """The answer in a row of `predictions.csv`."""

    @abstractmethod
    def mean(self, answers: Sequence[Any]) -> Answer:
        """A patient's answer, from those of the slides."""

    # Metrics

    def scored(self, rows: Sequence[Prediction]) -> list[Prediction]:
        """The rows that have an answer, and a label that can be scored."""
        return [row for row in rows if row.answer and self.truth(row.label) is not None]

    def arrays(self, rows: Sequence[Prediction]) -> tuple[NDArray[Any], Values]:
        """The truths (N,) and the calibrated values (N, outputs) of scored rows."""
        values = np.array([row.values for row in rows]).reshape(len(rows), len(self.outputs))
        return np.array([self.truth(row.label) for row in rows]), values

    def estimate(
        self, metrics: Mapping[str, Metric], rows: Sequence[Prediction]
    ) -> dict[str, Estimate]:
        return estimate(metrics, *self.arrays(rows), patient_numbers(rows))

    def details(self, rows: Sequence[Prediction]) -> dict[str, Any]:
        """This kind's further entries of `metrics.json`, from the scored rows."""
        return {}

    def doubts(self, rows: Sequence[Prediction]) -> Iterator[str]:
        """Warnings about the metrics of these scored rows."""
        yield from ()
