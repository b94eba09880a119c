"""The label table: one checked row per slide."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key, without_suffix
from pgcidl._units import MAX_MPP, MIN_MPP
from pgcidl.cohort.sheet import read_sheet

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\u200b]")
_NAMED_COLUMNS = ("label", "patient_id", "site")


@dataclass(frozen=True)
class Row:
    """A text that the table does not give is empty."""

    slide_id: str
    label: str = ""
    patient_id: str = ""
    site: str = ""
    path: str = ""
    mpp: float | None = None
    split: str = ""
    fold: str = ""
    line: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[Row]


def read_table(path: Path, warnings: Warnings, *, need_labels: bool) -> Table:
    sheet = list(read_sheet(path, ("slide_id", "label") if need_labels else ("slide_id",)))
    if not sheet:
        raise PgcidlError(f"{path.name} has a header but no rows. Add a row for each slide.")
    spellings = {
        column: _one_spelling(column, (cells.get(column, "") for _, cells in sheet), warnings)
        for column in _NAMED_COLUMNS
    }
    rows, faults = [], []
    for line, cells in sheet:
        cells |= {column: spellings[column][cells.get(column, "")] for column in _NAMED_COLUMNS}
        try:
            rows.append(_parse_row(line, cells))
        except PgcidlError as fault:
            faults.append(f"\n  line {line}: {fault}")
    if faults:
        raise PgcidlError(f"{path.name} cannot be used:{some_of(faults, separator='')}")
    return Table(path, _without_repeats(path, rows, warnings))


def _parse_row(line: int, cells: dict[str, str]) -> Row:
    # An unclosed quote swallows the rows below it into one cell.
    if any("\n" in cell for cell in cells.values()):
        raise PgcidlError("a cell runs over several lines. Look above for an unclosed quote.")
    if any(_CONTROL.search(cell) for cell in cells.values()):
        raise PgcidlError("a cell holds an invisible control character. Type it again.")
    if not cells["slide_id"]:
        raise PgcidlError("the slide_id is empty. Fill it in, or delete the row.")
    split = cells.get("split", "")
    if split and split.lower() not in _SPLITS:
        raise PgcidlError(f"the split is {split!r}. Use train, val or test.")
    return Row(
        slide_id=without_suffix(cells["slide_id"]),
        label=cells["label"],
        patient_id=cells["patient_id"],
        site=cells["site"],
        path=cells.get("path", ""),
        mpp=_parse_mpp(cells.get("mpp", "")),
        split=_SPLITS.get(split.lower(), ""),
        fold=_parse_fold(cells.get("fold", "")),
        line=line,
    )


def _parse_mpp(text: str) -> float | None:
    if not text:
        return None
    try:
        # No scale is in the thousands, so a comma is a decimal one.
        value = float(text.replace(",", "."))
    except ValueError:
        value = 0
    if not MIN_MPP <= value <= MAX_MPP:
        raise PgcidlError(
            f"the mpp is {text!r}. Give µm per pixel, from {MIN_MPP:g} to {MAX_MPP:g}, "
            "or leave the cell empty."
        )
    return value


def _parse_fold(text: str) -> str:
    if not text:
        return ""
    # Spreadsheets and pandas write 2 as 2.0 once the column has an empty cell.
    number = re.fullmatch(r"(?:fold[ _-]?)?([0-9]{1,9})(?:[.,]0*)?", text, re.IGNORECASE)
    if not number:
        raise PgcidlError(f"the fold is {text!r}. Use a whole number, or nothing for a test slide.")
    return str(int(number[1]))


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


def _without_repeats(path: Path, rows: list[Row], warnings: Warnings) -> list[Row]:
    first: dict[str, Row] = {}
    repeated = []
    for row in rows:
        earlier = first.setdefault(spelling_key(row.slide_id), row)
        if earlier != row:
            raise PgcidlError(
                f"{path.name} lists {row.slide_id} on lines {earlier.line} and {row.line} with "
                "different values. Keep one row, or give each slide its own slide_id."
            )
        if earlier is not row:
            repeated.append(row.slide_id)
    if repeated:
        warnings.add(f"Repeated rows count once ({len(repeated)}): {some_of(repeated)}.")
    return list(first.values())
