"""Reading one table file into a DataFrame of text, under our own column names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.dataset.tables.columns import (
    HEADER_WITHIN,
    LIKE_SPLIT,
    Chosen,
    Lines,
    find_columns,
    find_header,
    is_split_header,
)
from pgcidl.dataset.tables.delimited import MAX_BYTES, read_delimited, read_text
from pgcidl.dataset.tables.rows import SPLITS
from pgcidl.dataset.tables.split_files import check_split_header, melt_splits, read_stamp_folds
from pgcidl.dataset.tables.workbook import SUFFIXES, read_workbook, too_large

Rows = Iterable[tuple[int, list[str]]]  # the cells of each line that is not empty


@dataclass(frozen=True, eq=False)
class Sheet:
    """The known columns of one table file, before their values are checked."""

    path: Path
    cells: pd.DataFrame  # text, indexed by line number; an empty cell is ""
    header: tuple[str, ...] = ()  # as in the file, for messages
    is_split_file: bool = False  # if so, a slide that it does not list is left out

    def log_faults(self, faults: Sequence[str], warnings: Warnings) -> None:
        """Report what is wrong with some of its rows, all at once."""
        if faults:
            listed = some_of((f"\n  {fault}" for fault in faults), 50, separator="")
            warnings.fault(f"{self.path.name} cannot be used:{listed}")


def read_sheet(path: Path, chosen: Chosen) -> Sheet:
    """Read a CSV file, workbook or split file, skipping titles, empty rows and repeated headers."""
    _check_file(path)
    if path.suffix.lower() == ".json":
        return Sheet(path, read_stamp_folds(path.name, read_text(path)), is_split_file=True)
    is_workbook = path.suffix.lower() in SUFFIXES
    rows = iter(
        read_workbook(path, chosen).items() if is_workbook else read_delimited(path, chosen)
    )
    score, start = find_header(early := dict(islice(rows, HEADER_WITHIN)), chosen)
    if not score:
        return _sheet_without_header(path, early | dict(rows))
    header, rows = early[start], chain(early.items(), rows)
    # One row at a time, so that only the known columns of a wide table are kept.
    body: Rows = ((line, cells) for line, cells in rows if line > start and cells != header)
    if not is_workbook:
        body = _no_wider_than(header, body, path)
    if is_split_header(header):
        check_split_header(path.name, header)
        return Sheet(path, melt_splits(header, dict(body)), tuple(header), is_split_file=True)
    positions = find_columns(path.name, header, chosen)
    like_splits = _like_splits(header, [cells for line, cells in early.items() if line > start])
    unnamed = {f"{LIKE_SPLIT}{header[at]}": at for at in like_splits - {*positions.values()}}
    return Sheet(path, _pick_columns(body, positions | unnamed), tuple(header))


def _like_splits(header: list[str], rows: list[list[str]]) -> set[int]:
    """The columns that say train, val or test in the first rows."""
    words = {spelt for word in SPLITS for spelt in (word, word.title(), word.upper())}
    rows = [cells[: len(header)] for cells in rows if not words.isdisjoint(cells)]
    return {at for cells in rows for at, cell in enumerate(cells) if cell in words}


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise PgcidlError(f"The table {path} does not exist. Check its path.")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise PgcidlError(
            f"{path.name}: pgcidl does not read {path.suffix}. Save it as .xlsx or as CSV UTF-8."
        )
    if path.stat().st_size > MAX_BYTES:
        raise too_large(path, f"{MAX_BYTES // 10**6} MB for a table")


def _sheet_without_header(path: Path, lines: Lines) -> Sheet:
    """Accept a table without a header only if it looks like CAMELYON16's: slide, then label."""
    rows = {line: cells for line, cells in lines.items() if any(cells[1:2])}  # titles have one cell
    if rows and {cells[1].lower() for cells in rows.values()} <= {"normal", "tumor", "tumour"}:
        log.info(f"{path.name} has no header. Its first two columns are taken as slide and label.")
        return Sheet(path, _pick_columns(rows.items(), {"slide_id": 0, "label": 1}))
    first = some_of(repr(cell[:40]) for cell in lines[min(lines)]) if lines else "with nothing"
    raise PgcidlError(
        f"{path.name} has no slide_id column; it begins {first}. Name the column with "
        "--slide-column, or add a header row with slide_id and label."
    )


def _no_wider_than(header: list[str], body: Rows, path: Path) -> Rows:
    """Refuse a row with more cells than the header, which is the sign of an unquoted delimiter."""
    named = max(at for at, name in enumerate(header, 1) if name)
    for line, cells in body:
        if any(cells[named : named + 1]) or any(cells[len(header) :]):
            raise PgcidlError(
                f"{path.name}, line {line}, has more cells than the header. Name every column, "
                "and put quotes around any value that contains the separator."
            )
        yield line, cells


def _pick_columns(rows: Rows, positions: dict[str, int]) -> pd.DataFrame:
    """Take the columns at `positions`, padding short rows and dropping rows that say nothing."""
    places = positions.values()
    picked = {line: [row[at] if at < len(row) else "" for at in places] for line, row in rows}
    cells = pd.DataFrame(list(picked.values()), list(picked), list(positions), dtype=object)
    if "path" in cells and "slide_id" not in cells:
        cells["slide_id"] = [path.replace("\\", "/").rpartition("/")[2] for path in cells["path"]]
    # A row of units or totals has only the numeric columns filled.
    others = ["mpp", "fold", *(name for name in cells if str(name).startswith(LIKE_SPLIT))]
    return cells[cells.drop(columns=others, errors="ignore").ne("").any(axis=1)]
