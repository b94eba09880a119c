"""The folds that a table or `--splits` assigns: checking them, and dealing in new patients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl._notices import Notices
from pgcidl.dataset.dealing import Strata, at_two_sites, deal_in, group_by, without
from pgcidl.dataset.tables.rows import Row

BORROWED = "borrowed"  # the side of the slides that an earlier run set aside for validation


def check_assignments(rows: Sequence[Row], *, allow_overlap: bool = False) -> None:
    """Refuse a split column that has gaps, and given splits that divide a patient."""
    gaps = [row.slide_id for row in rows if not row.split]
    if 0 < len(gaps) < len(rows) and not any(map(_has_folds, rows)):
        raise PgcidlError(
            f"The split column is empty for {some_of(gaps)}. Fill it in, or delete those rows."
        )
    if not allow_overlap and (divided := divided_patients(rows)):
        raise PgcidlError(
            "Some patients are on two sides of the split, which would flatter the metrics: "
            f"{some_of(f'{name} ({where})' for name, where in divided.items())}. Keep each "
            "patient's slides together or, to repeat a paper's splits, add --allow-patient-overlap."
        )


def divided_patients(rows: Sequence[Row]) -> dict[str, str]:
    """The patients whom the given splits divide, each with the sides in words."""
    has_folds = any(row.fold for row in rows if row.split != "test")
    sides = defaultdict(set)
    for row in rows:
        by_column = row.split
        if has_folds and row.split != "test":
            by_column = row.fold and f"fold {row.fold}"
        for fold, side in row.sides or [("", by_column)]:
            if side:
                sides[_whose(row), fold].add("train" if side == BORROWED else side)
    divided: dict[str, str] = {}
    for (name, fold), found in sides.items():
        if name and len(found) > 1:
            where = f" in fold {fold}" if fold else ""
            divided.setdefault(name, " and ".join(sorted(found)) + where)
    return divided


def _whose(row: Row) -> str:
    if row.whole and not row.patient_id:
        return f"the regions of {row.whole}, which have no patient_id"
    return row.patient_id


def _has_folds(row: Row) -> bool:
    return bool(row.sides or (row.fold and row.split != "test"))


def completed(rows: Sequence[Row], seed: int, strata: Strata, notices: Notices) -> list[Row]:
    """The rows, sorted. If only some have their folds, the others are dealt in around them.

    A new slide follows its patient, or its site if the folds keep sites whole. A test split stays
    as it is.
    """
    rows = sorted(rows, key=lambda row: row.slide_id)
    placed = [row for row in rows if _has_folds(row) or row.split == "test"]
    new = without(rows, placed)
    if not new or not any(map(_has_folds, rows)):
        return rows
    what = "Slides without a fold were dealt into the others' folds"
    notices.about("dealt_in", [row.slide_id for row in new], what)
    placed = list(map(_without_borrowing, placed))
    by_site = all(row.site for row in rows) and keeps_sites_whole(placed)
    unit: Literal["patient", "site"] = "site" if by_site and not at_two_sites(rows) else "patient"
    leaders = {getattr(row, unit): row for row in placed if row.split != "test"}
    followed = {row.patient: row for row in placed}
    strangers = []
    for row in new:
        if leader := followed.get(row.patient) or leaders.get(getattr(row, unit)):
            placed.append(_placed_like(leader, row))
        else:
            strangers.append(row)
    places, weights = _places([row for row in placed if row.split != "test"])
    if strangers and not places:
        raise PgcidlError("None of the given folds' training slides is among the inputs.")
    dealt = [row for place in places for row in place] + strangers
    strata_of = dict(zip((row.slide_id for row in dealt), strata(dealt), strict=True))
    parts = deal_in(group_by(strangers, unit), places, strata_of, str(seed), weights, unit)
    for place, part in zip(places, parts, strict=True):
        placed += [_placed_like(place[0], row) for row in part[len(place) :]]
    return sorted(placed, key=lambda row: row.slide_id)


def _without_borrowing(row: Row) -> Row:
    """New slides take part in validation too, so its slides are set aside anew."""
    sides = [(name, "train" if side == BORROWED else side) for name, side in row.sides]
    return replace(row, sides=tuple(sides))


def _placed_like(other: Row, row: Row) -> Row:
    return replace(row, split=other.split, fold=other.fold, sides=other.sides)


def _place_of(row: Row) -> tuple[str, ...]:
    """What all rows share that are on the same side in each fold."""
    if row.split == "test":
        return ("test",)
    return (row.fold, *(f"{name} {side}" for name, side in row.sides if side in ("val", "test")))


def _places(rows: list[Row]) -> tuple[list[list[Row]], list[int] | None]:
    """The rows in groups of the same place, and the groups' weights unless they are equal folds."""
    places = defaultdict(list)
    for row in rows:
        places[_place_of(row)].append(row)
    folds = [found for place, found in places.items() if any(place)]
    is_one_fold_each = all(sum(map(bool, place)) <= 1 for place in places)
    names = {name for row in rows for name, _ in row.sides}
    if is_one_fold_each and folds and len(names) != 1:
        return folds, None
    return list(places.values()), [len(found) for found in places.values()]


def keeps_sites_whole(rows: list[Row]) -> bool:
    """Whether the rows' given folds test each site as one."""
    sites = group_by(rows, "site")
    return len(sites) > 1 and all(len({*map(_place_of, site)}) == 1 for site in sites)
