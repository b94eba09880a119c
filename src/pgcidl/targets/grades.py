"""Grades as the target: classes that have an order."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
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
    """Classes from the lowest grade to the highest."""

    option = "ordinal"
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
