"""Reading a pandas DataFrame into rows of text, as the CSV file that it stands for would give."""

import csv
import datetime
import io
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from pgcidl._errors import PgcidlError
from pgcidl._options import Frame
from pgcidl.dataset.tables.columns import SPELLINGS, has_column
from pgcidl.dataset.tables.lines import MAX_CELLS, LineStream, too_large

_EXACT_BELOW = 1e15


def frame_lines(frame: Frame) -> LineStream:
    """The header as line 1, and then the rows. A missing value is an empty cell."""
    table = _with_index(frame)
    if table.size > MAX_CELLS:
        raise too_large(frame.path, f"{MAX_CELLS:,} cells")
    text = io.StringIO()
    plain = pd.DataFrame({at: _plain(column) for at, (_, column) in enumerate(table.items())})
    plain.to_csv(text, header=list(map(str, table.columns)), index=False, quoting=csv.QUOTE_ALL)
    text.seek(0)
    try:
        for line, cells in enumerate(csv.reader(text), 1):
            stripped = list(map(str.strip, cells))
            if any(stripped):
                yield line, stripped
    except csv.Error as error:
        raise too_large(frame.path, f"{csv.field_size_limit():,} letters in a cell") from error


def _with_index(frame: Frame) -> pd.DataFrame:
    """The table, with as much of its index among the columns as says something."""
    table = frame.table
    if isinstance(table, pd.Series):
        table = table.to_frame("label" if table.name is None else table.name)
    if table.columns.nlevels > 1:
        raise PgcidlError(f"{frame} has several rows of column names. Give each column one name.")
    index = table.index
    header = list(map(str, table.columns))
    has_ids = any(has_column(header, name) for name in (*SPELLINGS["slide_id"], *SPELLINGS["path"]))
    # Numbers without a name are those of the rows, which must not pass for slides named 0, 1, 2.
    if index.names == [None] and index.inferred_type == "string" and not has_ids:
        index = index.rename("slide_id")
    table = table.reset_index(drop=True)
    for level, name in enumerate(index.names):
        values = pd.Series(index.get_level_values(level))
        if name is not None and not values.equals(table.get(name)):
            table.insert(0, name, values, allow_duplicates=True)
    return table


def _plain(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """The column with bytes as text, and with the integers that pandas made floats for a gap."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(np.asarray(column))
    if pd.api.types.is_float_dtype(column):
        numbers = column.to_numpy(float, na_value=np.nan)
        return pd.Series(numbers).astype("Int64") if _are_whole(numbers) else column
    if column.dtype != object:
        return column
    floats = [cell for cell in column if isinstance(cell, float | np.floating)]
    are_whole = _are_whole(np.array(floats, float))

    def plain_cell(cell: Any) -> Any:
        if isinstance(cell, bytes):
            return cell.decode(errors="backslashreplace")
        if isinstance(cell, datetime.datetime) and pd.notna(cell):
            return str(cell).removesuffix(" 00:00:00")
        if are_whole and isinstance(cell, float | np.floating) and not np.isnan(cell):
            return int(cell)
        return cell

    return pd.Series(list(map(plain_cell, column)), dtype=object)


def _are_whole(numbers: np.ndarray) -> bool:
    filled = numbers[~np.isnan(numbers)]
    return bool(((filled == filled.round()) & (np.abs(filled) < _EXACT_BELOW)).all())


def with_leading_zeros(frame: Frame, ids: "pd.Series[str]", known: Iterable[str]) -> list[str]:
    """Ids that pandas has made numbers, as the `known` ones spell them: 7 may have been 007."""
    spellings = defaultdict(set)
    for name in filter(str.isdecimal, known):
        spellings[name.lstrip("0") or "0"].add(name)
    restored = []
    for name in ids:
        first, *others = sorted(spellings[name]) or [name]
        if others:
            raise PgcidlError(
                f"The id {name} in {frame} is a number, and could mean {first} or {others[0]}. "
                "Keep the ids as text, as pandas.read_csv does with dtype=str."
            )
        restored.append(first)
    return restored


def holds_numbers(frame: Frame, column: str) -> bool:
    """Whether the column of this name has numbers, and not text."""
    named = (cells for name, cells in _with_index(frame).items() if str(name).strip() == column)
    return any(pd.api.types.is_number(cell) for cells in named for cell in cells.dropna())
