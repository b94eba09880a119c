"""Which labels are classes, in what order, and which one means no lesion."""

import re
from collections import Counter
from collections.abc import Sequence

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl.dataset.tables.rows import MISSING_MARKS

MAX_CLASSES = 100
_NORMAL_NAMES = ("normal", "negative", "benign")


def choose_classes(
    labels: Sequence[str], wanted: list[str] | None, warnings: Warnings
) -> list[str]:
    """The wanted classes as the training labels spell them, or else all labels, sorted."""
    present = sorted(set(labels) - {""}, key=spelling_key)
    classes = [_find(name, present, "--classes") for name in wanted] if wanted else present
    if len(set(classes)) < len(classes):
        raise PgcidlError("--classes names a class twice. List each one once.")
    if len(classes) < 2:
        raise PgcidlError(
            f"Training needs at least two classes, and has {some_of(classes) or 'none'}. "
            "Check the label column, --classes, and any slides that failed."
        )
    if len(classes) > MAX_CLASSES:
        raise PgcidlError(
            f"There are {len(classes)} different labels, and the limit is {MAX_CLASSES}. "
            "Check that the label column holds classes, and not ids or measurements."
        )
    if not wanted:
        _check_for_accidents(classes, warnings)
    return classes


def in_order_of_grade(classes: list[str], warnings: Warnings) -> list[str]:
    """For classes that were merely sorted: by their numbers, so that 10 comes after 9."""
    if numbers := _numbers_in(classes):
        return [name for _, name in sorted(zip(numbers, classes, strict=True))]
    warnings.add(
        f"The grades are taken in the alphabet's order: {' < '.join(classes)}. If that is wrong, "
        "give their order with --classes."
    )
    return classes


def grade_values(classes: list[str]) -> list[float]:
    """The numbers in the labels if those rise, and otherwise 0, 1, 2 and so on."""
    numbers = _numbers_in(classes)
    return numbers if numbers and numbers == sorted(numbers) else [*map(float, range(len(classes)))]


def _numbers_in(classes: list[str]) -> list[float]:
    """Empty unless the labels differ only by a number."""
    parts = [re.split(r"((?:^-)?[0-9]+(?:[.,][0-9]+)?)", spelling_key(name)) for name in classes]
    if {len(part) for part in parts} != {3} or len({(p[0], p[2]) for p in parts}) > 1:
        return []
    return [float(part[1].replace(",", ".")) for part in parts]


def choose_normal_class(classes: list[str], wanted: str | None) -> str | None:
    if wanted is not None:
        return _find(wanted, classes, "--normal-class")
    candidates = [name for name in classes if spelling_key(name) in _NORMAL_NAMES]
    return candidates[0] if len(candidates) == 1 else None


def as_class(label: str, classes: Sequence[str]) -> str:
    """The label as the model spells it, or unchanged if it is none of the classes."""
    return next((name for name in classes if spelling_key(name) == spelling_key(label)), label)


def count_by_class(labels: Sequence[str], classes: Sequence[str]) -> str:
    counts = Counter(labels)
    return ", ".join(f"{name} ({counts[name]})" for name in classes)


def _find(name: str, classes: list[str], option: str) -> str:
    if (found := as_class(name, classes)) not in classes:
        raise PgcidlError(
            f"{option} names {name!r}, which no training slide has. "
            f"Choose from: {some_of(classes, 20)}."
        )
    return found


def _check_for_accidents(classes: list[str], warnings: Warnings) -> None:
    meanings: dict[float | str, str] = {}
    for name in classes:
        if spelling_key(name) in MISSING_MARKS:
            warnings.add(
                f"The label {name!r} is taken as a class. If it means that the label is missing, "
                "empty those cells or leave it out of --classes."
            )
        try:
            meaning: float | str = float(name.replace(",", "."))
        except ValueError:
            meaning = spelling_key(name).rstrip(".,;")
        if (other := meanings.setdefault(meaning, name)) != name:
            raise PgcidlError(
                f"The labels {other!r} and {name!r} seem to be the same. Spell them alike or, "
                "if they are different classes, list all classes with --classes."
            )
