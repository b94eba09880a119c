"""Finding a cohort's official split in a column of any name, so that it is not trained on."""

from collections.abc import Sequence
from dataclasses import replace

from pgcidl._console import Warnings
from pgcidl._names import is_missing, some_of
from pgcidl.dataset.tables.columns import LIKE_SPLIT
from pgcidl.dataset.tables.rows import SPLITS
from pgcidl.dataset.tables.sheet import Sheet


def with_found_split(sheets: Sequence[Sheet], warnings: Warnings) -> list[Sheet]:
    """Take the one column that says train and test as the split, unless the tables have one."""
    found = [
        (sheet, name, {text.lower() for text in sheet.cells[name] if text and not is_missing(text)})
        for sheet in sheets
        for name in sheet.cells.columns
        if name.startswith(LIKE_SPLIT)
    ]
    found = [own for own in found if len({SPLITS[text] for text in own[2] & SPLITS.keys()}) > 1]
    names, taken = some_of(repr(name[1:]) for _, name, _ in found), {}
    if found and not any(name in sheet.cells for sheet in sheets for name in ("split", "fold")):
        if len(found) == 1 and found[0][2] <= SPLITS.keys():
            warnings.add(f"The column {names} is taken as the split. To make new folds, remove it.")
            taken = {found[0][1]: "split"}
        else:
            warnings.add(
                f"The split in {names} is not used, so its test slides may be trained on. Name one "
                "column with --split-column, and keep only train, val and test in it."
            )
    frames = (
        sheet.cells.rename(columns=taken if found and sheet is found[0][0] else {})
        for sheet in sheets
    )
    return [
        replace(sheet, cells=cells.loc[:, ~cells.columns.str.startswith(LIKE_SPLIT)])
        for sheet, cells in zip(sheets, frames, strict=True)
    ]
