"""What the metrics count: slides or patients, and none that the model has learnt from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgcidl.dataset.fingerprints import SEEN_PATIENT
from pgcidl.dataset.tables.rows import Level
from pgcidl.evaluation.predictions import OK, Prediction


@dataclass(frozen=True)
class Scoring:
    classes: list[str]
    level: Level = "slide"
    ordinal: bool = False
    include_seen: bool = False

    def units(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        """The rows that have an answer and may count. A patient's has its first slide's id."""
        rows = [r for r in predictions if r.status == OK and (self.include_seen or not r.seen)]
        return rows if self.level == "slide" else list(map(joined, by_patient(rows)))


def with_relatives_seen(rows: Sequence[Prediction]) -> list[Prediction]:
    """If one slide trained the model then so did its patient, whatever the id is now."""
    known = {row.patient for row in rows if row.seen}
    return [replace(r, seen=r.seen or SEEN_PATIENT) if r.patient in known else r for r in rows]


def by_patient(rows: Sequence[Prediction]) -> list[list[Prediction]]:
    patients = defaultdict(list)
    for row in rows:
        patients[row.patient].append(row)
    return list(patients.values())


def joined(slides: Sequence[Prediction]) -> Prediction:
    """The mean of the probabilities, and whatever else the slides agree on."""

    def shared(column: str, empty: Any = "") -> Any:
        values = {getattr(slide, column) for slide in slides} - {empty}
        return values.pop() if len(values) == 1 else empty

    answers = [slide.probabilities for slide in slides if slide.status == OK]
    mean = np.mean(answers, axis=0).tolist() if len(set(answers)) > 1 else next(iter(answers), ())
    return replace(
        slides[0],
        probabilities=tuple(mean),
        class_set=shared("class_set", ()),
        **{column: shared(column) for column in ("site", "fold", "label", "threshold_call")},
    )
