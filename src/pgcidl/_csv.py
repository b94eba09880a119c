"""Our own CSV files, in which a user's text can never become a spreadsheet formula."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from pgcidl._atomic import write_text
from pgcidl._errors import PgcidlError

# A plain number or a lone sign is harmless, and is a common label. Text that already starts with
# apostrophes gets one more, so that reading it back is unambiguous.
_FORMULA = re.compile(r"(?![+-][\d.]*\Z)'*[=+\-@\t\n]")


def csv_text(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The rows as CSV. None gives an empty cell, and a truth value `true` or `false`."""
    cells = [list(map(_as_cell, row)) for row in rows]
    table = pd.DataFrame(cells, columns=list(columns), dtype=object)
    return table.to_csv(index=False, lineterminator="\n")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, csv_text(columns, rows))


def read_csv(path: Path, *, is_edited: bool = False) -> list[dict[str, str]]:
    """The rows of a file from `write_csv`, with each text as it was given.

    If it `is_edited`, a spreadsheet may have saved it with another separator.
    """
    with as_written(path):
        # Given a header, pandas would accept a first row that has too many cells.
        options: Any = (
            {"sep": None, "engine": "python", "encoding": "utf-8-sig"} if is_edited else {}
        )
        table = pd.read_csv(path, dtype=str, na_filter=False, header=None, **options)
        names, *rows = table.fillna("").to_numpy()
    return [dict(zip(names, map(_as_given, row), strict=True)) for row in rows]


@contextmanager
def as_written(path: Path) -> Iterator[None]:
    """Blame a fault in reading this file, or in using its cells, on a change to the file."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError, EOFError, csv.Error) as error:
        raise PgcidlError(
            f"{path} is not as pgcidl wrote it ({str(error).strip()}). "
            "Restore it, or predict again."
        ) from error


def _as_cell(value: object) -> object:
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else value
    text = value.replace("\r", "\n")  # the writer may leave a lone CR unquoted, to end the row
    return f"'{text}" if _FORMULA.match(text) else text


def _as_given(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
