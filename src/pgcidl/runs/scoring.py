"""What the metrics count: slides or patients, and none that the model has learnt from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pgcidl.evaluation.predictions import SEEN_PATIENT, Prediction
from pgcidl.settings import Level
from pgcidl.targets.base import Target


@dataclass(frozen=True)
class Score:
    """A main score by its title, on `count` slides or patients as `level` says."""

    name: str
    value: float
    ci: list[float] | None
    count: int
    patients: int
    level: str


@dataclass(frozen=True)
class Scoring:
    target: Target
    level: Level = "slide"
    include_seen: bool = False
    cross_validated: bool = False

    def units(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        """The slides or patients that have an answer and may count."""
        rows = [row for row in predictions if row.answer and (self.include_seen or not row.seen)]
        return rows if self.level == "slide" else list(map(self.joined, by_patient(rows)))

    def scored(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        """The units that also have a label that can be scored."""
        return self.target.scored(self.units(predictions))

    def unit_of(self, row: Prediction) -> str:
        return row.patient if self.level == "patient" else row.slide_id

    def joined(self, slides: Sequence[Prediction]) -> Prediction:
        """A patient's row: the first slide's id, the joint answer, and what the slides agree on."""

        def shared(column: str) -> str:
            values = {getattr(slide, column) for slide in slides} - {""}
            return values.pop() if len(values) == 1 else ""

        answers = [slide.answer for slide in slides if slide.answer]
        answer = self.target.joined(answers) if answers else None
        label = self.target.joined_label({slide.label for slide in slides} - {""})
        site, fold = shared("site"), shared("fold")
        return replace(slides[0], answer=answer, site=site, fold=fold, label=label)


def with_relatives_seen(rows: Sequence[Prediction]) -> list[Prediction]:
    """Mark all slides of a patient as seen if one of them trained the model."""
    known = {row.patient for row in rows if row.seen}
    return [replace(r, seen=r.seen or SEEN_PATIENT) if r.patient in known else r for r in rows]


def by_patient(rows: Sequence[Prediction]) -> list[list[Prediction]]:
    patients = defaultdict(list)
    for row in rows:
        patients[row.patient].append(row)
    return list(patients.values())
