"""Splitting slides into training, validation and test sets, without dividing a patient."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pgcidl._errors import PgcidlError
from pgcidl._names import listed, natural_order, some_of
from pgcidl._notices import NO_PATIENTS, Notices
from pgcidl.dataset.assignments import BORROWED, check_assignments, completed, keeps_sites_whole
from pgcidl.dataset.dealing import Strata, at_two_sites, deal_in, deal_patients, group_by, without
from pgcidl.dataset.tables.rows import Row
from pgcidl.models.training_set import FEWEST_SITES
from pgcidl.settings import SplitBy

_PARTS = 5  # a validation set, and the test set of a single split, is one part in this many
_ENOUGH_SLIDES = 50  # for a validation set of whole sites that is smaller than such a part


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
    rows: Sequence[Row],
    folds: int,
    seed: int,
    notices: Notices,
    split_by: SplitBy = "patient",
    strata: Strata | None = None,
    allow_overlap: bool = False,
) -> tuple[Fold, ...]:
    """Make the folds: those that the rows are given, or else stratified ones.

    Without `strata` the labels are classes, which each fold is checked to have.
    """
    check_assignments(rows, allow_overlap=allow_overlap)
    dealer = _Dealer(seed, strata or (lambda rows: [[row.label] for row in rows]))
    rows = completed(rows, seed, dealer.strata, notices)
    test = [row for row in rows if row.split == "test"]
    rest = [row for row in rows if row.split != "test"]
    if not any(row.patient_id for row in rows):
        notices.add(NO_PATIENTS)
    if any(row.sides for row in rows):
        if split_by != "patient" and not keeps_sites_whole(rows):
            raise PgcidlError("The given folds do not keep each site whole. Leave out --split-by.")
        plan = _by_sides(rows, dealer)
    elif split_by != "patient":
        plan = _by_site(rows, folds if split_by == "site" else None, dealer)
    elif any(row.fold for row in rest):
        plan = _by_fold_column(rest, test, dealer)
    elif any(row.split for row in rows):
        plan = [dealer.fold("0", rows, test, [row for row in rest if row.split == "val"])]
    elif folds == 1:
        plan = [dealer.fold("0", rows, dealer.set_aside(rows, "test"))]
    else:
        plan = _cross_validation(rows, folds, dealer)
        if not strata:
            _warn_of_rare_classes(rows, folds, notices)
    for fold in () if strata else plan:
        _check_classes(fold, rest, title_of(fold, plan), notices)
    if which := _subject([fold for fold in plan if not fold.val], plan):
        notices.note(
            "no_validation", f"{which} too few patients for validation, so the last epoch is kept."
        )
    if which := _subject([fold for fold in plan if not fold.test], plan):
        notices.note(
            "no_test", f"{which} no test slides, so there are no held-out metrics or maps."
        )
    return tuple(plan)


def _subject(some: Sequence[Fold], folds: Sequence[Fold]) -> str:
    """The start of a sentence on what `some` of the folds have. It is empty if there are none."""
    if len(some) > 1:
        return f"Folds {listed([fold.name for fold in some])} have"
    return f"{title_of(some[0], folds)} has" if some else ""


def title_of(fold: Fold, folds: Sequence[Fold]) -> str:
    return f"Fold {fold.name}" if len(folds) > 1 else "The split"


def learnt_slides(folds: Sequence[Fold]) -> set[str]:
    """The slides that train or validate any fold."""
    return {slide_id for fold in folds for slide_id in fold.train + fold.val}


def used_slides(folds: Sequence[Fold]) -> set[str]:
    """The slides on any side of any fold."""
    return learnt_slides(folds) | {slide_id for fold in folds for slide_id in fold.test}


def is_cross_validated(folds: Sequence[Fold]) -> bool:
    """Whether a slide that one fold tests trains another."""
    tested = {slide_id for fold in folds for slide_id in fold.test}
    return any(not tested.isdisjoint(fold.train + fold.val) for fold in folds)


def _by_sides(rows: list[Row], dealer: "_Dealer") -> list[Fold]:
    sides: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for name, side in row.sides:
            sides[name][side].append(row)
    folds = []
    for name, parts in sorted(sides.items(), key=lambda item: natural_order(item[0])):
        val = parts["val"] + parts[BORROWED]
        fold = dealer.fold(name, parts["train"] + val, parts["test"], val)
        folds.append(replace(fold, val_is_borrowed=True) if parts[BORROWED] else fold)
    return folds


def _by_fold_column(rest: list[Row], test: list[Row], dealer: "_Dealer") -> list[Fold]:
    """Each value of the fold column is a test set or, beside a test split, a validation set."""
    names = sorted({row.fold for row in rest}, key=int)
    if len(names) < 2:
        raise PgcidlError("The fold column has only one value. Use two or more, or remove it.")
    parts = {name: [row for row in rest if row.fold == name] for name in names}
    if test:
        return [dealer.fold(name, rest, test, part) for name, part in parts.items()]
    return [dealer.fold(name, rest, part) for name, part in parts.items()]


def _by_site(rows: list[Row], folds: int | None, dealer: "_Dealer") -> list[Fold]:
    """Make folds that test on whole sites. With `folds=None`, each site is a fold of its name."""
    if any(row.split or row.fold for row in rows):
        raise PgcidlError("--split-by needs a table without a split or fold column. Remove that.")
    if unknown := [row.slide_id for row in rows if not row.site]:
        raise PgcidlError(
            f"--split-by needs each slide's site, and has none for {some_of(unknown)}. Fill in a "
            "site column."
        )
    if moved := at_two_sites(rows):
        raise PgcidlError(
            f"Folds by site would divide patients with slides from two sites: {some_of(moved)}. "
            "Give each patient one site."
        )
    sites = group_by(sorted(rows, key=lambda row: row.site), "site")
    if len(sites) < 2:
        raise PgcidlError(f"All slides are from {rows[0].site}, so leave out --split-by.")
    if folds is None:
        return [dealer.fold(part[0].site, rows, part) for part in sites]
    parts = dealer.deal_sites(sites, min(_PARTS if folds == 1 else folds, len(sites)))
    tests = [min(parts, key=len)] if folds == 1 else parts
    return [dealer.fold(str(index), rows, part) for index, part in enumerate(tests)]


def _cross_validation(rows: list[Row], folds: int, dealer: "_Dealer") -> list[Fold]:
    """Make folds for cross-validation, stratified and grouped by patient."""
    patients = group_by(rows, "patient")
    if len(patients) < folds:
        raise PgcidlError(
            f"{len(patients)} patients cannot be divided into {folds} folds. "
            "Lower --folds, or add slides."
        )
    parts = deal_patients(patients, dealer.by_slide(rows), folds, str(dealer.seed))
    return [dealer.fold(str(index), rows, part) for index, part in enumerate(parts)]


@dataclass(frozen=True)
class _Dealer:
    """Divides rows at random. Their strata are found from them alone, without any test label."""

    seed: int
    strata: Strata
    _turns: Iterator[int] = field(default_factory=itertools.count)

    def fold(
        self, name: str, rows: list[Row], test: list[Row], given_val: Sequence[Row] = ()
    ) -> Fold:
        """Make one fold. Without `given_val`, some training slides are set aside for validation."""
        rest = without(rows, test)
        val = list(given_val) or self._set_aside_sites(rest) or self.set_aside(rest, name)
        is_borrowed = bool(val) and not given_val
        return Fold(name, _ids(without(rest, val)), _ids(val), _ids(test), is_borrowed)

    def _set_aside_sites(self, rows: list[Row]) -> list[Row]:
        """Choose whole sites that hold some, and at most half, of every stratum, if there are any.

        The folds take the possible choices in turn, so that no one hospital calibrates them all.
        """
        sites = group_by(rows, "site")
        if len(sites) < FEWEST_SITES or not all(row.site for row in rows) or at_two_sites(rows):
            return []
        strata = self.by_slide(rows)
        totals = _count(rows, strata)

        def serves(part: list[Row]) -> bool:
            counts = _count(part, strata)
            is_large = len(part) >= min(len(rows) // _PARTS, _ENOUGH_SLIDES)
            return is_large and all(0 < counts[name] <= totals[name] / 2 for name in totals)

        choices = list(filter(serves, self.deal_sites(sites, min(_PARTS, len(sites)))))
        return choices[next(self._turns) % len(choices)] if choices else []

    def set_aside(self, rows: list[Row], purpose: str) -> list[Row]:
        """Choose a fifth of the patients, covering the most strata while leaving some of each."""
        if not rows:
            return []
        patients = group_by(rows, "patient")
        strata = self.by_slide(rows)

        def covered(part: list[Row]) -> int:
            return len(_count(part, strata))

        key = f"{self.seed} {purpose}"  # each fold draws its own
        parts = deal_patients(patients, strata, min(_PARTS, len(patients)), key)
        harmless = [part for part in parts if covered(without(rows, part)) == covered(rows)]

        def merit(part: list[Row]) -> tuple[int, int]:
            """Size counts only among tiny parts, so that the choice seldom changes."""
            return covered(part), min(len(group_by(part, "patient")), _PARTS)

        return max(harmless, key=merit, default=[])

    def deal_sites(self, sites: list[list[Row]], count: int) -> list[list[Row]]:
        strata = self.by_slide([row for site in sites for row in site])
        return deal_in(sites, [[] for _ in range(count)], strata, str(self.seed), unit="site")

    def by_slide(self, rows: list[Row]) -> dict[str, Sequence[str]]:
        return dict(zip((row.slide_id for row in rows), self.strata(rows), strict=True))


def _count(rows: list[Row], strata: dict[str, Sequence[str]]) -> Counter[str]:
    return Counter(stratum for row in rows for stratum in strata[row.slide_id])


def _ids(rows: list[Row]) -> tuple[str, ...]:
    return tuple(sorted(row.slide_id for row in rows))


def _warn_of_rare_classes(rows: list[Row], folds: int, notices: Notices) -> None:
    patients = group_by(rows, "patient")
    counts = Counter(label for slides in patients for label in {row.label for row in slides})
    if rare := [f"{label} ({count})" for label, count in sorted(counts.items()) if count < folds]:
        notices.note(
            "rare_classes",
            f"Some classes have fewer patients than the {folds} folds, so some folds cannot "
            f"test them: {some_of(rare)}.",
        )


def _check_classes(fold: Fold, outside_test: list[Row], title: str, notices: Notices) -> None:
    """Refuse a fold with under two classes to train on; warn of a class that it lacks."""
    labels = {row.slide_id: row.label for row in outside_test}
    trained = {labels[slide_id] for slide_id in fold.train}
    if len(trained) < 2:
        raise PgcidlError(
            f"{title} leaves {some_of(trained) or 'no slide'} to train on, and training needs "
            "two classes. Add slides from more patients, or change the split."
        )
    if absent := sorted(set(labels.values()) - trained):
        notices.note(
            "class_not_trained",
            f"{title} has no training slide of {some_of(absent)}, and cannot learn it.",
        )
