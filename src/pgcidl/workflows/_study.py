"""Which slides take part in training, with what classes and folds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import some_of
from pgcidl.dataset.classes import as_class, choose_classes, choose_normal_class, in_order_of_grade
from pgcidl.dataset.sites import warn_if_site_predicts_label
from pgcidl.dataset.splits import Fold, SplitBy, make_folds
from pgcidl.dataset.tables.rows import Level
from pgcidl.workflows._arguments import FromArguments
from pgcidl.workflows._cases import Case, usable

DEFAULT_FOLDS = 5


@dataclass(frozen=True)
class Study:
    """`labels` has the class index of each slide that some fold trains or validates on.

    `bag_of` names each slide's bag: its own id, or its patient's.
    """

    classes: list[str]
    normal_class: str | None
    folds: list[Fold]
    labels: dict[str, int]
    bag_of: dict[str, str]

    @cached_property
    def slides_of(self) -> dict[str, list[str]]:
        bags = defaultdict(list)
        for slide_id in sorted(self.bag_of):
            bags[self.bag_of[slide_id]].append(slide_id)
        return dict(bags)

    def labels_of(self, slide_ids: Sequence[str]) -> dict[str, int]:
        """By bag."""
        return {self.bag_of[slide_id]: self.labels[slide_id] for slide_id in slide_ids}


@dataclass(frozen=True)
class Design(FromArguments):
    """The settings that decide the classes, the bags and the folds."""

    classes: list[str] | None = None
    normal_class: str | None = None
    ordinal: bool = False
    level: Level = "slide"
    folds: int = DEFAULT_FOLDS
    split_by: SplitBy = "patient"
    seed: int = 0

    def plan(self, cases: Sequence[Case], warnings: Warnings) -> Study:
        """Test slides' labels play no part, not even in the list of classes."""
        rows = [case.row for case in usable(cases)]
        if not rows:
            raise PgcidlError(f"No slide can be used. {cases[0].error}")
        outside_test = [row for row in rows if row.split != "test"]
        classes = choose_classes([row.label for row in outside_test], self.classes, warnings)
        if self.ordinal and not self.classes:
            classes = in_order_of_grade(classes, warnings)
        warn_if_site_predicts_label(outside_test, warnings)
        by_patient = self.level == "patient"
        return Study(
            classes=classes,
            normal_class=choose_normal_class(classes, self.normal_class),
            folds=list(make_folds(rows, self.folds, self.seed, warnings, self.split_by)),
            labels={row.slide_id: classes.index(row.label) for row in outside_test},
            bag_of={row.slide_id: row.patient_id if by_patient else row.slide_id for row in rows},
        )


def bags_of(cases: Sequence[Case], level: Level) -> list[list[Case]]:
    bags = defaultdict(list)
    for case in cases:
        bags[case.row.patient if level == "patient" else case.slide_id].append(case)
    return [sorted(bag, key=lambda case: case.slide_id) for bag in bags.values()]


def share_labels(cases: Sequence[Case], level: Level, warnings: Warnings) -> None:
    """Where the label belongs to the patient, give it to each of the patient's slides."""
    if level == "slide":
        return
    if unknown := [c.slide_id for c in cases if c.row.line and not c.row.patient_id]:
        raise PgcidlError(
            f"--level patient needs each slide's patient_id, and has none for {some_of(unknown)}. "
            "Fill it in."
        )
    for bag in bags_of(cases, level):
        labels = sorted({case.row.label for case in bag} - {""})
        if len(labels) > 1:
            warnings.fault(
                f"The slides of {bag[0].row.patient_id} have the labels {' and '.join(labels)}. "
                "With --level patient, give them the patient's label."
            )
        for case in bag:
            case.row = replace(case.row, label=next(iter(labels), ""))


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


def check_size(bag: Sequence[Case], model: str) -> None:
    from pgcidl.models.registry import MODELS  # not above: `inspect` must not wait for PyTorch

    if (tiles := sum(case.facts.tiles for case in bag)) > (limit := MODELS[model].max_tiles):
        name = bag[0].path.name if len(bag) == 1 else f"The patient {bag[0].row.patient_id}"
        raise SlideError(
            "too_large",
            f"{name} has {tiles:,} tiles, and {model} takes {limit:,}. Use a larger --tile-um, or "
            "another model.",
        )
