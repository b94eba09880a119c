"""Which slides take part in training, with what classes and folds."""

from collections.abc import Sequence
from dataclasses import dataclass

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import some_of
from pgcidl.cohort.classes import as_class, choose_classes, choose_normal_class
from pgcidl.cohort.splits import Fold, make_folds
from pgcidl.models.registry import MODELS
from pgcidl.workflows._cases import Case, usable

DEFAULT_FOLDS = 5


@dataclass(frozen=True)
class Study:
    """`labels` has the class index of each slide that some fold trains or validates on."""

    classes: list[str]
    normal_class: str | None
    folds: list[Fold]
    labels: dict[str, int]

    def labels_of(self, slide_ids: Sequence[str]) -> dict[str, int]:
        return {slide_id: self.labels[slide_id] for slide_id in slide_ids}


def participants(
    cases: Sequence[Case], classes: list[str] | None, warnings: Warnings
) -> list[Case]:
    """Slides with a wanted label, and test slides without one, which can still be predicted."""
    chosen, unlabelled, unwanted = [], [], []
    for case in cases:
        label = case.row.label
        if label and classes and as_class(label, classes) not in classes:
            unwanted.append(case.slide_id)
        elif label or case.row.split == "test":
            chosen.append(case)
        elif case.row.line:
            unlabelled.append(case.slide_id)
    if unlabelled:
        warnings.add(
            f"Slides with an empty label are left out ({len(unlabelled)}): {some_of(unlabelled)}."
        )
    if unwanted:
        warnings.add(
            f"Slides outside --classes are left out ({len(unwanted)}): {some_of(unwanted)}."
        )
    if not chosen:
        warnings.stop_on_faults()
        raise PgcidlError("No slide has a label to train on. Check the label column and --classes.")
    return chosen


def check_sensitivity(sensitivity: float | None, classes: list[str]) -> None:
    if sensitivity is not None and len(classes) != 2:
        raise PgcidlError(
            f"--sensitivity needs two classes, and there are {len(classes)}. Leave it out."
        )


def check_size(case: Case, model: str) -> None:
    if case.facts.tiles > (limit := MODELS[model].max_tiles):
        raise SlideError(
            "too_large",
            f"{case.path.name} has {case.facts.tiles:,} tiles, and {model} takes {limit:,}. Use "
            "a larger --tile-um, or another model.",
        )


def plan_study(
    cases: Sequence[Case],
    classes: list[str] | None,
    normal_class: str | None,
    folds: int,
    seed: int,
    warnings: Warnings,
) -> Study:
    """Test slides' labels play no part, not even in the list of classes."""
    rows = [case.row for case in usable(cases)]
    if not rows:
        raise PgcidlError(f"No slide can be used. {cases[0].error}")
    outside_test = [row for row in rows if row.split != "test"]
    chosen = choose_classes([row.label for row in outside_test], classes, warnings)
    return Study(
        classes=chosen,
        normal_class=choose_normal_class(chosen, normal_class),
        folds=make_folds(rows, folds, seed, warnings),
        labels={row.slide_id: chosen.index(row.label) for row in outside_test},
    )
