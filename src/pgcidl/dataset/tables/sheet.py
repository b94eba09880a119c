"""Reading one source of labels (a table, a split file or class folders) under our column names."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._names import slide_id_of, some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl._options import Frame
from pgcidl.dataset.tables.columns import (
    HEADER_WITHIN,
    LIKE_SPLIT,
    Chosen,
    ColumnSpec,
    Lines,
    find_columns,
    find_header,
    find_second_time,
    is_split_header,
    plain,
)
from pgcidl.dataset.tables.frames import frame_lines
from pgcidl.dataset.tables.lines import LineStream, is_workbook, read_lines, read_text
from pgcidl.dataset.tables.rows import SPLITS, is_a_split, side_in_name

_SIDES = ("train", "val", "test")
_SPLIT_WORDS = {spelt for word in SPLITS for spelt in (word, word.title(), word.upper())}


@dataclass(frozen=True, eq=False)
class Sheet:
    """The known columns of one table file, before their values are checked."""

    path: Path
    cells: pd.DataFrame  # text, indexed by line number; an empty cell is ""
    header: tuple[str, ...] = ()  # as in the file, for messages
    names: Chosen = field(default_factory=dict)  # of the columns that were found in the header
    is_split_file: bool = False  # if so, a slide that it does not list is left out

    def without(self, columns: list[str]) -> "Sheet":
        return replace(self, cells=self.cells.drop(columns=columns, errors="ignore"))

    def log_faults(self, faults: Sequence[str], notices: Notices) -> None:
        """Report what is wrong with some of its rows, all at once."""
        if faults:
            listed = some_of((f"\n  {fault}" for fault in faults), 50, separator="")
            notices.fault(f"{self.path.name} cannot be used:{listed}")


def read_header(source: Path | Frame, spec: ColumnSpec) -> list[str]:
    """A table's header, whether or not it has the columns that a model remembers."""
    if isinstance(source, Path) and (source.is_dir() or source.suffix.lower() == ".json"):
        return []
    choices = [{**spec.remembered, **spec.chosen}, spec.chosen]
    early = dict(islice(_lines_of(source, choices), HEADER_WITHIN))
    return early.get(find_header(early, choices)[1], [])


def _lines_of(source: Path | Frame, choices: Sequence[Chosen]) -> LineStream:
    return frame_lines(source) if isinstance(source, Frame) else read_lines(source, choices)


def read_sheet(source: Path | Frame, chosen: Chosen) -> Sheet:
    """Read a table or a split file, skipping titles, empty rows and repeated headers."""
    path = source.path if isinstance(source, Frame) else source
    if path.suffix.lower() == ".json":
        return Sheet(path, _read_stamp_folds(path), is_split_file=True)
    lines = _lines_of(source, [chosen])
    early = dict(islice(lines, HEADER_WITHIN))
    score, start = find_header(early, [chosen])
    if not score:
        return _sheet_without_header(path, early | dict(lines))
    header = early[start]
    early = {line: cells for line, cells in early.items() if line > start}
    # One row at a time, so that only the known columns of a wide table are kept.
    body: LineStream = ((n, cells) for n, cells in chain(early.items(), lines) if cells != header)
    if not is_workbook(path):
        body = _no_wider_than(header, body, path)
    if is_split_header(header):
        return Sheet(path, _melt_splits(path, header, body), tuple(header), is_split_file=True)
    positions = find_columns(path.name, header, chosen)
    if "label" in positions:
        positions |= find_second_time(header, header[positions["label"]])
    names = {column: header[at] for column, at in positions.items()}
    for at in sorted(_like_splits(header, early) - set(positions.values())):
        positions[LIKE_SPLIT + header[at]] = at
    return Sheet(path, _pick_columns(body, positions), tuple(header), names)


def _like_splits(header: list[str], lines: Lines) -> set[int]:
    """The columns that say train, val or test in these lines."""
    rows = [cells[: len(header)] for cells in lines.values() if not _SPLIT_WORDS.isdisjoint(cells)]
    return {at for cells in rows for at, cell in enumerate(cells) if cell in _SPLIT_WORDS}


def _sheet_without_header(path: Path, lines: Lines) -> Sheet:
    """Accept a table without a header only if it looks like CAMELYON16's: slide, then label."""
    rows = {line: cells for line, cells in lines.items() if any(cells[1:2])}  # titles have one cell
    if rows and {cells[1].lower() for cells in rows.values()} <= {"normal", "tumor", "tumour"}:
        log.info(f"{path.name} has no header. Its first two columns are taken as slide and label.")
        return Sheet(path, _pick_columns(iter(rows.items()), {"slide_id": 0, "label": 1}))
    first = some_of(repr(cell[:40]) for cell in lines[min(lines)]) if lines else "with nothing"
    raise PgcidlError(
        f"{path.name} has no slide_id column; it begins {first}. Name the column with "
        "--slide-column or, in a table of patients, --patient-column. Or add a header row with "
        "slide_id and label."
    )


def _no_wider_than(header: list[str], body: LineStream, path: Path) -> LineStream:
    """Refuse a row with more cells than the header, which is the sign of an unquoted delimiter."""
    named = max(at for at, name in enumerate(header, 1) if name)
    for line, cells in body:
        if any(cells[named : named + 1]) or any(cells[len(header) :]):
            raise PgcidlError(
                f"{path.name}, line {line}, has more cells than the header. Name every column, "
                "and put quotes around any value that contains the separator."
            )
        yield line, cells


