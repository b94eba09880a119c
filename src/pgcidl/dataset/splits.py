"""Which slides train a model, choose its epoch, and test it. A patient is never divided."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.dataset.tables.rows import Row

SplitBy = Literal["patient", "site", "leave-one-site-out"]
_PARTS = 5  # a validation set, and the test set of a single split, is one part in this many


@dataclass(frozen=True)
class Fold:
    """Slide ids for one model. A test slide of several folds is predicted by them together.

    `val_is_borrowed` says that the table let those slides train, and they were set aside here.
    """

    name: str
    train: list[str]
    val: list[str]
    test: list[str]
    val_is_borrowed: bool = False


def make_folds(
    rows: Sequence[Row], folds: int, seed: int, warnings: Warnings, split_by: SplitBy = "patient"
) -> list[Fold]:
    """The table's own split and folds where it has them; otherwise `folds` stratified ones."""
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
        given = [row for row in rest if row.split == "val"]
        plan = [_fold("0", rest, given, test) if given else _holding_out("0", rows, test, seed)]
    elif folds == 1:
        plan = [_holding_out("0", rows, _set_aside(rows, seed), seed)]
    else:
        plan = _cross_validation(rows, folds, seed, warnings)
    for fold in plan:
        _check_fold(fold, rest, f"Fold {fold.name}" if len(plan) > 1 else "The split", warnings)
    return plan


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
    names = sorted({row.fold for row in rest}, key=int)
    if len(names) < 2:
        raise PgcidlError("The fold column has only one value. Use two or more, or remove it.")
    parts = {name: [row for row in rest if row.fold == name] for name in names}
    if test:
        return [_fold(name, rest, part, test) for name, part in parts.items()]
    return [_holding_out(name, rest, part, seed) for name, part in parts.items()]


def _by_site(rows: list[Row], folds: int | None, seed: int) -> list[Fold]:
    """With no number of `folds`, one for each site, under its name."""
    if any(row.split or row.fold for row in rows):
        raise PgcidlError("--split-by needs a table without a split or fold column. Remove that.")
    if unknown := [row.slide_id for row in rows if not row.site]:
        raise PgcidlError(
            f"--split-by needs each slide's site, and has none for {some_of(unknown)}. Fill in a "
            "site column."
        )
    if moved := [p[0].patient_id for p in _by_patient(rows) if len({row.site for row in p}) > 1]:
        raise PgcidlError(
            f"Folds by site would divide patients with slides from two sites: {some_of(moved)}. "
            "Give each patient one site."
        )
    sites = _grouped(sorted(rows, key=lambda row: row.site), lambda row: row.site)
    if len(sites) < 2:
        raise PgcidlError(f"All slides are from {rows[0].site}, so leave out --split-by.")
    if folds is None:
        return [_holding_out(part[0].site, rows, part, seed) for part in sites]
    parts = _partition(sites, min(_PARTS if folds == 1 else folds, len(sites)), seed)
    tests = [min(parts, key=len)] if folds == 1 else parts
    return [_holding_out(str(index), rows, part, seed) for index, part in enumerate(tests)]


def _cross_validation(rows: list[Row], folds: int, seed: int, warnings: Warnings) -> list[Fold]:
    patients = _by_patient(rows)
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
    return [_holding_out(str(index), rows, part, seed) for index, part in enumerate(parts)]


def _holding_out(name: str, rows: list[Row], test: list[Row], seed: int) -> Fold:
    rest = _without(rows, test)
    val = _set_aside(rest, seed)
    return replace(_fold(name, rest, val, test), val_is_borrowed=bool(val))


def _fold(name: str, outside_test: list[Row], val: list[Row], test: list[Row]) -> Fold:
    sides = _without(outside_test, val), val, test
    train_ids, val_ids, test_ids = (sorted(row.slide_id for row in side) for side in sides)
    return Fold(name, train_ids, val_ids, test_ids)


def _set_aside(rows: list[Row], seed: int) -> list[Row]:
    """About a fifth, with as many of the classes as can be, that takes no class away entirely."""
    labels = {row.label for row in rows}
    patients = _by_patient(rows)
    parts = _partition(patients, min(_PARTS, len(patients)), seed)
    harmless = [part for part in parts if {row.label for row in _without(rows, part)} == labels]
    return max(harmless, key=lambda part: len({row.label for row in part}), default=[])


def _partition(groups: list[list[Row]], count: int, seed: int) -> list[list[Row]]:
    """Deal whole groups, largest first, each to the part that has least of its classes.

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


def _by_patient(rows: list[Row]) -> list[list[Row]]:
    return _grouped(rows, lambda row: row.patient)


def _grouped(rows: list[Row], key: Callable[[Row], str]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def _without(rows: list[Row], removed: list[Row]) -> list[Row]:
    ids = {row.slide_id for row in removed}
    return [row for row in rows if row.slide_id not in ids]


def _check_fold(fold: Fold, outside_test: list[Row], title: str, warnings: Warnings) -> None:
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
