"""Checking and joining one sheet or several into the label table: one row for each slide."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import CENSORED_MARK, MISSING_MARKS, id_key, some_of, spelling_key
from pgcidl.dataset.tables.columns import EXTRA, OPTIONS, SPELLINGS, plain
from pgcidl.dataset.tables.found_split import with_found_split
from pgcidl.dataset.tables.rows import Row, parse_row
from pgcidl.dataset.tables.sheet import Sheet
from pgcidl.dataset.tables.values import CENSORED, with_plain_values
from pgcidl.dataset.tables.wanted import Wanted

_FREE_TEXT = ["label", "patient_id", "site"]


@dataclass(frozen=True)
class Table:
    """The label table: one row for each slide. Its paths are relative to the folder of `path`."""

    path: Path
    rows: tuple[Row, ...]


def make_table(
    sheets: Sequence[Sheet], wanted: Wanted, warnings: Warnings, *, need_labels: bool
) -> Table:
    """Check the sheets and join them: by slide or, where one lists no slides, by patient.

    A row that cannot be used is logged as a fault in `warnings`, so that all are reported at once.
    """
    _check_columns(sheets, wanted, need_labels, warnings)
    sheets = with_found_split(sheets, warnings)
    sheets = [with_plain_values(sheet, wanted, warnings) for sheet in sheets]
    free = [*_FREE_TEXT, *(EXTRA + name for name in wanted.targets)]
    text = pd.concat(sheet.cells.reindex(columns=free, fill_value="") for sheet in sheets)
    spellings = {column: _commonest_spellings(text[column], warnings) for column in free}
    for name in spellings["patient_id"]:
        if spelling_key(name) in MISSING_MARKS:
            warnings.add(
                f"{name!r} is taken as one patient. If it means unknown, empty those cells."
            )
    columns = list({**SPELLINGS, **wanted.chosen, "line": None})
    slides = _frame_of({}, columns)
    for sheet in sorted(sheets, key=lambda sheet: "slide_id" not in sheet.cells):
        new = _frame_of(_parse_rows(sheet, spellings, warnings), columns)
        slides = _join(slides, new, sheet, warnings)
    if any(sheet.is_split_file for sheet in sheets):
        listed = slides[["split", "fold"]].notna().any(axis=1)
        unlisted = list(slides["slide_id"][~listed])
        warnings.about(unlisted, "Slides that are in no split are left out")
        slides = slides[listed]
    records = slides.to_dict("records")
    rows = tuple(Row.of({str(k): v for k, v in row.items() if pd.notna(v)}) for row in records)
    if wanted.event:
        rows = tuple(_with_outcome(row, wanted.event) for row in rows)
    return Table(next((sheet for sheet in sheets if "path" in sheet.cells), sheets[0]).path, rows)


def _with_outcome(row: Row, event_column: str) -> Row:
    """Join a row's time and event in its label, which is empty unless it has both."""
    event, extra = row.cell(event_column), tuple(c for c in row.extra if c[0] != event_column)
    label = row.label + CENSORED_MARK * (event == CENSORED) if row.label and event else ""
    return replace(row, label=label, extra=extra)


def _check_columns(
    sheets: Sequence[Sheet], wanted: Wanted, need_labels: bool, warnings: Warnings
) -> None:
    """Refuse a sheet that has no rows, and a wanted column that no sheet has."""
    if empty := [sheet.path.name for sheet in sheets if sheet.cells.empty]:
        raise PgcidlError(f"{empty[0]} has a header but no rows. Add one for each slide.")
    names = " and ".join(sheet.path.name for sheet in sheets)
    present = some_of({repr(name): None for sheet in sheets for name in sheet.header if name}, 20)
    has = "has" if len(sheets) == 1 else "have"
    chosen, missing = wanted.chosen, []
    for column in dict.fromkeys(["slide_id", *["label"] * need_labels, *chosen]):
        is_named = column != "patient_id" or any(
            plain(chosen[column]) in map(plain, s.header) for s in sheets
        )
        if is_named and any(column in sheet.cells for sheet in sheets):
            continue
        lack = f"{names} {has} no {chosen.get(column, column)} column"
        is_outcome = column in ("label", EXTRA + wanted.event)
        if column in wanted.optional and not (need_labels and is_outcome):
            warnings.add(f"{lack}, so what needs it is left out of the results.")
            continue
        option = None if column == "label" and wanted.event else OPTIONS.get(column)
        remedy = f"Choose one with {option}" if option else "Check its spelling"
        missing.append(
            f"{lack}, only {present or 'splits'}. {remedy}, or give --labels another table that "
            "has it."
        )
    if missing:
        raise PgcidlError("\n".join(dict.fromkeys(missing)))


def _parse_rows(
    sheet: Sheet, spellings: dict[str, dict[str, str]], warnings: Warnings
) -> dict[bytes, Row]:
    """Parse a sheet into one row for each slide, or for each patient if it lists no slides."""
    rows: dict[bytes, Row] = {}
    repeated, faults = [], []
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
        earlier = rows.setdefault(_join_key(name), row)
        if replace(earlier, slide_id=row.slide_id) != row:
            faults.append(
                f"{name} is on lines {earlier.line} and {row.line} with different values. Keep one "
                "row, or give each slide its own slide_id."
            )
        elif earlier is not row:
            repeated.append(name)
    sheet.log_faults(faults, warnings)
    warnings.about(repeated, "Repeated rows count once")
    return rows


def _join_key(name: str) -> bytes:
    # Bytes, because pandas cannot group by the text of a file name that is not valid Unicode.
    return id_key(name).encode(errors="surrogatepass")


def _frame_of(rows: dict[bytes, Row], columns: list[str]) -> pd.DataFrame:
    return pd.DataFrame([row.cells() for row in rows.values()], list(rows), columns, dtype=object)


def _join(slides: pd.DataFrame, new: pd.DataFrame, sheet: Sheet, log: Warnings) -> pd.DataFrame:
    """Add a sheet's rows to `slides`: they fill empty cells, and must agree with filled ones."""
    if "slide_id" not in sheet.cells:
        patients = [_join_key(name) for name in slides["patient_id"].fillna("")]
        new = new.reindex(patients).set_axis(slides.index).dropna(how="all")
        if new.empty:
            log.fault(
                f"No patient of {sheet.path.name} has a slide in the other tables. Give them a "
                "patient_id column, with the same ids."
            )
    joined = pd.concat([slides, new]).groupby(level=0, sort=False).first()
    old = joined.reindex(new.index)
    differs = (new.notna() & new.ne(old)).drop(columns=["slide_id", "path", "line"])
    for at, position in zip(*differs.to_numpy(bool).nonzero(), strict=True):
        column = differs.columns[position]
        log.fault(
            f"{sheet.path.name} gives {old['slide_id'].iloc[at]} the {column.lstrip(EXTRA)} "
            f"{new[column].iloc[at]!r}, and another table {old[column].iloc[at]!r}. "
            "Keep one of the two."
        )
    return joined


def _commonest_spellings(values: "pd.Series[str]", warnings: Warnings) -> dict[str, str]:
    """Map each value to the commonest of those that differ from it only in case or spacing."""
    variants, key = defaultdict(list), id_key if values.name == "patient_id" else spelling_key
    for value in (
        values.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    ):
        variants[key(value)].append(value)
    if merged := [" = ".join(map(repr, group)) for group in variants.values() if len(group) > 1]:
        column = str(values.name).removeprefix(EXTRA)
        warnings.add(f"In the {column} column these spellings count as one: {some_of(merged)}.")
    return {value: group[0] for group in variants.values() for value in group}
