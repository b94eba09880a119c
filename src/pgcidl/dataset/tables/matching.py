"""Matching slide and feature files to the rows of the label table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from pgcidl._errors import PgcidlError
from pgcidl._names import id_key, is_feature_file, slide_id_of, some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.table import Table

_ByName = dict[str, list[Path]]


def match_files(
    files: Sequence[Path], table: Table | None, notices: Notices
) -> list[tuple[Path, Row]]:
    """Pair every file with its row, sorted by slide id. A file without a row gets an empty one.

    The slide's id is the file's name, unless the row gives a path.
    """
    matched = _match_rows(table, by_name(files), notices) if table else {}
    pairs: dict[str, tuple[Path, Row]] = {}
    for file in files:
        row = matched.get(file) or Row(slide_id_of(file.name))
        other, _ = pairs.setdefault(spelling_key(row.slide_id), (file, row))
        if other != file:
            notices.fault(two_files(row.slide_id, other, file))
    if table and len(matched) < len(files):
        unlisted = [file.name for file in files if file not in matched]
        notices.about("no_row", unlisted, "Files without a row in the table")
    return [pairs[key] for key in sorted(pairs)]


def by_name(files: Iterable[Path]) -> _ByName:
    """Group files by the slide id in their names, ignoring letter case and spacing."""
    found = defaultdict(list)
    for file in files:
        found[spelling_key(slide_id_of(file.name))].append(file)
    return found


def _match_rows(table: Table, files: _ByName, notices: Notices) -> dict[Path, Row]:
    """Find each row's file. Two files for a row, or two rows for a file, are a fault."""
    matched: dict[Path, Row] = {}
    missing = []
    by_number: _ByName = defaultdict(list)
    for name in files.keys() - {spelling_key(row.slide_id) for row in table.rows}:
        by_number[_number_key(name)] += files[name]
    for row in table.rows:
        candidates, row = _candidates(row, table.path.parent, files)
        # pandas may have rewritten the id 007 as 7.0.
        if not (candidates or row.path) and id_key(row.slide_id) != spelling_key(row.slide_id):
            candidates = sorted(by_number[_number_key(row.slide_id)])
            if candidates:
                row = replace(row, slide_id=slide_id_of(candidates[0].name))
        if len(candidates) > 1:
            notices.fault(two_files(row.slide_id, *candidates[:2]))
        if not candidates:
            missing.append(row.path or row.slide_id)
            continue
        other = matched.setdefault(candidates[0], row)
        if other is not row:
            notices.fault(
                f"Lines {other.line} and {row.line} of {table.path.name} both mean "
                f"{candidates[0]}. Keep one of them."
            )
    if not matched:
        notices.stop_on_faults()
        raise PgcidlError(
            f"No row of {table.path.name} matches a file: it lists {some_of(missing, 3)}, while "
            f"the files have names like {next(iter(files.values()))[0].name}. Use the file names "
            "as slide_id."
        )
    notices.about("no_file", missing, "Rows without a file")
    return matched


def _number_key(name: str) -> str:
    """A key that is equal for 007, 7 and 7.0. Empty for other ids."""
    key = id_key(name)
    return (key.lstrip("0") or "0") if key.isdecimal() else ""


def _candidates(row: Row, table_folder: Path, files: _ByName) -> tuple[list[Path], Row]:
    """The files that a row could mean, and the row with its id spelt as in the file's name."""
    named = files.get(spelling_key(row.slide_id), [])
    # Our own feature files are named after the ids, and other tools' after the slides' files.
    if row.path and not (len(named) == 1 and is_feature_file(named[0].name)):
        return _at_path(row.path, table_folder, files), row
    if named:
        return named, replace(row, slide_id=slide_id_of(named[0].name))
    return _at_path(row.slide_id, table_folder, files), row  # as in STAMP's FILENAME


def _at_path(text: str, table_folder: Path, files: _ByName) -> list[Path]:
    """Find the files at a path: from the table's folder, or else as the end of their own path."""
    path = PurePosixPath(text.replace("\\", "/"))
    namesakes = files.get(spelling_key(slide_id_of(path.name)), [])
    if exact := [file for file in namesakes if file.resolve() == (table_folder / path).resolve()]:
        return exact
    depth = len(path.parts)
    ending = [f for f in namesakes if f.absolute().parts[-depth:-1] == path.parts[:-1]]
    bags = [file for file in namesakes if is_feature_file(file.name)]  # may be in any folder
    return [file for file in ending if file.name == path.name] or ending or bags


def two_files(slide_id: str, first: Path, second: Path) -> str:
    """The error message for two files that have the same slide id."""
    return (
        f"Two files have the id {slide_id}: {first} and {second}. Name only the wanted files as "
        "input, or give each a row of the table with its own slide_id and a path."
    )
