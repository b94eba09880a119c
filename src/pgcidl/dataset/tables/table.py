"""Checking and joining one sheet or several into the label table: one row for each slide."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pgcidl._errors import PgcidlError
from pgcidl._names import CENSORED_MARK, MISSING_MARKS, id_key, is_missing, some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl.dataset.tables.columns import (
    EXTRA,
    LIKE_SPLIT,
    OPTIONS,
    SPELLINGS,
    ColumnSpec,
    has_column,
)
from pgcidl.dataset.tables.rows import SPLITS, Row, parse_row
from pgcidl.dataset.tables.sheet import Sheet
from pgcidl.dataset.tables.values import CENSORED, FREE_TEXT, with_plain_values


@dataclass(frozen=True)
class Table:
    """The label table: one row for each slide. Its paths are relative to the folder of `path`."""

    path: Path
    rows: tuple[Row, ...]
    columns: frozenset[str] = frozenset()  # those of ours that a sheet had, even with empty cells


def make_table(
    sheets: Sequence[Sheet], spec: ColumnSpec, notices: Notices, *, need_labels: bool
) -> Table:
    """Check the sheets and join them: by slide or, where one lists no slides, by patient.

    A row that cannot be used is logged as a fault in `notices`, so that all are reported at once.
    """
    if spec.is_label_fixed:  # the labels of class folders and split files may be another target's
        sheets = [s if "label" in s.names else s.without(["label"]) for s in sheets]
    _check_columns(sheets, spec, need_labels, notices)
    _announce_stand_ins(sheets, spec, notices)
    sheets = _with_found_split(sheets, notices)
    sheets = [with_plain_values(sheet, spec, notices) for sheet in sheets]
    spellings = _spellings(sheets, spec, notices)
    slides: dict[str, dict[str, Any]] = {}  # the filled cells of each, by its id's key
    for sheet in sorted(sheets, key=lambda sheet: "slide_id" not in sheet.cells):
        _join(slides, _parse_rows(sheet, spellings, notices), sheet, notices)
    # The order of the extra columns is part of a run's digest, so it must not follow the sheets'.
    columns = list({**SPELLINGS, **spec.chosen, "line": None})
    rows = [Row.of({c: cells[c] for c in columns if c in cells}) for cells in slides.values()]
    if any(sheet.is_split_file for sheet in sheets):
        unlisted = [row.slide_id for row in rows if not (row.split or row.fold)]
        notices.about("no_split", unlisted, "Slides that are in no split are left out")
        rows = [row for row in rows if row.split or row.fold]
    if spec.event:
        rows = [_with_outcome(row, spec.event) for row in rows]
    path = next((sheet.path for sheet in sheets if "path" in sheet.cells), sheets[0].path)
    return Table(path, tuple(rows), _columns_in(sheets).intersection(SPELLINGS))


def _columns_in(sheets: Sequence[Sheet]) -> frozenset[str]:
    return frozenset(column for sheet in sheets for column in sheet.cells.columns)


def _with_outcome(row: Row, event_column: str) -> Row:
    """Join a row's time and event in its label, which is empty unless it has both."""
    event = row.cell(event_column)
    label = row.label if event else ""
    if label and event == CENSORED:
        label += CENSORED_MARK
    extra = tuple((name, text) for name, text in row.extra if name != event_column)
    return replace(row, label=label, extra=extra)


def _check_columns(
    sheets: Sequence[Sheet], spec: ColumnSpec, need_labels: bool, notices: Notices
) -> None:
    """Refuse a sheet that has no rows, and a column that no sheet has unless it can be spared."""
    if empty := [sheet.path.name for sheet in sheets if sheet.cells.empty]:
        raise PgcidlError(f"{empty[0]} has a header but no rows. Add one for each slide.")
    header = list(dict.fromkeys(name for sheet in sheets for name in sheet.header if name))
    found = _columns_in(sheets)
    other_uses = {"patient_id", "site", "mpp", "path", *(EXTRA + name for name in spec.covariates)}
    has_other_use = found & other_uses or any(has_column(header, t) for t in spec.other_targets)
    if "patient_id" in spec.named and not has_column(header, spec.named["patient_id"]):
        found -= {"patient_id"}  # a usual name serves only beside a table with the given one
    expected = ["slide_id", "label"] if need_labels or "label" in spec.optional else ["slide_id"]
    names = {**spec.remembered, **spec.chosen}
    tables = " and ".join(sheet.path.name for sheet in sheets)
    verb = "has" if len(sheets) == 1 else "have"
    missing = []
    for column in dict.fromkeys([*expected, *spec.chosen]):
        if column in found:
            continue
        lack = f"{tables} {verb} no {names.get(column, column)} column"
        remedy = _remedy_for(column, spec)
        is_outcome = column in ("label", EXTRA + spec.event)
        if column in spec.optional and not is_outcome:
            notices.note("absent_column", f"{lack}, so what needs it is left out of the results.")
        elif column in spec.optional and has_other_use and not need_labels:
            notices.note(
                "no_labels", f"{lack}, so nothing will be scored for this target. {remedy}."
            )
        else:
            missing.append(
                f"{lack}, only {some_of(map(repr, header), 20) or 'splits'}. {remedy}, or give "
                "--labels another table that has it."
            )
    if missing:
        raise PgcidlError("\n".join(dict.fromkeys(missing)))


def _remedy_for(column: str, spec: ColumnSpec) -> str:
    if spec.event and column in ("label", EXTRA + spec.event):
        return "Name the outcome with --time-column and its event"
    return f"Choose one with {OPTIONS[column]}" if column in OPTIONS else "Check its spelling"


