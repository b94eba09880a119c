"""Reading a CSV file into rows of text, with their line numbers."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

from pgcidl._errors import PgcidlError
from pgcidl.dataset.tables.columns import HEADER_WITHIN, Chosen, Lines, find_header
from pgcidl.dataset.tables.workbook import too_large

MAX_BYTES = 50_000_000


def read_text(path: Path) -> str:
    try:
        with _opened(path) as file:
            content = bytearray()
            while part := file.read(2**20):
                content += part
                if len(content) > MAX_BYTES:
                    raise too_large(path, f"{MAX_BYTES // 10**6} MB for a table")
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise PgcidlError(
            f"{path.name} cannot be unpacked ({error}). Give the table itself."
        ) from error
    except UnicodeDecodeError as error:
        raise PgcidlError(f"{path.name} is not UTF-8 text. Save it as CSV UTF-8.") from error


def _opened(path: Path) -> IO[bytes] | gzip.GzipFile:
    if path.suffix.lower() != ".zip":
        return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not re.search(r"/\Z|(\A|/)(\.|__MACOSX)", n)]
        if len(names) != 1:
            raise PgcidlError(
                f"{path.name} holds {len(names)} files. Unpack it, and give the table."
            )
        return archive.open(names[0])


def read_delimited(path: Path, chosen: Chosen) -> Iterator[tuple[int, list[str]]]:
    """Read a CSV file, with the delimiter that gives the best header or else the most cells."""
    lines = read_text(path).split("\n")

    def fit(delimiter: str) -> tuple[int, int]:
        early: Lines = {}
        # With a wrong delimiter, a wide row is one cell that is over the parser's limit.
        with suppress(PgcidlError):
            early.update(islice(_tokenize(path, lines, delimiter, strict=False), HEADER_WITHIN))
        return find_header(early, chosen)[0], sum(map(len, early.values()))

    delimiters = [mark for mark in ",;\t" if any(mark in line for line in lines)] or [","]
    delimiter = max(delimiters, key=fit) if len(delimiters) > 1 else delimiters[0]
    # Strict, or a quote that is never closed would swallow the rows below it.
    return _tokenize(path, lines, delimiter, strict=True)


def _tokenize(
    path: Path, lines: list[str], sep: str, *, strict: bool
) -> Iterator[tuple[int, list[str]]]:
    # Not pandas.read_csv: it gives no line numbers, refuses rows wider than a title above them,
    # and its C parser lets an unclosed quote swallow the rows up to the next quote.
    tidied = (re.sub(f'" +(?={sep}|$)', '"', f"{line}\n") for line in lines)
    reader = csv.reader(tidied, delimiter=sep, skipinitialspace=True, strict=strict)
    line = 0
    try:
        for cells in reader:
            line = reader.line_num
            if any(stripped := list(map(str.strip, cells))):
                yield line, stripped
    except csv.Error as error:
        raise PgcidlError(
            f"{path.name}, line {line + 1}, is not valid CSV ({error}). "
            "Look for a quote that is never closed."
        ) from error
