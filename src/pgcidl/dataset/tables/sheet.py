"""One table file as records with our column names."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.dataset.tables import workbook
from pgcidl.dataset.tables.columns import Chosen, find_columns, known_columns
from pgcidl.dataset.tables.delimited import HEADER_WITHIN, Line, read_delimited, read_text
from pgcidl.dataset.tables.split_files import Record, is_split_header, split_records, stamp_records

MAX_BYTES = 50_000_000
_SPLIT_HEADER_SCORE = 2  # as good as slide_id and label


@dataclass(frozen=True)
class Sheet:
    """A split file also says, by leaving a slide out, that it takes no part."""

    path: Path
    header: list[str]
    records: list[Record]
    is_split_file: bool = False

    def has(self, column: str) -> bool:
        return any(column in cells for _, cells in self.records)


def read_sheet(path: Path, chosen: Chosen) -> Sheet:
    """Titles and empty rows are passed over."""
    _check_file(path)
    if path.suffix.lower() == ".json":
        return Sheet(path, [], stamp_records(path.name, read_text(path)), is_split_file=True)

    def rank(line: Line) -> int:
        return _SPLIT_HEADER_SCORE if is_split_header(line[1]) else known_columns(line[1], chosen)

    def score(lines: Iterable[Line]) -> int:
        return max(map(rank, lines), default=0)

    is_workbook = path.suffix.lower() in workbook.SUFFIXES
    lines = (workbook.read_workbook if is_workbook else read_delimited)(path, score)
    if not score(lines[:HEADER_WITHIN]):
        return _without_header(path, lines)
    start, header = max(lines[:HEADER_WITHIN], key=rank)
    body = [(line, cells) for line, cells in lines if line > start and cells != header]
    if not is_workbook:
        _check_widths(path, header, body)
    if is_split_header(header):
        return Sheet(path, header, list(split_records(header, body)), is_split_file=True)
    return Sheet(path, header, list(_records(find_columns(path.name, header, chosen), body)))


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise PgcidlError(f"The table {path} does not exist. Check the path given to --labels.")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise PgcidlError(
            f"{path.name}: pgcidl does not read {path.suffix}. Save it as .xlsx or as CSV UTF-8."
        )
    if path.stat().st_size > MAX_BYTES:
        raise PgcidlError(
            f"{path.name} is over the limit of {MAX_BYTES // 10**6} MB for a table. "
            "Keep only the columns that pgcidl uses."
        )


def _without_header(path: Path, lines: list[Line]) -> Sheet:
    """Only CAMELYON16's test table is known to have none."""
    rows = [(line, cells) for line, cells in lines if any(cells[1:2])]  # titles have one cell
    if rows and {cells[1].lower() for _, cells in rows} <= {"normal", "tumor", "tumour"}:
        log.info(f"{path.name} has no header. Its first two columns are taken as slide and label.")
        return Sheet(path, [], list(_records({"slide_id": 0, "label": 1}, rows)))
    first = some_of(repr(cell[:40]) for cell in lines[0][1]) if lines else "with nothing"
    raise PgcidlError(
        f"{path.name} has no slide_id column; it begins {first}. Name the column with "
        "--slide-column, or add a header row with slide_id and label."
    )


def _check_widths(path: Path, header: list[str], body: list[Line]) -> None:
    named = max(at for at, name in enumerate(header, 1) if name)
    for line, cells in body:
        if any(cells[named : named + 1]) or any(cells[len(header) :]):
            raise PgcidlError(
                f"{path.name}, line {line}, has more cells than the header. Name every column, "
                "and put quotes around any value that contains the separator."
            )


def _records(columns: dict[str, int], lines: list[Line]) -> Iterator[Record]:
    for line, cells in lines:
        record = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
        # A row of units or totals has only numbers' columns filled.
        if any(text for name, text in record.items() if name not in ("mpp", "fold")):
            if "path" in record and "slide_id" not in record:
                record["slide_id"] = record["path"].replace("\\", "/").rpartition("/")[2]
            yield line, record
