"""Checking and joining one sheet or several into the label table: one row for each slide."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pgcidl._errors import PgcidlError
from pgcidl._names import CENSORED_MARK, MISSING_MARKS, id_key, some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl.dataset.tables.columns import (
    EXTRA,
    OPTIONS,
    SPELLINGS,
    ColumnSpec,
    has_column,
)
from pgcidl.dataset.tables.numbers import NumberCheck
from pgcidl.dataset.tables.rows import Row, parse_row, parse_split
from pgcidl.dataset.tables.sheet import Sheet
from pgcidl.dataset.tables.sides import (
    SIDE_IN,
    with_found_split,
    with_named_splits,
    with_val_tested,
)
from pgcidl.dataset.tables.values import CENSORED, FREE_TEXT, with_plain_values

_CellsById = dict[str, dict[str, Any]]  # the filled cells of each slide or patient, by its id's key


@dataclass(frozen=True)
class Table:
    """The label table: one row for each slide. Its paths are relative to the folder of `path`."""

    path: Path
    rows: tuple[Row, ...]
    columns: frozenset[str] = frozenset()  # those of ours that a sheet had, even with empty cells

    def for_regions(self, slide_ids: Iterable[str]) -> "Table":
        """The table in which a slide's row fills those of these ids that are its regions."""
        rows = {spelling_key(row.slide_id): row for row in self.rows}
        slide_ids = list(slide_ids)
        spent = set()
        for slide_id in slide_ids:
            whole, _, name = slide_id.partition("/")
            if name and (shared := rows.get(spelling_key(whole))):
                row = rows.get(spelling_key(slide_id), Row(slide_id))
                rows[spelling_key(slide_id)] = row.filled_from(replace(shared, path=""))
                spent.add(spelling_key(whole))
        spent -= set(map(spelling_key, slide_ids))
        return replace(self, rows=tuple(row for key, row in rows.items() if key not in spent))


def make_table(
    sheets: Sequence[Sheet], spec: ColumnSpec, notices: Notices, *, need_labels: bool
) -> Table:
    """Check the sheets and join them: by slide or, where a row names no slide, by patient.

    A row that cannot be used is logged as a fault in `notices`, so that all are reported at once.
    """
    if spec.is_label_fixed:  # the labels of class folders and split files may be another target's
        sheets = [s if "label" in s.names else s.without(["label"]) for s in sheets]
    _check_columns(sheets, spec, need_labels, notices)
    _announce_stand_ins(sheets, spec, notices)
    sheets = with_found_split(sheets, notices)
    default_split = ""
    if not (spec.is_for_model or spec.has_given_splits):
        sheets, default_split = with_named_splits(sheets, notices)
    sheets = [with_plain_values(sheet, spec, notices) for sheet in sheets]
    spellings = _spellings(sheets, spec, notices)
    parsed = {sheet: _parse_rows(sheet, spellings, notices) for sheet in sheets}
    slides: _CellsById = {}
    for sheet, (by_slide, _) in parsed.items():
        _join(slides, by_slide, sheet, notices)
    for sheet, (_, by_patient) in parsed.items():
        _join(slides, _for_slides(slides, by_patient, sheet, notices), sheet, notices)
    # The order of the extra columns is part of a run's digest, so it must not follow the sheets'.
    columns = list({**SPELLINGS, **spec.chosen, "line": None})
    rows = [_row_of({"split": default_split} | cells, columns) for cells in slides.values()]
    has_sides = any(row.sides for row in rows)
    if has_sides and not spec.is_for_model:
        rows = with_val_tested(rows, notices)
    if any(sheet.is_split_file for sheet in sheets) or (has_sides and not spec.is_for_model):
        unlisted = [row.slide_id for row in rows if not row.is_placed]
        notices.about("no_split", unlisted, "Slides that are in no split are left out")
        rows = [row for row in rows if row.is_placed]
    NumberCheck(spec, notices, is_strict=need_labels or not spec.is_for_model).labels(rows)
    if spec.event:
        rows = [_with_outcome(row, spec.event) for row in rows]
    path = next((sheet.path for sheet in sheets if "path" in sheet.cells), sheets[0].path)
    return Table(path, tuple(rows), _columns_in(sheets).intersection(SPELLINGS))


