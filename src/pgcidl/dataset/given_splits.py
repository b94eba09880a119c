"""`--splits`: a paper's own split files, each of which is one fold."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._names import id_key, some_of, without_suffix
from pgcidl._notices import Notices
from pgcidl._options import as_paths
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.tables.rows import parse_split
from pgcidl.dataset.tables.sheet import Sheet, read_sheet
from pgcidl.settings import Paths

_SUFFIXES = ".csv", ".tsv", ".xlsx"


def read_splits(paths: Paths) -> dict[str, Sheet]:
    """Each fold's file, by the fold's name: the number in the file's name, if all have one."""
    files = [file for path in as_paths(paths) for file in _files_in(path)]
    names = [_last_number(file.stem) for file in files]
    if "" in names or len(set(names)) < len(files):
        names = [file.stem for file in files]
    if len(set(names)) < len(files):
        names = [str(number) for number in range(len(files))]
    sheets = {name: read_sheet(file, {}) for name, file in zip(names, files, strict=True)}
    for sheet in sheets.values():
        if "split" not in sheet.cells:
            raise PgcidlError(
                f"{sheet.path.name} is not a split file. It needs columns named train, val and "
                "test, as CLAM's and TransMIL's have, or the columns slide_id and split."
            )
    return sheets


def _last_number(stem: str) -> str:
    numbers = re.findall("[0-9]{1,9}", stem)
    return str(int(numbers[-1])) if numbers else ""


def _files_in(path: Path) -> list[Path]:
    """A file itself, or a folder's tables without the two that CLAM writes beside each split."""
    if not path.is_dir():
        return [path]
    tables = [f for f in sorted(path.glob("[!.~]*")) if f.suffix.lower() in _SUFFIXES]
    stems = {file.stem for file in tables}
    files = [
        file
        for file in tables
        if not file.stem.endswith("_descriptor")
        and not (file.stem.endswith("_bool") and file.stem.removesuffix("_bool") in stems)
    ]
    if not files:
        raise PgcidlError(f"{path} holds no split files. Give --splits the folder that has them.")
    return files


def with_given_splits(cohort: Cohort, sheets: dict[str, Sheet], notices: Notices) -> Cohort:
    """Give each slide its side in each fold, and leave out those that no file lists."""
    rows = [slide.row for slide in cohort.slides]
    if any(row.split or row.fold for row in rows):
        log.info("The folds are those of --splits, and not the table's own split or fold column.")
    by_patient = defaultdict(list)
    for row in rows:
        if row.patient_id:
            by_patient[id_key(row.patient_id)].append(row.slide_id)
    known = by_patient | {id_key(row.slide_id): [row.slide_id] for row in rows}
    sides: dict[str, dict[str, str]] = defaultdict(dict)  # by slide, then by fold
    unknown: dict[str, None] = {}
    for fold, sheet in sheets.items():
        for name, side in _listed(sheet, notices):
            key = id_key(without_suffix(name))
            if key not in known:
                unknown[name] = None
            for slide_id in known.get(key, ()):
                other = sides[slide_id].setdefault(fold, side)
                if other != side:
                    notices.fault(
                        f"{sheet.path.name} has {slide_id} in both {other} and {side}. Keep one."
                    )
        if not any(by_fold.get(fold) == "test" for by_fold in sides.values()):
            raise PgcidlError(
                f"{sheet.path.name} has no test slide among the inputs, which have ids like "
                f"{some_of((row.slide_id for row in rows), 2)}. Check its ids, and that its "
                "held-out slides are named test."
            )
    notices.about("split_without_slide", list(unknown), "Names in --splits without a slide")
    unlisted = [row.slide_id for row in rows if row.line and row.slide_id not in sides]
    notices.about("no_split", unlisted, "Slides that are in no split are left out")
    placed = []
    for row in rows:
        if by_fold := sides.get(row.slide_id):
            split = "test" if set(by_fold.values()) == {"test"} else ""
            placed.append(replace(row, split=split, fold="", sides=tuple(by_fold.items())))
    return cohort.with_rows(placed).only(sides)


def _listed(sheet: Sheet, notices: Notices) -> list[tuple[str, str]]:
    """The slides or patients in a file, each with its side."""
    names = sheet.cells["slide_id" if "slide_id" in sheet.cells else "patient_id"]
    listed = []
    faults = []
    for line, name, text in zip(sheet.cells.index, names, sheet.cells["split"], strict=True):
        try:
            if side := parse_split(text):
                listed.append((name, side))
        except PgcidlError as fault:
            faults.append(f"line {line}: {fault}")
    sheet.log_faults(faults, notices)
    return listed


def labels_of(sheets: dict[str, Sheet]) -> list[Sheet]:
    """The labels that TransMIL's files have beside their slides, as tables of their own."""
    return [
        Sheet(sheet.path, sheet.cells[["slide_id", "label"]], sheet.header)
        for sheet in sheets.values()
        if {"slide_id", "label"} <= set(sheet.cells)
    ]
