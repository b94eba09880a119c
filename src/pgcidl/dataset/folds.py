"""Splitting slides into training, validation and test sets, without dividing a patient."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.dataset.tables.rows import Row
from pgcidl.settings import SplitBy

_PARTS = 5  # a validation set, and the test set of a single split, is one part in this many


@dataclass(frozen=True)
class Fold:
    """The ids of one model's training, validation and test slides.

    A slide that several folds test is predicted by their models together. `val_is_borrowed` says
    that the validation slides were set aside from those that the table allows for training.
    """

    name: str
    train: tuple[str, ...]
    val: tuple[str, ...]
    test: tuple[str, ...]
    val_is_borrowed: bool = False


def make_folds(
    rows: Sequence[Row], folds: int, seed: int, warnings: Warnings, split_by: SplitBy = "patient"
) -> tuple[Fold, ...]:
    """Make the folds: from the table's split and fold columns, or else stratified by label."""
    check_assignments(rows)
    rows = sorted(rows, key=lambda row: row.slide_id)
    test = [row for row in rows if row.split == "test"]
    rest = [row for row in rows if row.split != "test"]
    if not any(row.patient_id for row in rows):
        warnings.add(
            "The table gives no patient_id, so each slide counts as its own patient. If slides "
            "share a patient, the metrics may be too good."
        )
    if split_by != "patient":
        plan = _by_site(rows, folds if split_by == "site" else None, seed)
    elif any(row.fold for row in rest):
        plan = _by_fold_column(rest, test, seed)
    elif any(row.split for row in rows):
        plan = [_make_fold("0", rows, test, seed, [row for row in rest if row.split == "val"])]
    elif folds == 1:
        plan = [_make_fold("0", rows, _set_aside(rows, seed), seed)]
    else:
        plan = _cross_validation(rows, folds, seed, warnings)
    for fold in plan:
        _check_fold(fold, rest, f"Fold {fold.name}" if len(plan) > 1 else "The split", warnings)
    return tuple(plan)


def check_assignments(rows: Sequence[Row]) -> None:
    """Refuse a split or fold column that has gaps, or that divides a patient."""
    outside_test = [row for row in rows if row.split != "test"]
    has_folds = any(row.fold for row in outside_test)
    column, wanted = ("fold", outside_test) if has_folds else ("split", list(rows))
    gaps = [row.slide_id for row in wanted if not getattr(row, column)]
    if 0 < len(gaps) < len(wanted):
        raise PgcidlError(
            f"The {column} column is empty for {some_of(gaps)}. Fill it in, or delete those rows."
        )
    sides = defaultdict(set)
    for row in rows:
        if row.patient_id:
            by_fold = has_folds and row.split != "test"
            sides[row.patient_id].add(f"fold {row.fold}" if by_fold else row.split)
    divided = [f"{name} ({' and '.join(sorted(at))})" for name, at in sides.items() if len(at) > 1]
    if divided:
        raise PgcidlError(
            f"Some patients are on two sides of the split, which would flatter the metrics: "
            f"{some_of(divided)}. Keep each patient's slides together."
        )


def _by_fold_column(rest: list[Row], test: list[Row], seed: int) -> list[Fold]:
    """Each value of the fold column is a test set or, beside a test split, a validation set."""
    names = sorted({row.fold for row in rest}, key=int)
    if len(names) < 2:
        raise PgcidlError("The fold column has only one value. Use two or more, or remove it.")
    parts = {name: [row for row in rest if row.fold == name] for name in names}
    if test:
        return [_make_fold(name, rest, test, seed, part) for name, part in parts.items()]
    return [_make_fold(name, rest, part, seed) for name, part in parts.items()]


def _by_site(rows: list[Row], folds: int | None, seed: int) -> list[Fold]:
    """Make folds that test on whole sites. With `folds=None`, each site is a fold of its name."""
    if any(row.split or row.fold for row in rows):
        raise PgcidlError("--split-by needs a table without a split or fold column. Remove that.")
    if unknown := [row.slide_id for row in rows if not row.site]:
        raise PgcidlError(
            f"--split-by needs each slide's site, and has none for {some_of(unknown)}. Fill in a "
            "site column."
        )
    patients = _group_by(rows, "patient")
    if moved := [p[0].patient_id for p in patients if len({row.site for row in p}) > 1]:
        raise PgcidlError(
            f"Folds by site would divide patients with slides from two sites: {some_of(moved)}. "
            "Give each patient one site."
        )
    sites = _group_by(sorted(rows, key=lambda row: row.site), "site")
    if len(sites) < 2:
        raise PgcidlError(f"All slides are from {rows[0].site}, so leave out --split-by.")
    if folds is None:
        return [_make_fold(part[0].site, rows, part, seed) for part in sites]
    parts = _partition(sites, min(_PARTS if folds == 1 else folds, len(sites)), seed)
    tests = [min(parts, key=len)] if folds == 1 else parts
    return [_make_fold(str(index), rows, part, seed) for index, part in enumerate(tests)]


