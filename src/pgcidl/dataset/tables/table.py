"""The label table: one checked row per slide, joined from one file or several."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl.dataset.tables.columns import OPTIONS, SPELLINGS, Chosen
from pgcidl.dataset.tables.rows import MISSING_MARKS, Row, parse_row
from pgcidl.dataset.tables.sheet import Sheet

_NAMED_COLUMNS = ("label", "patient_id", "site")


@dataclass(frozen=True)
class Table:
    """Paths in the rows are relative to the folder of `path`."""

    path: Path
    rows: list[Row]


def make_table(
    sheets: Sequence[Sheet], chosen: Chosen, warnings: Warnings, *, need_labels: bool
) -> Table:
    """Sheets are joined by slide or, where one lists no slides, by patient.

    A row that cannot be used becomes one of the `warnings`' faults.
    """
    _check_columns(sheets, {"slide_id", *chosen, *["label"] * need_labels}, chosen)
    spellings = {
        column: _one_spelling(
            column, (cells.get(column, "") for s in sheets for _, cells in s.records), warnings
        )
        for column in _NAMED_COLUMNS
    }
    for name in spellings["patient_id"]:
        if spelling_key(name) in MISSING_MARKS:
            warnings.add(
                f"{name!r} is taken as one patient. If it means unknown, empty those cells."
            )
    joined: dict[str, Row] = {}
    for sheet in sorted(sheets, key=lambda sheet: not sheet.has("slide_id")):
        rows = _rows_of(sheet, spellings, warnings)
        if not sheet.has("slide_id"):
            rows = _for_each_slide(sheet, rows, joined, warnings)
        for key, row in rows.items():
            joined[key] = _merged(joined.get(key, row), row, sheet, warnings)
    kept = list(joined.values())
    if any(sheet.is_split_file for sheet in sheets):
        if unlisted := [row.slide_id for row in kept if not (row.split or row.fold)]:
            warnings.add(
                f"Slides that are in no split are left out ({len(unlisted)}): {some_of(unlisted)}."
            )
        kept = [row for row in kept if row.split or row.fold]
    return Table(next((sheet for sheet in sheets if sheet.has("path")), sheets[0]).path, kept)


def _check_columns(sheets: Sequence[Sheet], required: set[str], chosen: Chosen) -> None:
    for sheet in sheets:
        if not sheet.records:
            raise PgcidlError(
                f"{sheet.path.name} has a header but no rows. Add one for each slide."
            )
    names = " and ".join(sheet.path.name for sheet in sheets)
    present = some_of({repr(name): None for sheet in sheets for name in sheet.header if name}, 20)
    has = "has" if len(sheets) == 1 else "have"
    missing = [
        f"{names} {has} no {chosen.get(column, column)} column, only {present or 'splits'}. "
        f"Choose one with {option}, or give --labels another table that has it."
        for column, option in OPTIONS.items()
        if column in required and not any(sheet.has(column) for sheet in sheets)
    ]
    if missing:
        raise PgcidlError("\n".join(missing))


def _rows_of(
    sheet: Sheet, spellings: dict[str, dict[str, str]], warnings: Warnings
) -> dict[str, Row]:
    """By slide, or by patient in a sheet without slides."""
    rows: dict[str, Row] = {}
    repeated, faults = [], []
    for line, cells in sheet.records:
        spelt = {name: spellings[name][cells[name]] for name in _NAMED_COLUMNS if name in cells}
        try:
            row = parse_row(line, cells | spelt)
        except PgcidlError as fault:
            faults.append(f"line {line}: {fault}")
            continue
        name = row.slide_id or row.patient_id
        earlier = rows.setdefault(spelling_key(name), row)
        if dataclasses.replace(earlier, slide_id=row.slide_id) != row:
            faults.append(
                f"{name} is on lines {earlier.line} and {row.line} with different values. Keep one "
                "row, or give each slide its own slide_id."
            )
        elif earlier is not row:
            repeated.append(name)
    if faults:
        listed = some_of((f"\n  {fault}" for fault in faults), 50, separator="")
        warnings.fault(f"{sheet.path.name} cannot be used:{listed}")
    if repeated:
        warnings.add(f"Repeated rows count once ({len(repeated)}): {some_of(repeated)}.")
    return rows


def _for_each_slide(
    sheet: Sheet, patients: dict[str, Row], slides: dict[str, Row], warnings: Warnings
) -> dict[str, Row]:
    found = {
        key: patients[spelling_key(row.patient_id)]
        for key, row in slides.items()
        if spelling_key(row.patient_id) in patients
    }
    if not found:
        warnings.fault(
            f"No patient of {sheet.path.name} has a slide in the other tables. Give them a "
            "patient_id column, with the same ids."
        )
    return found


def _merged(first: Row, second: Row, sheet: Sheet, warnings: Warnings) -> Row:
    added = {}
    for column in SPELLINGS:
        old, new = getattr(first, column), getattr(second, column)
        if not old:
            added[column] = new
        elif new and old != new and column not in ("slide_id", "path"):
            warnings.fault(
                f"{sheet.path.name} gives {first.slide_id} the {column} {new!r}, and another "
                f"table {old!r}. Keep one of the two."
            )
    return dataclasses.replace(first, **added)


def _one_spelling(column: str, values: Iterable[str], warnings: Warnings) -> dict[str, str]:
    """Map each value to the commonest of those that differ from it only in case or spacing."""
    counts = Counter(values)
    variants = defaultdict(list)
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        variants[spelling_key(value)].append(value)
    merged = [" = ".join(map(repr, group)) for group in variants.values() if len(group) > 1]
    if merged:
        warnings.add(f"In the {column} column these spellings count as one: {some_of(merged)}.")
    return {value: group[0] for group in variants.values() for value in group}
