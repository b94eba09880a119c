"""A CSV file's cells, as text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from pgcidl._errors import PgcidlError

Line = tuple[int, list[str]]  # its number, and its cells
HeaderScore = Callable[[Iterable[Line]], int]

HEADER_WITHIN = 50
_DELIMITERS = ",;\t"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PgcidlError(f"{path.name} is not UTF-8 text. Save it as CSV UTF-8.") from error


def read_delimited(path: Path, score: HeaderScore) -> list[Line]:
    """With the delimiter that gives the best header or, failing one, the most cells."""
    text = read_text(path)

    def fit(delimiter: str) -> tuple[int, int]:
        early = list(islice(_lines(path, text, delimiter), HEADER_WITHIN))
        return score(early), sum(len(cells) for _, cells in early)

    # Strict, or a quote that is never closed would swallow the rows below it.
    return list(_lines(path, text, max(_DELIMITERS, key=fit), strict=True))


def _lines(path: Path, text: str, delimiter: str, *, strict: bool = False) -> Iterator[Line]:
    lines = io.StringIO(re.sub(f'" +(?={delimiter}|$)', '"', text, flags=re.MULTILINE))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 0
    try:
        for cells in reader:
            line = reader.line_num
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
    except csv.Error as error:
        raise PgcidlError(
            f"{path.name}, line {line + 1}, is not valid CSV ({error}). "
            "Look for a quote that is never closed."
        ) from error
