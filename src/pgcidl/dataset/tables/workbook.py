"""Reading an Excel workbook into rows of text, as Excel shows them.

openpyxl is called directly, because pandas.read_excel drops number formats and merged cells.
"""

import datetime
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from pgcidl._errors import PgcidlError
from pgcidl.dataset.tables.columns import Chosen, Lines, find_header

SUFFIXES = (".xlsx", ".xlsm")
MAX_CELLS = 5_000_000
MAX_XML_BYTES = 200_000_000
_MERGED = re.compile(rb"mergeCell ref=\"([A-Z]+\d+:[A-Z]+\d+)\"")
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")


def read_workbook(path: Path, chosen: Chosen) -> Lines:
    """Read the visible worksheet with the best header. A tie between two is an error."""
    try:
        sheets = _visible_sheets(path)
    except PgcidlError:
        raise
    except Exception as error:  # on a damaged file, openpyxl can fail in any way
        raise PgcidlError(
            f"{path.name} is damaged, has a password, or is not a workbook ({error}). "
            "Save it again from Excel, or as CSV UTF-8."
        ) from error
    scores = {name: find_header(lines, chosen)[0] for name, lines in sheets.items() if lines}
    best = [name for name in scores if scores[name] == max(scores.values())]
    if len(best) > 1 and scores[best[0]] and sheets[best[0]] != sheets[best[1]]:
        raise PgcidlError(
            f"In {path.name}, the sheets {best[0]!r} and {best[1]!r} could each be the table. "
            "Hide all but one, or save each as a file and give --labels for each."
        )
    return sheets[best[0]] if best else {}


def _visible_sheets(path: Path) -> dict[str, Lines]:
    import openpyxl

    with zipfile.ZipFile(path) as archive, path.open("rb") as file, warnings.catch_warnings():
        if sum(part.file_size for part in archive.infolist()) > MAX_XML_BYTES:
            raise too_large(path, f"{MAX_XML_BYTES // 10**6} MB once unpacked")
        warnings.simplefilter("ignore")  # about styles and rules that it would lose on saving
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        return {
            sheet.title: _lines(path, sheet, _MERGED.findall(archive.read(sheet._worksheet_path)))
            for sheet in book.worksheets
            if sheet.sheet_state == "visible"
        }


def _lines(path: Path, sheet: Any, merged: list[bytes]) -> Lines:
    """Read a worksheet's rows, repeating a merged cell's value in each row that it spans."""
    from openpyxl.utils import range_boundaries

    sheet.reset_dimensions()  # some programs state a size that is wrong
    rows, count = {}, 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        if (count := count + max(1, len(row))) > MAX_CELLS:
            raise too_large(path, f"{MAX_CELLS:,} cells")
        if any(cells := [_cell_text(cell) for cell in row]):
            rows[number] = cells
    for left, top, _, bottom in (range_boundaries(span.decode()) for span in merged):
        if value := "".join(rows.get(top, [])[left - 1 : left]):
            for number in range(top + 1, min(bottom, next(reversed(rows))) + 1):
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


def too_large(path: Path, limit: str) -> PgcidlError:
    return PgcidlError(
        f"{path.name} is over the limit of {limit}. Keep only the columns that pgcidl uses."
    )