def _cross_validation(rows: list[Row], folds: int, seed: int, warnings: Warnings) -> list[Fold]:
    """Make folds for cross-validation, stratified by label and grouped by patient."""
    patients = _group_by(rows, "patient")
    if len(patients) < folds:
        raise PgcidlError(
            f"{len(patients)} patients cannot be divided into {folds} folds. "
            "Lower --folds, or add slides."
        )
    counts = Counter(label for slides in patients for label in {row.label for row in slides})
    if rare := [f"{label} ({count})" for label, count in sorted(counts.items()) if count < folds]:
        warnings.add(
            f"Some classes have fewer patients than the {folds} folds, so some folds cannot "
            f"test them: {some_of(rare)}."
        )
    parts = _partition(patients, folds, seed)
    return [_make_fold(str(index), rows, part, seed) for index, part in enumerate(parts)]


def _make_fold(
    name: str, rows: list[Row], test: list[Row], seed: int, given_val: Sequence[Row] = ()
) -> Fold:
    """Make one fold. Without `given_val`, some training slides are set aside for validation."""
    rest = _without(rows, test)
    val = list(given_val) or _set_aside(rest, seed)
    ids = [tuple(sorted(row.slide_id for row in side)) for side in (_without(rest, val), val, test)]
    return Fold(name, ids[0], ids[1], ids[2], val_is_borrowed=bool(val) and not given_val)


def _set_aside(rows: list[Row], seed: int) -> list[Row]:
    """Choose a fifth of the patients, covering the most classes while leaving some of each."""
    labels, patients = {row.label for row in rows}, _group_by(rows, "patient")
    parts = _partition(patients, min(_PARTS, len(patients)), seed)
    harmless = [part for part in parts if {row.label for row in _without(rows, part)} == labels]
    return max(harmless, key=lambda part: len({row.label for row in part}), default=[])


def _partition(groups: list[list[Row]], count: int, seed: int) -> list[list[Row]]:
    """Divide whole groups of rows into `count` parts, stratified by label.

    Largest first, each group goes to the part that has the least of its classes.
    scikit-learn's StratifiedGroupKFold refuses small cohorts, and may leave a part empty.
    """
    totals = Counter(row.label for group in groups for row in group)
    labels = sorted(totals)
    shuffled = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    parts: list[list[Row]] = [[] for _ in range(count)]
    shares = np.zeros((count, len(labels)))
    for slides in sorted(shuffled, key=len, reverse=True):
        own = Counter(row.label for row in slides)
        share = np.array([own[label] / totals[label] for label in labels])
        overlap = (shares @ share).round(12)
        _, _, target = min((overlap[at], len(parts[at]), at) for at in range(count))
        parts[target] += slides
        shares[target] += share
    return parts


def _group_by(rows: list[Row], attribute: Literal["patient", "site"]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, attribute)].append(row)
    return list(groups.values())


def _without(rows: list[Row], removed: list[Row]) -> list[Row]:
    ids = {row.slide_id for row in removed}
    return [row for row in rows if row.slide_id not in ids]


def _check_fold(fold: Fold, outside_test: list[Row], title: str, warnings: Warnings) -> None:
    """Refuse a fold with under two classes to train on; warn of a missing class or empty set."""
    labels = {row.slide_id: row.label for row in outside_test}
    trained = {labels[slide_id] for slide_id in fold.train}
    if len(trained) < 2:
        raise PgcidlError(
            f"{title} leaves {some_of(trained) or 'no slide'} to train on, and training needs "
            "two classes. Add slides from more patients, or change the split."
        )
    if absent := sorted(set(labels.values()) - trained):
        warnings.add(f"{title} has no training slide of {some_of(absent)}, and cannot learn it.")
    if not fold.val:
        warnings.add(f"{title} has too few patients for validation, so its last epoch is kept.")
    if not fold.test:
        warnings.add(f"{title} has no test slides, so there are no held-out metrics or maps.")
