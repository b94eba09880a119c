"""Finding a cohort's official split where no column is named split: its test must not train."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from pgcidl._names import is_missing, listed, some_of
from pgcidl._notices import Notices
from pgcidl.dataset.tables.columns import LIKE_SPLIT
from pgcidl.dataset.tables.rows import SPLITS, Row, is_a_split, side_in_name
from pgcidl.dataset.tables.sheet import Sheet

SIDE_IN = "@"  # before a fold's name, for the column that has each slide's side in that fold


def with_found_split(sheets: Sequence[Sheet], notices: Notices) -> list[Sheet]:
    """Take a column that says train and test as the split, or numbered ones as the folds."""
    has_split = any(column in sheet.cells for sheet in sheets for column in ("split", "fold"))
    found = [] if has_split else [name for sheet in sheets for name in _split_columns(sheet)]
    names = some_of(repr(name.removeprefix(LIKE_SPLIT)) for name in found)
    folds = fold_columns(sheets) if found else {}
    renamed = {}
    if folds:
        renamed = {column: SIDE_IN + fold for fold, column in folds.items()}
        notices.note(
            "found_folds",
            f"The columns {names} are taken as {len(folds)} folds. To use one alone, name it "
            "with --split-column.",
        )
    elif len(found) == 1 and _words_in(sheets, found[0]) <= SPLITS.keys():
        renamed = {found[0]: "split"}
        notices.note(
            "found_split",
            f"The column {names} is taken as the split. To make new folds, remove it.",
        )
    elif found:
        notices.note(
            "unused_split",
            f"The split in {names} is not used, so its test slides may be trained on. Name one "
            "column with --split-column, and keep only train, val and test in it.",
        )
    sheets = [replace(sheet, cells=sheet.cells.rename(columns=renamed)) for sheet in sheets]
    return [sheet.without(_unnamed(sheet)) for sheet in sheets]


def fold_columns(sheets: Sequence[Sheet]) -> dict[str, str]:
    """Each fold's column, if the splits' names differ only in a number, as fold_0 and fold_1."""
    columns = {name: None for sheet in sheets for name in _split_columns(sheet)}
    parts = [re.split("([0-9]{1,9})", name) for name in columns]
    if {len(part) for part in parts} != {3} or len({(p[0], p[2]) for p in parts}) > 1:
        return {}
    if any(_words_in(sheets, name) - SPLITS.keys() for name in columns):
        return {}
    folds = {str(int(part[1])): name for part, name in zip(parts, columns, strict=True)}
    return folds if len(folds) == len(columns) > 1 else {}


def _unnamed(sheet: Sheet) -> list[str]:
    return [name for name in sheet.cells.columns if name.startswith(LIKE_SPLIT)]


def _split_columns(sheet: Sheet) -> list[str]:
    """The columns without a known name that have at least two of train, val and test."""
    words = {name: _words_in([sheet], name) & SPLITS.keys() for name in _unnamed(sheet)}
    return [name for name in words if len({SPLITS[word] for word in words[name]}) > 1]


def _words_in(sheets: Sequence[Sheet], column: str) -> set[str]:
    texts = {text for sheet in sheets for text in sheet.cells.get(column, [])}
    return {text.lower() for text in texts if text and not is_missing(text)}


def with_named_splits(sheets: Sequence[Sheet], notices: Notices) -> tuple[list[Sheet], str]:
    """Give the rows of train.csv, test.csv and the like the split that their names state.

    Also returns the split of the other tables' slides, which train if only a test set is named.
    """
    if any(name.startswith(SIDE_IN) for sheet in sheets for name in sheet.cells.columns):
        return list(sheets), ""
    sides = _sides_of_tables([sheet.path for sheet in sheets])
    others = ""
    if not sides and (sides := _lone_test_set(sheets)):
        others = "train"
    named = []
    said = []
    for sheet in sheets:
        side = sides.get(sheet.path)
        if side and not any(sheet.cells.get("split", [])):
            cells = sheet.cells.assign(split=pd.Series(side, sheet.cells.index, object))
            named.append(replace(sheet, cells=cells, is_split_file=not others))
            said.append(f"{Path(*sheet.path.parts[-2:])} is {side}")
        else:
            named.append(sheet)
    if not said:
        return named, ""
    notices.note(
        "named_split",
        f"The split is taken from the names: {listed(said)}. To make new folds, rename them.",
    )
    return named, others


def _sides_of_tables(paths: Sequence[Path]) -> dict[Path, str]:
    """The split of each table that has one: by the files' names, or else by their folders'."""
    folders = {path: path.absolute().parent for path in paths}
    # A folder that holds the others' folders says nothing of its own tables.
    outer = {above for folder in folders.values() for above in folder.parents}
    by_file = {path: path.name for path in paths}
    by_folder = {path: folder.name for path, folder in folders.items() if folder not in outer}
    for names in (by_file, by_folder):
        sides = {path: side_in_name(name)[0] for path, name in names.items()}
        if is_a_split(set(sides.values())):
            return {path: side for path, side in sides.items() if side}
    return {}


def _lone_test_set(sheets: Sequence[Sheet]) -> dict[Path, str]:
    """The tables named test that give no new column, and leave out some of another table's ids."""
    sides = {sheet.path: side_in_name(sheet.path.name)[0] for sheet in sheets}
    others = [sheet for sheet in sheets if not sides[sheet.path]]
    if any(any(sheet.cells.get("split", [])) for sheet in others):
        return {}

    def is_part_of(test: Sheet, other: Sheet) -> bool:
        if not set(test.cells.columns) <= set(other.cells.columns):
            return False
        ids = "slide_id" if "slide_id" in test.cells else "patient_id"
        return not set(other.cells[ids]) <= set(test.cells[ids])

    tests = [sheet for sheet in sheets if sides[sheet.path] == "test"]
    if not any(is_part_of(test, other) for test in tests for other in others):
        return {}
    return {path: side for path, side in sides.items() if side}


def with_val_tested(rows: Sequence[Row], notices: Notices) -> list[Row]:
    """Test the val slides of each given fold that has no test: they are its held-out part."""
    pairs = {pair for row in rows for pair in row.sides}
    untested = {fold for fold, side in pairs if side == "val" and (fold, "test") not in pairs}
    if not untested:
        return list(rows)
    notices.note(
        "val_is_test",
        "Where a fold has only train and val, its val slides are the test, and the validation "
        "slides are set aside from train.",
    )
    tested = []
    for row in rows:
        sides = dict(row.sides)
        sides.update({fold: "test" for fold in untested if sides.get(fold) == "val"})
        tested.append(row.with_sides(sides))
    return tested