def _pick_columns(rows: LineStream, positions: dict[str, int]) -> pd.DataFrame:
    """Take the columns at `positions`, padding short rows and dropping rows that say nothing."""
    places = positions.values()
    picked = {line: [row[at] if at < len(row) else "" for at in places] for line, row in rows}
    cells = pd.DataFrame(list(picked.values()), list(picked), list(positions), dtype=object)
    if "path" in cells and "slide_id" not in cells:
        cells["slide_id"] = [path.replace("\\", "/").rpartition("/")[2] for path in cells["path"]]
    # A row of units or totals has only the numeric columns filled.
    others = ["mpp", "fold", *(name for name in positions if name.startswith(LIKE_SPLIT))]
    return cells[cells.drop(columns=others, errors="ignore").ne("").any(axis=1)]


def _melt_splits(path: Path, header: list[str], body: LineStream) -> pd.DataFrame:
    """Turn CLAM's or TransMIL's column for each split into a row for each slide.

    A column lists its slides or, in CLAM's boolean form, has True beside their ids.
    """
    names = [plain(cell) for cell in header]
    if twice := [split for split in _SIDES if names.count(split) > 1]:
        raise PgcidlError(
            f"{path.name} has two {twice[0]} columns. Give each fold a file of its own."
        )
    splits = [split for split in _SIDES if split in names]
    labels = [f"{split}label" for split in splits]
    rows = {n: dict(zip(names, cells, strict=False), row_name=cells[0]) for n, cells in body}
    columns = ["row_name", *splits, *labels]
    wide = pd.DataFrame(list(rows.values()), list(rows), columns, dtype=object).fillna("")
    long = wide.melt(["row_name"], splits, "split", "slide_id", ignore_index=False)
    long["label"] = [_without_decimal_zeros(label) for label in wide[labels].melt()["value"]]
    marks = long["slide_id"].str.lower()
    kept = ["slide_id", "split"]
    if names[0] not in _SIDES and marks.isin(["true", "1", "false", "0"]).all():
        long = long.assign(slide_id=long["row_name"])[marks.isin(["true", "1"])]
    else:
        long = long[marks != ""]
        if any(f"{split}label" in names for split in set(long["split"])):
            kept.append("label")
    return long[kept].sort_index(kind="stable")


def _without_decimal_zeros(label: str) -> str:
    """Turn 1.0 back into 1: pandas writes whole numbers so in the columns that it had to pad."""
    try:
        return f"{float(label.replace(',', '.')):.15g}"
    except ValueError:
        return label


def _read_stamp_folds(path: Path) -> pd.DataFrame:
    """Read each fold's test patients from STAMP's splits.json. Each fold counts as one line."""
    rows = []
    try:
        for number, fold in enumerate(json.loads(read_text(path))["splits"]):
            rows += [(patient.strip(), str(number)) for patient in fold["test_patients"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise PgcidlError(
            f"{path.name} is not the splits.json of STAMP. Give a table as CSV or Excel."
        ) from error
    lines = [int(number) + 1 for _, number in rows]
    return pd.DataFrame(rows, lines, ["patient_id", "fold"], dtype=object)


def sheet_of_folders(roots: Sequence[Path], files: Sequence[Path]) -> Sheet:
    """Label each file with its first folder below the root or, of several roots, with its root.

    A folder whose name says train, val or test gives the split instead. If there is no other
    folder, the rest of its name is the class, as in train_normal.
    """
    roots = [root.absolute() for root in roots if root.is_dir()]
    below = {
        file: file.absolute().relative_to(root.parent)
        for root in roots
        for file in files
        if root in file.absolute().parents
    }
    if len(roots) > 1:
        _check_roots_are_classes(below.values())
    namesakes = Counter(spelling_key(slide_id_of(file.name)) for file in below)
    first = 0 if len(roots) > 1 else 1
    sides = sides_of_folders({name for path in below.values() for name in path.parts[first:-1]})
    rows = []
    for file, path in below.items():
        folders = path.parts[first:-1]
        split_folder = next((name for name in folders if name in sides), "")
        split, rest_of_name = side_in_name(split_folder)
        label = next((name for name in folders if name != split_folder), rest_of_name)
        slide_id = slide_id_of(file.name)
        if namesakes[spelling_key(slide_id)] > 1:
            slide_id = "-".join([*folders, slide_id])
        rows.append((slide_id, label, split, str(file.absolute())))
    columns = ["slide_id", "label", "split", "path"]
    cells = pd.DataFrame(rows, range(1, len(rows) + 1), columns, dtype=object)
    if cells["label"].eq("").all():
        raise PgcidlError(
            "There are no labels: the slides are not in a folder for each class. Give --labels "
            "a table."
        )
    return Sheet(roots[0], cells)


def sides_of_folders(names: set[str]) -> dict[str, str]:
    """The split of each folder that has one. A name with further words needs a counterpart."""
    parsed = {name: side_in_name(name) for name in names}
    has_both = is_a_split({side for side, _ in parsed.values()})
    return {name: side for name, (side, rest) in parsed.items() if side and (has_both or not rest)}


def _check_roots_are_classes(paths: Iterable[Path]) -> None:
    """Refuse roots that share subfolder names, as either level could then be the classes."""
    pairs = {path.parts[:2] for path in paths if len(path.parts) > 2}
    sides = sides_of_folders(set(chain(*pairs)))
    inner = [name for root, name in pairs if root not in sides and name not in sides]
    if shared := sorted(name for name, count in Counter(inner).items() if count > 1):
        raise PgcidlError(
            f"The input folders, and those inside them such as {shared[0]}, could each be the "
            "classes. Give --labels for each folder that holds class folders, or a table."
        )
