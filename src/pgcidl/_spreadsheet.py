"""CSV output in which a user's text cannot become a spreadsheet formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pgcidl._atomic import write_text

# A plain number or a lone sign is harmless, and is a common label. Text that already starts with
# apostrophes gets one more, so that reading it back is unambiguous.
_FORMULA = re.compile(r"(?![+-][\d.]*\Z)'*[=+\-@\t\n]")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, csv_text(header, rows))


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([_as_text(cell) for cell in row] for row in rows)
    return text.getvalue()


def read_csv(path: Path) -> list[dict[str, str]]:
    """The rows of a file from `write_csv`, with each text as it was given."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, restval="")
        return [{name: _as_given(str(cell)) for name, cell in row.items()} for row in rows]


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\r", "\n")  # csv.writer may leave a lone CR unquoted, to end the row
    return f"'{text}" if _FORMULA.match(text) else text


def _as_given(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
