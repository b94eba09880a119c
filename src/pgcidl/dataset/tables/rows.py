"""One slide's row of the label table, and the parsing and checking of its cells."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pgcidl._errors import PgcidlError
from pgcidl._names import is_missing, patient_key, without_suffix
from pgcidl._units import MAX_MPP, MIN_MPP
from pgcidl.dataset.tables.columns import EXTRA

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# In the name of a file or folder, where "set" or the like may follow without a space.
_SIDE_NAMES = {
    **SPLITS,
    **dict.fromkeys(("trainval", "trainvalid"), "train"),
    **dict.fromkeys(("dev", "tune", "tuning"), "val"),
    **dict.fromkeys(("holdout", "heldout"), "test"),
}
_FILLERS = "sets?|data(?:set)?|split|cohort|slides|images|labels|features|wsis?"
_SIDE_IN_NAME = re.compile(
    rf"(?<![a-z])({'|'.join(_SIDE_NAMES)}|h[oe]ld[ _-]out)(?:[ _.-]?(?:{_FILLERS}))?(?![a-z])",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\u200b]")


@dataclass(frozen=True)
class Row:
    """What the label table says about one slide. Text that it does not give is empty.

    `extra` has the name and text of each further column that is read and filled. `sides` has the
    name of each fold that is fixed beforehand, with the slide's split in it. `whole` is the id of
    a region's slide.
    """

    slide_id: str
    label: str = ""
    patient_id: str = ""
    site: str = ""
    path: str = ""
    mpp: float | None = None
    split: str = ""
    fold: str = ""
    line: int = field(default=0, compare=False)  # in the table's file; 0 if the slide has no row
    extra: tuple[tuple[str, str], ...] = ()
    sides: tuple[tuple[str, str], ...] = ()
    whole: str = ""

    @classmethod
    def of(cls, cells: dict[str, Any]) -> Self:
        """The row with these cells, among which an extra column's name starts with `EXTRA`."""
        fields = {name: value for name, value in cells.items() if not name.startswith(EXTRA)}
        extra = [(name[1:], text) for name, text in cells.items() if name not in fields and text]
        return cls(**fields, extra=tuple(extra))

    def cells(self) -> dict[str, Any]:
        """The filled cells, as `of` takes them."""
        fields = {name: value for name, value in vars(self).items() if value and name != "extra"}
        return fields | {EXTRA + name: text for name, text in self.extra}

    def cell(self, column: str) -> str:
        return next((text for name, text in self.extra if name == column), "")

    def filled_from(self, other: "Row") -> Self:
        """The row with the other's cells in place of its empty ones."""
        return self.of(other.cells() | self.cells())

    def with_sides(self, sides: Mapping[str, str]) -> Self:
        """The row with its side in each given fold. If all test it, it is in the test split."""
        split = "test" if set(sides.values()) == {"test"} else ""
        return replace(self, split=split, fold="", sides=tuple(sides.items()))

    @property
    def is_placed(self) -> bool:
        """Whether its place in the folds is given."""
        return bool(self.split or self.fold or self.sides)

    @property
    def patient(self) -> str:
        """What no split may divide: the patient or, if that is unknown, the whole slide."""
        return patient_key(self.patient_id, self.whole or self.slide_id)


def parse_row(line: int, cells: dict[str, str]) -> Row:
    """Check a row's cells and convert them. The caller puts the line number before any error."""
    if any("\n" in cell for cell in cells.values()):
        raise PgcidlError("a cell runs over several lines. Look above for an unclosed quote.")
    if any(_CONTROL.search(cell) for cell in cells.values()):
        raise PgcidlError("a cell holds an invisible control character. Type it again.")
    is_patients_row = cells.get("patient_id") and not cells.get("path")
    if not (cells.get("slide_id") or is_patients_row):
        raise PgcidlError(
            "the slide_id is empty. Fill it in, delete the row or, if the row is a patient's, "
            "give it a patient_id."
        )
    parsed = {
        "slide_id": without_suffix(cells.get("slide_id", "")),
        "split": parse_split(cells.get("split", "")),
        "mpp": _parse_mpp(_blank_if_missing(cells.get("mpp", ""))),
        "fold": _parse_fold(_blank_if_missing(cells.get("fold", ""))),
    }
    return Row.of({**cells, **parsed, "line": line})


def parse_split(text: str) -> str:
    split = _blank_if_missing(text)
    if split and split.lower() not in SPLITS:
        raise PgcidlError(f"the split is {split!r}. Use train, val or test.")
    return SPLITS.get(split.lower(), "")


def side_in_name(name: str) -> tuple[str, str]:
    """The split that a file's or folder's name states, if any, and the rest of the name."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    words = [re.sub("[ _-]", "", word.lower()) for word in _SIDE_IN_NAME.findall(spaced)]
    sides = {_SIDE_NAMES[word] for word in words}
    if sides == {"train", "val"}:
        sides = {"train"}
    if len(sides) != 1:
        return "", name
    return sides.pop(), _SIDE_IN_NAME.sub("", spaced).strip(" _.-")


def is_a_split(sides: set[str]) -> bool:
    """Whether names with these sides are a split. One alone may be chance, as in her2_test."""
    return "train" in sides and bool(sides & {"val", "test"})


def _blank_if_missing(text: str) -> str:
    """Turn a mark such as R's NA into "". Only safe in columns of numbers or fixed words."""
    return "" if is_missing(text) else unicodedata.normalize("NFKC", text)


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
