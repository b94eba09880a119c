"""A CSV file as named columns of text."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pgcidl._errors import PgcidlError

MAX_BYTES = 50_000_000
_DELIMITERS = ",;\t"
_HEADER_WITHIN = 50

# Each column's own name, then what other tools call it; compared without case or punctuation.
_SPELLINGS = {
    "slide_id": ("slideid", "slide", "slidename", "filename", "file", "image", "imageid"),
    "label": ("label", "class", "type"),
    "patient_id": ("patientid", "patient", "caseid", "case"),
    "site": ("site", "centre", "center"),
    "path": ("path",),
    "mpp": ("mpp", "micronsperpixel"),
    "split": ("split",),
    "fold": ("fold",),
}
_SAVE_AS = "Save it as CSV UTF-8."


def read_sheet(path: Path, required: tuple[str, ...]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and its known columns. Titles and empty rows are passed over."""
    text = _read_text(path)
    delimiter, header_line, header = _find_header(path, text)
    columns = _columns(path, header, required)
    named = max(at for at, name in enumerate(header, 1) if name)
    # Strict, or a quote that is never closed would swallow the rows below it.
    for line, cells in _rows(path, text, delimiter, strict=True):
        if line <= header_line or cells == header:
            continue
        if any(cells[named : named + 1]) or any(cells[len(header) :]):
            raise PgcidlError(
                f"{path.name}, line {line}, has more cells than the header. Name every column, "
                f"and put quotes around any value that contains {delimiter!r}."
            )
        row = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
        if any(row.values()):
            yield line, row


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise PgcidlError(f"The table {path} does not exist. Check the path given to --labels.")
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        raise PgcidlError(f"{path.name} is a workbook, and pgcidl reads CSV. {_SAVE_AS}")
    if path.stat().st_size > MAX_BYTES:
        raise PgcidlError(
            f"{path.name} is over the limit of {MAX_BYTES // 10**6} MB for a table. "
            "Keep only the columns that pgcidl uses."
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PgcidlError(f"{path.name} is not UTF-8 text. {_SAVE_AS}") from error


def _rows(
    path: Path, text: str, delimiter: str, *, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(re.sub(f'" +(?={delimiter}|$)', '"', text, flags=re.MULTILINE))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 0
    try:
        for cells in reader:
            line = reader.line_num
            yield line, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise PgcidlError(
            f"{path.name}, line {line + 1}, is not valid CSV ({error}). "
            "Look for a quote that is never closed."
        ) from error


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The early row, and its delimiter, that has a slide column and most other known names."""
    candidates = [
        (delimiter, line, cells)
        for delimiter in _DELIMITERS
        for line, cells in islice(_rows(path, text, delimiter), _HEADER_WITHIN)
        if _positions(cells, "slide_id")
    ]
    if not candidates:
        first_line = text.strip().partition("\n")[0][:100]
        raise PgcidlError(
            f"{path.name} has no slide_id column; it begins {first_line!r}. It needs a header "
            "row with slide_id and label, separated by commas, semicolons or tabs."
        )
    return max(candidates, key=lambda row: sum(bool(_positions(row[2], n)) for n in _SPELLINGS))


def _positions(header: list[str], column: str) -> list[int]:
    """Where the column's own name stands or, failing that, any of its other spellings."""
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    own, *others = _SPELLINGS[column]
    exact = [at for at, name in enumerate(names) if name == own]
    return exact or [at for at, name in enumerate(names) if name in others]


def _columns(path: Path, header: list[str], required: tuple[str, ...]) -> dict[str, int]:
    columns = {}
    for name in _SPELLINGS:
        positions = _positions(header, name)
        if len(positions) > 1:
            both = " and ".join(repr(header[at]) for at in positions)
            raise PgcidlError(
                f"In {path.name}, {both} could each be the {name} column. "
                f"Name exactly one of them {name}."
            )
        if positions:
            columns[name] = positions[0]
        elif name in required:
            raise PgcidlError(
                f"{path.name} has no {name} column, only {', '.join(map(repr, header))}. "
                f"Name one of them {name}."
            )
    return columns
