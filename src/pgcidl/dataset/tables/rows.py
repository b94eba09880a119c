"""One slide's row of the label table, and the parsing and checking of its cells."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from pgcidl._errors import PgcidlError
from pgcidl._names import MISSING_MARKS, patient_key, spelling_key, without_suffix
from pgcidl._units import MAX_MPP, MIN_MPP

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\u200b]")


@dataclass(frozen=True)
class Row:
    """What the label table says about one slide. Text that it does not give is empty."""

    slide_id: str
    label: str = ""
    patient_id: str = ""
    site: str = ""
    path: str = ""
    mpp: float | None = None
    split: str = ""
    fold: str = ""
    line: int = field(default=0, compare=False)  # in the table's file; 0 if the slide has no row

    @property
    def patient(self) -> str:
        return patient_key(self.patient_id, self.slide_id)


def parse_row(line: int, cells: dict[str, str]) -> Row:
    """Check a row's cells and convert them. The caller puts the line number before any error."""
    if any("\n" in cell for cell in cells.values()):
        raise PgcidlError("a cell runs over several lines. Look above for an unclosed quote.")
    if any(_CONTROL.search(cell) for cell in cells.values()):
        raise PgcidlError("a cell holds an invisible control character. Type it again.")
    if not cells.get("slide_id", cells.get("patient_id")):
        raise PgcidlError("the slide_id is empty. Fill it in, or delete the row.")
    split, mpp, fold = (_blank_if_missing(cells.get(c, "")) for c in ("split", "mpp", "fold"))
    if split and split.lower() not in SPLITS:
        raise PgcidlError(f"the split is {split!r}. Use train, val or test.")
    parsed: dict[str, Any] = cells | {"slide_id": without_suffix(cells.get("slide_id", ""))}
    parsed.update(split=SPLITS.get(split.lower(), ""), mpp=_parse_mpp(mpp), fold=_parse_fold(fold))
    return Row(**parsed, line=line)


def _blank_if_missing(text: str) -> str:
    """Turn a mark such as R's NA into "". Only safe in columns of numbers or fixed words."""
    return "" if spelling_key(text) in MISSING_MARKS else unicodedata.normalize("NFKC", text)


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
