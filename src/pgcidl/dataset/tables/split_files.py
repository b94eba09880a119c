"""Reading the split files of CLAM, TransMIL and STAMP into our own columns."""

import json

import pandas as pd

from pgcidl._errors import PgcidlError
from pgcidl.dataset.tables.columns import Lines, plain

_SPLITS = ("train", "val", "test")


def check_split_header(name: str, header: list[str]) -> None:
    names = [plain(cell) for cell in header]
    if twice := [split for split in _SPLITS if names.count(split) > 1]:
        raise PgcidlError(f"{name} has two {twice[0]} columns. Give each fold a file of its own.")


def melt_splits(header: list[str], lines: Lines) -> pd.DataFrame:
    """Turn a column for each split into a row for each slide: slide_id, split and any label.

    A column lists its slides or, in CLAM's boolean form, has True beside their ids.
    """
    names = [plain(cell) for cell in header]
    splits = [split for split in _SPLITS if split in names]
    labels = [f"{split}label" for split in splits]
    rows = [dict(zip(names, cells, strict=False), row_name=cells[0]) for cells in lines.values()]
    wide = pd.DataFrame(rows, list(lines), ["row_name", *splits, *labels], dtype=object).fillna("")
    long = wide.melt(["row_name"], splits, "split", "slide_id", ignore_index=False)
    long["label"] = [_without_decimal_zeros(label) for label in wide[labels].melt()["value"]]
    marks = long["slide_id"].str.lower()
    if names[0] not in _SPLITS and marks.isin(["true", "1", "false", "0"]).all():
        long, has_labels = long.assign(slide_id=long["row_name"])[marks.isin(["true", "1"])], False
    else:
        long = long[marks != ""]
        has_labels = any(f"{split}label" in names for split in set(long["split"]))
    return long[["slide_id", "split", *["label"] * has_labels]].sort_index(kind="stable")


def _without_decimal_zeros(label: str) -> str:
    """Turn 1.0 back into 1: pandas writes whole numbers so in the columns that it had to pad."""
    try:
        return f"{float(label.replace(',', '.')):.15g}"
    except ValueError:
        return label


def read_stamp_folds(name: str, text: str) -> pd.DataFrame:
    """Read each fold's test patients from STAMP's splits.json. Each fold counts as one line."""
    try:
        folds = [fold["test_patients"] for fold in json.loads(text)["splits"]]
        rows = [(p.strip(), str(number)) for number, fold in enumerate(folds) for p in fold]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise PgcidlError(
            f"{name} is not the splits.json of STAMP. Give a table as CSV or Excel."
        ) from error
    return pd.DataFrame(rows, [int(n) + 1 for _, n in rows], ["patient_id", "fold"], dtype=object)
