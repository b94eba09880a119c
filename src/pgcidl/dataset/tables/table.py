"""Checking and joining one sheet or several into the label table: one row for each slide."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import MISSING_MARKS, some_of, spelling_key
from pgcidl.dataset.tables.columns import OPTIONS, SPELLINGS, Chosen
from pgcidl.dataset.tables.rows import Row, parse_row
from pgcidl.dataset.tables.sheet import Sheet

_FREE_TEXT = ["label", "patient_id", "site"]


@dataclass(frozen=True)
class Table:
    """The label table: one row for each slide. Its paths are relative to the folder of `path`."""

    path: Path
    rows: tuple[Row, ...]


def make_table(
    sheets: Sequence[Sheet], chosen: Chosen, warnings: Warnings, *, need_labels: bool
) -> Table:
    """Check the sheets and join them: by slide or, where one lists no slides, by patient.

    A row that cannot be used is logged as a fault in `warnings`, so that all are reported at once.
    """
    _check_columns(sheets, {"slide_id", *chosen, *["label"] * need_labels}, chosen)
    text = pd.concat(sheet.cells.reindex(columns=_FREE_TEXT, fill_value="") for sheet in sheets)
    spellings = {column: _commonest_spellings(text[column], warnings) for column in _FREE_TEXT}
    for name in spellings["patient_id"]:
        if spelling_key(name) in MISSING_MARKS:
            warnings.add(
                f"{name!r} is taken as one patient. If it means unknown, empty those cells."
            )
    slides = _frame_of({})
    for sheet in sorted(sheets, key=lambda sheet: "slide_id" not in sheet.cells):
        slides = _join(slides, _frame_of(_parse_rows(sheet, spellings, warnings)), sheet, warnings)
    if any(sheet.is_split_file for sheet in sheets):
        listed = slides[["split", "fold"]].notna().any(axis=1)
        unlisted = list(slides["slide_id"][~listed])
        warnings.about(unlisted, "Slides that are in no split are left out")
        slides = slides[listed]
    records = slides.to_dict("records")
    rows = tuple(Row(**{str(k): v for k, v in row.items() if pd.notna(v)}) for row in records)
    return Table(next((sheet for sheet in sheets if "path" in sheet.cells), sheets[0]).path, rows)


def _check_columns(sheets: Sequence[Sheet], required: set[str], chosen: Chosen) -> None:
    """Refuse a sheet that has no rows, and a `required` column that no sheet has."""
    if empty := [sheet.path.name for sheet in sheets if sheet.cells.empty]:
        raise PgcidlError(f"{empty[0]} has a header but no rows. Add one for each slide.")
    names = " and ".join(sheet.path.name for sheet in sheets)
    present = some_of({repr(name): None for sheet in sheets for name in sheet.header if name}, 20)
    has = "has" if len(sheets) == 1 else "have"
    missing = [
        f"{names} {has} no {chosen.get(column, column)} column, only {present or 'splits'}. "
        f"Choose one with {option}, or give --labels another table that has it."
        for column, option in OPTIONS.items()
        if column in required and not any(column in sheet.cells for sheet in sheets)
    ]
    if missing:
        raise PgcidlError("\n".join(missing))


def _parse_rows(
    sheet: Sheet, spellings: dict[str, dict[str, str]], warnings: Warnings
) -> dict[bytes, Row]:
    """Parse a sheet into one row for each slide, or for each patient if it lists no slides."""
    rows: dict[bytes, Row] = {}
    repeated, faults = [], []
    columns = list(sheet.cells.columns)
    for line, *values in sheet.cells.itertuples(name=None):
        cells = dict(zip(columns, values, strict=True))
        spelt = {name: spellings[name][cells[name]] for name in _FREE_TEXT if name in cells}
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
    if faults:
        listed = some_of((f"\n  {fault}" for fault in faults), 50, separator="")
        warnings.fault(f"{sheet.path.name} cannot be used:{listed}")
    warnings.about(repeated, "Repeated rows count once")
    return rows


def _join_key(name: str) -> bytes:
    # Bytes, because pandas cannot group by the text of a file name that is not valid Unicode.
    return spelling_key(name).encode(errors="surrogatepass")


def _frame_of(rows: dict[bytes, Row]) -> pd.DataFrame:
    filled = [{name: value for name, value in vars(row).items() if value} for row in rows.values()]
    return pd.DataFrame(filled, list(rows), [*SPELLINGS, "line"], dtype=object)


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
            f"{sheet.path.name} gives {old['slide_id'].iloc[at]} the {column} "
            f"{new[column].iloc[at]!r}, and another table {old[column].iloc[at]!r}. "
            "Keep one of the two."
        )
    return joined


def _commonest_spellings(values: "pd.Series[str]", warnings: Warnings) -> dict[str, str]:
    """Map each value to the commonest of those that differ from it only in case or spacing."""
    variants = defaultdict(list)
    for value in (
        values.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    ):
        variants[spelling_key(value)].append(value)
    if merged := [" = ".join(map(repr, group)) for group in variants.values() if len(group) > 1]:
        warnings.add(
            f"In the {values.name} column these spellings count as one: {some_of(merged)}."
        )
    return {value: group[0] for group in variants.values() for value in group}
