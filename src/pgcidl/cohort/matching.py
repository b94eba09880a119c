"""Which file belongs to which row of the table."""

import dataclasses
from collections import defaultdict
from pathlib import Path, PurePosixPath

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import is_feature_file, slide_id_of, some_of, spelling_key
from pgcidl.cohort.table import Row, Table


def match_files(
    files: list[Path], table: Table | None, warnings: Warnings
) -> list[tuple[Path, Row]]:
    """Every file with its row, sorted by id. A file that has no row gets an empty one.

    The slide's id is the file's name, unless the row gives a path.
    """
    by_name = defaultdict(list)
    for file in files:
        by_name[spelling_key(slide_id_of(file.name))].append(file)
    matched = _match_rows(table, by_name, warnings) if table else {}
    pairs: dict[str, tuple[Path, Row]] = {}
    for file in files:
        row = matched.get(file) or Row(slide_id_of(file.name))
        other, _ = pairs.setdefault(spelling_key(row.slide_id), (file, row))
        if other != file:
            raise _two_files(row.slide_id, other, file)
    if table and len(matched) < len(files):
        unlisted = [file.name for file in files if file not in matched]
        warnings.add(f"Files without a row in the table ({len(unlisted)}): {some_of(unlisted)}.")
    return [pairs[key] for key in sorted(pairs)]


def _match_rows(
    table: Table, by_name: dict[str, list[Path]], warnings: Warnings
) -> dict[Path, Row]:
    first_file = next(iter(by_name.values()))[0]
    # Paths lead to slides. Feature files are named after the ids.
    use_paths = not is_feature_file(first_file.name)
    matched: dict[Path, Row] = {}
    missing = []
    for row in table.rows:
        if row.path and use_paths:
            candidates = _at_path(row.path, table.path.parent, by_name)
        else:
            candidates = by_name.get(spelling_key(row.slide_id), [])
            if candidates:
                row = dataclasses.replace(row, slide_id=slide_id_of(candidates[0].name))
        if len(candidates) > 1:
            raise _two_files(row.slide_id, *candidates[:2])
        if not candidates:
            missing.append(row.path if row.path and use_paths else row.slide_id)
        elif (other := matched.setdefault(candidates[0], row)) is not row:
            raise PgcidlError(
                f"Lines {other.line} and {row.line} of {table.path.name} both mean "
                f"{candidates[0]}. Keep one of them."
            )
    if not matched:
        raise PgcidlError(
            f"No row of {table.path.name} matches a file: it lists {some_of(missing, 3)}, while "
            f"the files have names like {first_file.name}. Use the file names as slide_id."
        )
    if missing:
        warnings.add(f"Rows without a file ({len(missing)}): {some_of(missing)}.")
    return matched


def _at_path(text: str, table_folder: Path, by_name: dict[str, list[Path]]) -> list[Path]:
    """The input at this path from the table's folder, or else those whose own path ends so."""
    path = PurePosixPath(text.replace("\\", "/"))
    namesakes = by_name.get(spelling_key(slide_id_of(path.name)), [])
    exact = [file for file in namesakes if file.resolve() == (table_folder / path).resolve()]
    parts = path.parts
    return exact or [file for file in namesakes if file.absolute().parts[-len(parts) :] == parts]


def _two_files(slide_id: str, first: Path, second: Path) -> PgcidlError:
    return PgcidlError(
        f"Two files have the id {slide_id}: {first} and {second}. Rename one, or give each a "
        "row of the table with its own slide_id and a path."
    )