def _row_of(cells: dict[str, Any], columns: list[str]) -> Row:
    row = Row.of({column: cells[column] for column in columns if column in cells})
    sides = {name[1:]: side for name, side in cells.items() if name.startswith(SIDE_IN)}
    return row.with_sides(sides) if sides else row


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
) -> tuple[_CellsById, _CellsById]:
    """Parse a sheet into the cells of each slide, and of each patient whose row names no slide.

    Several rows for one of them fill each other's empty cells, as in REDCap's and the GDC's tables.
    """
    by_slide: _CellsById = {}
    by_patient: _CellsById = {}
    first_lines: dict[tuple[str, str], int] = {}  # on which an id has a value in a column
    repeated: dict[str, None] = {}
    faults = []
    columns = list(sheet.cells.columns)
    side_columns = [name for name in columns if name.startswith(SIDE_IN)]
    for line, *values in sheet.cells.itertuples(name=None):
        texts = dict(zip(columns, values, strict=True))
        spelt = {name: spellings[name][texts[name]] for name in spellings if name in texts}
        sides = {name: parse_split(texts.pop(name)) for name in side_columns}
        try:
            row = parse_row(line, texts | spelt)
        except PgcidlError as fault:
            faults.append(f"line {line}: {fault}")
            continue
        name = row.slide_id or row.patient_id
        known = by_slide if row.slide_id else by_patient
        key = id_key(name)
        cells = known.setdefault(key, {})
        given = row.cells() | {column: side for column, side in sides.items() if side}
        for column in given:
            first_lines.setdefault((key, column), line)
        if differing := _fill(cells, given, ignored=("slide_id", "line")):
            column = differing[0]
            remedy = ", or give each slide its own slide_id" if row.slide_id else ""
            faults.append(
                f"{name} is on lines {first_lines[key, column]} and {line} with different values "
                f"of {sheet.names.get(column, _title(column))}: {cells[column]!r} and "
                f"{given[column]!r}. Keep one row{remedy}."
            )
        elif cells["line"] != line:
            repeated[name] = None
    sheet.log_faults(faults, notices)
    notices.about("repeated_rows", repeated, "Repeated rows count once")
    return by_slide, by_patient


def _fill(cells: dict[str, Any], given: dict[str, Any], ignored: Sequence[str]) -> list[str]:
    """Fill the empty `cells` from those `given`, and return the columns in which they differ."""
    differing = [name for name, value in given.items() if cells.setdefault(name, value) != value]
    return [name for name in differing if name not in ignored]


def _title(column: str) -> str:
    if column.startswith(SIDE_IN):
        return f"side in fold {column.removeprefix(SIDE_IN)}"
    return column.removeprefix(EXTRA)


def _for_slides(
    slides: _CellsById, by_patient: _CellsById, sheet: Sheet, notices: Notices
) -> _CellsById:
    """The patients' cells, for each of their slides."""
    patients = {key: id_key(cells.get("patient_id", "")) for key, cells in slides.items()}
    found = {key: by_patient[patient] for key, patient in patients.items() if patient in by_patient}
    names = [cells["patient_id"] for cells in by_patient.values()]
    if "slide_id" in sheet.cells:
        text = "Patients' rows without a slide_id count for all their slides, if they have any"
        notices.about("patient_rows", names, text)
    elif not found:
        notices.fault(
            f"No patient of {sheet.path.name} has a slide in the other tables: it has ids like "
            f"{some_of(names[:2])}. Give them a patient_id column with the same ids, or choose "
            "this table's with --patient-column."
        )
    return found


def _join(slides: _CellsById, rows: _CellsById, sheet: Sheet, notices: Notices) -> None:
    """Add a sheet's rows to `slides`: they fill empty cells, and must agree with filled ones."""
    for key, given in rows.items():
        cells = slides.setdefault(key, {})
        for column in _fill(cells, given, ignored=("slide_id", "path", "line")):
            is_same_table = "slide_id" in sheet.cells and "slide_id" not in given
            other = "the slide's own row" if is_same_table else "another table"
            notices.fault(
                f"{sheet.path.name} gives {cells['slide_id']} the {_title(column)} "
                f"{given[column]!r}, and {other} {cells[column]!r}. Keep one of the two."
            )
