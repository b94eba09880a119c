"""Everything known about one predicted slide."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgcidl.evaluation.calibration import Calibration
from pgcidl.features.file import FeatureHeader
from pgcidl.models.ensemble import Explanation, Values


@dataclass(frozen=True)
class SlideResult:
    """`models` is how many classifiers were joined in the explanation.

    `bag` has the slides that were judged together, this one among them.
    """

    slide_id: str
    header: FeatureHeader
    coords: NDArray[np.int64] | None
    explanation: Explanation
    classes: list[str]
    normal_class: str | None
    models: int
    calibration: Calibration
    bag: list[str]
    unlikeness: float | None

    @property
    def probabilities(self) -> Values:
        return self.calibration.probabilities(self.explanation.logits)

    @property
    def prediction(self) -> str:
        return self.classes[int(self.probabilities.argmax())]

    @property
    def class_set(self) -> tuple[str, ...]:
        """Empty where no set can be promised."""
        indices = self.calibration.class_set(self.explanation.logits) or []
        return tuple(self.classes[index] for index in indices)

    @property
    def threshold_call(self) -> str:
        is_positive = self.calibration.is_positive(self.explanation.logits)
        positive = self.calibration.positive
        return (
            "" if is_positive is None else self.classes[positive if is_positive else 1 - positive]
        )

    @property
    def score_class(self) -> str:
        return self.classes[score_class(self.explanation.logits, self.classes, self.normal_class)]

    @property
    def scores(self) -> Values:
        return self.explanation.scores[:, self.classes.index(self.score_class)]


def score_class(logits: Values, classes: list[str], normal_class: str | None) -> int:
    """The heatmap's class: the likeliest but the normal one, so that hot means suspect."""
    return next(int(index) for index in np.argsort(-logits) if classes[index] != normal_class)
