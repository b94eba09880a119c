"""Other tools' lists of who is in which split, as rows of our own columns."""

import json
from collections.abc import Iterator

from pgcidl._errors import PgcidlError
from pgcidl.dataset.tables.columns import SPELLINGS, plain
from pgcidl.dataset.tables.delimited import Line

Record = tuple[int, dict[str, str]]  # a line's number, and its cells by our column names

_SPLITS = ("train", "val", "test")
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def is_split_header(header: list[str]) -> bool:
    """CLAM's and TransMIL's: a column for each split, and none of our own but the ids."""
    names = set(map(plain, header))
    is_ours = any(names.intersection(SPELLINGS[c]) for c in SPELLINGS if c != "slide_id")
    return "train" in names and bool(names & {"val", "test"}) and not is_ours


def split_records(header: list[str], lines: list[Line]) -> Iterator[Record]:
    """Each column lists its slides or, in CLAM's other form, has True beside their ids."""
    names = [plain(cell) for cell in header]
    rows = [(line, cells[0], dict(zip(names, cells, strict=False))) for line, cells in lines]
    marks = names[0] not in _SPLITS and all(
        row.get(split, "").lower() in _TRUTH
        for *_, row in rows
        for split in _SPLITS
        if split in names
    )
    for line, first, row in rows:
        for split in (split for split in _SPLITS if row.get(split)):
            if not marks:
                cells = {"slide_id": row[split], "split": split}
                if f"{split}label" in names:
                    cells["label"] = _whole(row.get(f"{split}label", ""))
                yield line, cells
            elif _TRUTH[row[split].lower()]:
                yield line, {"slide_id": first, "split": split}


def _whole(label: str) -> str:
    """pandas writes 1 as 1.0 in the columns that it had to pad."""
    try:
        return f"{float(label.replace(',', '.')):.15g}"
    except ValueError:
        return label


def stamp_records(name: str, text: str) -> list[Record]:
    """STAMP's splits.json: each fold's test patients."""
    try:
        folds = [fold["test_patients"] for fold in json.loads(text)["splits"]]
        patients = [(number, p.strip()) for number, fold in enumerate(folds) for p in [*fold]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise PgcidlError(
            f"{name} is not the splits.json of STAMP. Give a table as CSV or Excel."
        ) from error
    return [(fold + 1, {"patient_id": patient, "fold": str(fold)}) for fold, patient in patients]
