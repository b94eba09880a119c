"""Reading a CSV file or an Excel workbook into rows of text, with their line numbers.

Not with pandas. Its read_csv gives no line numbers, refuses rows wider than a title above them, and
lets an unclosed quote swallow rows. Its read_excel drops number formats and merged cells.
"""

import csv
import datetime
import gzip
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pgcidl._errors import PgcidlError
from pgcidl.dataset.tables.columns import HEADER_WITHIN, Chosen, Lines, find_header

LineStream = Iterator[tuple[int, list[str]]]  # the number and cells of each line that is not empty

MAX_BYTES = 50_000_000
MAX_CELLS = 5_000_000
MAX_XML_BYTES = 200_000_000
_FOLDER_OR_HIDDEN = re.compile(r"/\Z|(\A|/)(\.|__MACOSX)")
_MERGED = re.compile(rb"mergeCell ref=\"([A-Z]+\d+:[A-Z]+\d+)\"")
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def read_lines(path: Path, choices: Sequence[Chosen]) -> LineStream:
    """Read a table, with the delimiter or the worksheet that gives the best header."""
    if is_workbook(path):
        return iter(_read_workbook(path, choices).items())
    return _read_delimited(path, choices)


def read_text(path: Path) -> str:
    """Read a UTF-8 file, which may be packed with gzip or zip."""
    _check_file(path)
    content = bytearray()
    try:
        with _opened(path) as file:
            while part := file.read(2**20):
                content += part
                _check_size(path, len(content))
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise PgcidlError(
            f"{path.name} cannot be unpacked ({error}). Give the table itself."
        ) from error
    except UnicodeDecodeError as error:
        raise PgcidlError(f"{path.name} is not UTF-8 text. Save it as CSV UTF-8.") from error


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise PgcidlError(f"The table {path} does not exist. Check its path.")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise PgcidlError(
            f"{path.name}: pgcidl does not read {path.suffix}. Save it as .xlsx or as CSV UTF-8."
        )
    _check_size(path, path.stat().st_size)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise too_large(path, f"{MAX_BYTES // 10**6} MB for a table")


def too_large(path: Path, limit: str) -> PgcidlError:
    return PgcidlError(
        f"{path.name} is over the limit of {limit}. Keep only the columns that pgcidl uses."
    )


def _opened(path: Path) -> IO[bytes] | gzip.GzipFile:
    if path.suffix.lower() != ".zip":
        return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not _FOLDER_OR_HIDDEN.search(name)]
        if len(names) != 1:
            raise PgcidlError(
                f"{path.name} holds {len(names)} files. Unpack it, and give the table."
            )
        return archive.open(names[0])


def _read_delimited(path: Path, choices: Sequence[Chosen]) -> LineStream:
    """Read a CSV file, with the delimiter that gives the best header or else the most cells."""
    lines = read_text(path).split("\n")

    def fit(delimiter: str) -> tuple[list[int], int]:
        early: Lines = {}
        # With a wrong delimiter, a wide row is one cell that is over the parser's limit.
        with suppress(PgcidlError):
            early.update(islice(_tokenize(path, lines, delimiter, strict=False), HEADER_WITHIN))
        return find_header(early, choices)[0], sum(map(len, early.values()))

    delimiters = [mark for mark in ",;\t" if any(mark in line for line in lines)] or [","]
    delimiter = max(delimiters, key=fit) if len(delimiters) > 1 else delimiters[0]
    # Strict, or a quote that is never closed would swallow the rows below it.
    return _tokenize(path, lines, delimiter, strict=True)


def _tokenize(path: Path, lines: list[str], delimiter: str, *, strict: bool) -> LineStream:
    tidied = (re.sub(f'" +(?={delimiter}|$)', '"', f"{line}\n") for line in lines)
    reader = csv.reader(tidied, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 0
    try:
        for cells in reader:
            line = reader.line_num
            stripped = list(map(str.strip, cells))
            if any(stripped):
                yield line, stripped
    except csv.Error as error:
        raise PgcidlError(
            f"{path.name}, line {line + 1}, is not valid CSV ({error}). "
            "Look for a quote that is never closed."
        ) from error


def _read_workbook(path: Path, choices: Sequence[Chosen]) -> Lines:
    """Read the visible worksheet with the best header. A tie between two is an error."""
    _check_file(path)
    try:
        sheets = _visible_worksheets(path)
    except PgcidlError:
        raise
    except Exception as error:  # on a damaged file, openpyxl can fail in any way
        raise PgcidlError(
            f"{path.name} is damaged, has a password, or is not a workbook ({error}). "
            "Save it again from Excel, or as CSV UTF-8."
        ) from error
    scores = {name: find_header(lines, choices)[0] for name, lines in sheets.items() if lines}
    best = [name for name in scores if scores[name] == max(scores.values())]
    if len(best) > 1 and scores[best[0]] and sheets[best[0]] != sheets[best[1]]:
        raise PgcidlError(
            f"In {path.name}, the sheets {best[0]!r} and {best[1]!r} could each be the table. "
            "Hide all but one, or save each as a file and give --labels for each."
        )
    return sheets[best[0]] if best else {}


def _visible_worksheets(path: Path) -> dict[str, Lines]:
    import openpyxl

    with zipfile.ZipFile(path) as archive, path.open("rb") as file, warnings.catch_warnings():
        if sum(part.file_size for part in archive.infolist()) > MAX_XML_BYTES:
            raise too_large(path, f"{MAX_XML_BYTES // 10**6} MB once unpacked")
        warnings.simplefilter("ignore")  # about styles and rules that it would lose on saving
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        return {
            sheet.title: _worksheet_lines(path, sheet, archive)
            for sheet in book.worksheets
            if sheet.sheet_state == "visible"
        }


def _worksheet_lines(path: Path, sheet: Any, archive: zipfile.ZipFile) -> Lines:
    """Read a worksheet's rows, repeating a merged cell's value in each row that it spans."""
    from openpyxl.utils import range_boundaries

    sheet.reset_dimensions()  # some programs state a size that is wrong
    rows = {}
    count = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        count += max(1, len(row))
        if count > MAX_CELLS:
            raise too_large(path, f"{MAX_CELLS:,} cells")
        cells = [_cell_text(cell) for cell in row]
        if any(cells):
            rows[number] = cells
    last = max(rows, default=0)
    for span in _MERGED.findall(archive.read(sheet._worksheet_path)):
        left, top, _, bottom = range_boundaries(span.decode())
        if value := "".join(rows.get(top, [])[left - 1 : left]):
            for number in range(top + 1, min(bottom, last) + 1):
                if cells := rows.get(number, []):
                    cells += [""] * (left - len(cells))
                    cells[left - 1] = value
    return rows


def _cell_text(cell: Any) -> str:
    """A cell as text. A number keeps the zeros of its format: 7 shown as 007 is the id 007."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if digits := _FIXED_DIGITS.fullmatch(cell.number_format):
            text = f"{value:0{len(digits[0])}.{len(digits[2] or '')}f}"
            if float(text) == value:
                return text
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value).strip()
