"""`tiles.csv`, which has up to a million numbers and no text of the user's below its header."""

import csv
import io
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from pgcidl._atomic import write_text

# The models compute in float32, which has seven digits. Rounding to them moves a column's sum by
# at most 5e-7 of the sum of its sizes, however many tiles there are.
_FLOAT = "{:.7}"
_NOT_FLOATS = {"x": "int64", "y": "int64", "size": "int64", "factor": "object"}


def write_tiles(path: Path, table: pd.DataFrame) -> None:
    """Write the table, with empty cells for a column of None.

    One template for all rows is five times as fast as pandas' writer. It has the text of each
    column that is the same for all tiles, as half of them often are.
    """
    cells = []
    varying = []
    for _, column in table.items():
        values = column.tolist()
        cell = _FLOAT if isinstance(values[0], float) else "{}"
        if values[0] is None:
            cells.append("")
        elif values.count(values[0]) == len(values):
            cells.append(cell.format(values[0]))
        else:
            cells.append(cell)
            varying.append(values)
    template = ",".join(cells) + "\n"
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(table.columns)
    text.writelines(map(template.format, *varying) if varying else [template] * len(table))
    write_text(path, text.getvalue())


def read_tiles(path: Path, tiles: int) -> pd.DataFrame:
    """Read the table of this many tiles with positions. Call it within `as_written`."""
    kinds: Any = defaultdict(lambda: "float64", _NOT_FLOATS)
    table = pd.read_csv(path, dtype=kinds)
    # If all rows have a cell too many, pandas takes their first cells as the index.
    if not table.index.equals(pd.RangeIndex(tiles)):
        raise ValueError("it has too few or too many rows or cells")
    return table
