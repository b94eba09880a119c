"""Detecting data leakage from copies of one slide under several names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.dataset.folds import Fold


def check_copies(contents: Mapping[str, str], folds: Sequence[Fold], warnings: Warnings) -> None:
    """Refuse identical slides on two sides of a split, and warn of any other copies.

    `contents` maps each slide id to a hash of the slide's content.
    """
    by_content = defaultdict(list)
    for slide_id in sorted(contents):
        by_content[contents[slide_id]].append(slide_id)
    copies = [names for names in by_content.values() if len(names) > 1]
    sides = [set(side) for f in folds for side in (f.test, () if f.val_is_borrowed else f.val)]
    if divided := [ids for ids in copies if any(set(ids) & s and set(ids) - s for s in sides)]:
        raise PgcidlError(
            "Identical slides are on two sides of a split, which would flatter the metrics: "
            f"{some_of(map(' = '.join, divided))}. Keep one of each."
        )
    if copies:
        warnings.add(f"Identical slides count twice: {some_of(map(' = '.join, copies))}.")