def _announce_stand_ins(sheets: Sequence[Sheet], spec: ColumnSpec, notices: Notices) -> None:
    """Say where a column with a usual name serves in place of the one that a model learnt from."""
    absent = [column for column in FREE_TEXT if column in spec.remembered.keys() - spec.named]
    for column in absent:
        for sheet in sheets:
            if column in sheet.names:
                notices.note(
                    "other_column",
                    f"{sheet.path.name} has no {spec.remembered[column]} column, which the model "
                    f"was trained with, so {sheet.names[column]!r} is used. If that is wrong, "
                    f"choose another with {OPTIONS[column]}.",
                )


def _with_found_split(sheets: Sequence[Sheet], notices: Notices) -> list[Sheet]:
    """Take the one column that says train and test as the split, unless the tables have one.

    A cohort's official split may have any name, and its test slides must not be trained on.
    """
    unnamed = [name for name in _columns_in(sheets) if name.startswith(LIKE_SPLIT)]
    found = []
    for sheet in sheets:
        for name in sheet.cells.columns[sheet.cells.columns.isin(unnamed)]:
            words = {text.lower() for text in sheet.cells[name] if text and not is_missing(text)}
            if len({SPLITS[word] for word in words & SPLITS.keys()}) > 1:
                found.append((sheet, name, words))
    if found and not _columns_in(sheets) & {"split", "fold"}:
        names = some_of(repr(name.removeprefix(LIKE_SPLIT)) for _, name, _ in found)
        source, name, words = found[0]
        if len(found) == 1 and words <= SPLITS.keys():
            notices.note(
                "found_split",
                f"The column {names} is taken as the split. To make new folds, remove it.",
            )
            renamed = replace(source, cells=source.cells.rename(columns={name: "split"}))
            sheets = [renamed if sheet is source else sheet for sheet in sheets]
        else:
            notices.note(
                "unused_split",
                f"The split in {names} is not used, so its test slides may be trained on. Name one "
                "column with --split-column, and keep only train, val and test in it.",
            )
    return [sheet.without(unnamed) for sheet in sheets]


def _spellings(
    sheets: Sequence[Sheet], spec: ColumnSpec, notices: Notices
) -> dict[str, dict[str, str]]:
    """For each column of free text, the one spelling that stands for each of its values."""
    columns = [*FREE_TEXT, *(EXTRA + name for name in spec.targets)]
    text = pd.concat(sheet.cells.reindex(columns=columns, fill_value="") for sheet in sheets)
    spellings = {column: _commonest_spellings(text[column], notices) for column in columns}
    for name in spellings["patient_id"]:
        if spelling_key(name) in MISSING_MARKS:
            notices.note(
                "unknown_patient",
                f"{name!r} is taken as one patient. If it means unknown, empty those cells.",
            )
    return spellings


def _commonest_spellings(values: "pd.Series[str]", notices: Notices) -> dict[str, str]:
    """Map each value to the commonest of those that differ from it only in case or spacing."""
    key = id_key if values.name == "patient_id" else spelling_key
    counts = values.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    variants = defaultdict(list)
    for value in counts.index:
        variants[key(value)].append(value)
    if merged := [" = ".join(map(repr, group)) for group in variants.values() if len(group) > 1]:
        column = str(values.name).removeprefix(EXTRA)
        notices.note(
            "merged_spellings",
            f"In the {column} column these spellings count as one: {some_of(merged)}.",
        )
    return {value: group[0] for group in variants.values() for value in group}


def _parse_rows(
    sheet: Sheet, spellings: dict[str, dict[str, str]], notices: Notices
) -> dict[str, Row]:
    """Parse a sheet into one row for each slide, or for each patient if it lists no slides."""
    rows: dict[str, Row] = {}
    repeated = []
    faults = []
    columns = list(sheet.cells.columns)
    for line, *values in sheet.cells.itertuples(name=None):
        cells = dict(zip(columns, values, strict=True))
        spelt = {name: spellings[name][cells[name]] for name in spellings if name in cells}
        try:
            row = parse_row(line, cells | spelt)
        except PgcidlError as fault:
            faults.append(f"line {line}: {fault}")
            continue
        name = row.slide_id or row.patient_id
        earlier = rows.setdefault(id_key(name), row)
        if replace(earlier, slide_id=row.slide_id) != row:
            faults.append(
                f"{name} is on lines {earlier.line} and {row.line} with different values. Keep one "
                "row, or give each slide its own slide_id."
            )
        elif earlier is not row:
            repeated.append(name)
    sheet.log_faults(faults, notices)
    notices.about("repeated_rows", repeated, "Repeated rows count once")
    return rows


def _join(
    slides: dict[str, dict[str, Any]], rows: dict[str, Row], sheet: Sheet, notices: Notices
) -> None:
    """Add a sheet's rows to `slides`: they fill empty cells, and must agree with filled ones."""
    if "slide_id" not in sheet.cells:
        patients = {key: id_key(cells.get("patient_id", "")) for key, cells in slides.items()}
        rows = {key: rows[patient] for key, patient in patients.items() if patient in rows}
        if not rows:
            notices.fault(
                f"No patient of {sheet.path.name} has a slide in the other tables. Give them a "
                "patient_id column, with the same ids."
            )
    for key, row in rows.items():
        cells = slides.setdefault(key, {})
        for column, value in row.cells().items():
            earlier = cells.setdefault(column, value)
            if earlier != value and column not in ("slide_id", "path", "line"):
                notices.fault(
                    f"{sheet.path.name} gives {cells['slide_id']} the {column.lstrip(EXTRA)} "
                    f"{value!r}, and another table {earlier!r}. Keep one of the two."
                )
