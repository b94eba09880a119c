"""Grades as the target: classes that have an order."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from pgcidl._console import Warnings
from pgcidl._names import spelling_key
from pgcidl.evaluation.metrics import GRADE_METRICS, METRICS, Metric
from pgcidl.settings import TargetSettings
from pgcidl.targets.classes import ClassAnswer, Classes

if TYPE_CHECKING:
    from pgcidl.models.contract import Task


@dataclass(frozen=True)
class Grades(Classes):
    """Classes from the lowest grade to the highest.

    With `worst_slide`, a patient has the label and the answer of their slide of the highest grade.
    """

    worst_slide: bool = False

    options = ("worst_slide",)
    metrics: ClassVar[Mapping[str, Metric]] = METRICS | GRADE_METRICS
    headlines: ClassVar[dict[str, str]] = Classes.headlines | {
        "quadratic_kappa": "Quadratic kappa",
        "mean_absolute_error": "Error in grades",
    }
    title = "Grades, from the lowest"

    def __str__(self) -> str:
        return " < ".join(self.classes)

    @classmethod
    def from_labels(cls, labels: list[str], settings: TargetSettings, warnings: Warnings) -> Self:
        """Without `--classes`, order the labels by their numbers, so that 10 comes after 9."""
        grades = super().from_labels(labels, settings, warnings)
        grades = replace(grades, worst_slide=settings.worst_slide)
        if settings.classes:
            return grades
        if numbers := _numbers_in(grades.classes):
            pairs = sorted(zip(numbers, grades.classes, strict=True))
            return replace(grades, classes=tuple(name for _, name in pairs))
        warnings.add(
            f"The grades are taken in the alphabet's order: {grades}. If that is wrong, give "
            "their order with --classes."
        )
        return grades

    def worst(self, labels: Collection[str]) -> str:
        grades = set(map(self.spelling, labels))
        return max(grades, key=self.classes.index, default="") if grades <= {*self.classes} else ""

    def joined_label(self, labels: Collection[str]) -> str:
        return (self.worst_slide and self.worst(labels)) or super().joined_label(labels)

    def joined(self, answers: Sequence[ClassAnswer]) -> ClassAnswer:
        if not self.worst_slide:
            return super().joined(answers)
        steps = np.arange(len(self.classes))
        return max(answers, key=lambda a: (self.classes.index(a.prediction), steps @ a.values))

    @property
    def patient_rule(self) -> str:
        return (
            "answer for the slide of the highest grade"
            if self.worst_slide
            else super().patient_rule
        )

    def task(self, in_features: int) -> Task:
        return replace(super().task(in_features), ordinal=True)

    def _number_cells(self, answer: ClassAnswer | None) -> dict[str, object]:
        """Add the expected grade: in the labels' numbers if those rise, and else from 0."""
        numbers = _numbers_in(self.classes)
        values = numbers if numbers and numbers == sorted(numbers) else range(len(self.classes))
        expected = answer and float(np.dot(answer.values, values))
        return super()._number_cells(answer) | {"expected_grade": expected}


def _numbers_in(classes: Sequence[str]) -> list[float]:
    """Each label's number, if the labels differ only by a number. Otherwise the list is empty."""
    parts = [re.split(r"((?:^-)?[0-9]+(?:[.,][0-9]+)?)", spelling_key(name)) for name in classes]
    if {len(part) for part in parts} != {3} or len({(p[0], p[2]) for p in parts}) > 1:
        return []
    return [float(part[1].replace(",", ".")) for part in parts]
