"""`--splits`: a paper's split files or an earlier run, which give slides their sides."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from pgcidl import formats
from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._names import id_key, is_empty_mark, some_of, without_suffix
from pgcidl._notices import Notices
from pgcidl._options import as_paths
from pgcidl.dataset.assignments import BORROWED
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold
from pgcidl.dataset.tables.rows import parse_split, side_in_name
from pgcidl.dataset.tables.sheet import Sheet, read_sheet
from pgcidl.dataset.tables.sides import fold_columns, with_val_tested
from pgcidl.settings import Paths

_SUFFIXES = ".csv", ".tsv", ".xlsx"


def read_splits(paths: Paths) -> dict[str, list[Sheet]]:
    """Each fold's sheets, by the fold's name: the number in the files' names, if all have one.

    A fold is a file, a column such as fold_0, or tables such as train.csv and test.csv together.
    """
    folds: dict[Path, list[Sheet]] = defaultdict(list)
    for file in [file for path in as_paths(paths) for file in _files_in(path)]:
        sheet = read_sheet(file, {})
        side, rest_of_name = side_in_name(file.stem)
        if "split" in sheet.cells and side and sheet.cells["split"].nunique() == 1:
            folds[file.parent / rest_of_name].append(sheet)
        elif "split" in sheet.cells:
            folds[file.with_suffix("")].append(sheet)
        elif columns := fold_columns([sheet]):
            for name, column in columns.items():
                cells = sheet.cells.rename(columns={column: "split"})
                folds[file / name].append(replace(sheet, cells=cells))
        elif side:
            cells = sheet.cells.assign(split=side)
            folds[file.parent / rest_of_name].append(replace(sheet, cells=cells))
        else:
            raise PgcidlError(
                f"{file.name} is not a split file. It needs columns named train, val and test, as "
                "CLAM's and TransMIL's have, the columns slide_id and split, or train, val or "
                "test in its name."
            )
    names = [_last_number(place.name) for place in folds]
    if "" in names or len(set(names)) < len(folds):
        names = [place.name for place in folds]
    if "" in names or len(set(names)) < len(folds):
        names = [str(number) for number in range(len(folds))]
    return dict(zip(names, folds.values(), strict=True))


def _last_number(stem: str) -> str:
    numbers = re.findall("[0-9]{1,9}", stem)
    return str(int(numbers[-1])) if numbers else ""


def _files_in(path: Path) -> list[Path]:
    """A file itself, or the tables in a folder or one level down, without CLAM's by-products."""
    if not path.is_dir():
        return [path]
    tables = _tables(path, "[!.~]*") or _tables(path, "[!.]*/[!.~]*")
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


def _tables(folder: Path, pattern: str) -> list[Path]:
    return [file for file in sorted(folder.glob(pattern)) if file.suffix.lower() in _SUFFIXES]


def with_given_splits(cohort: Cohort, folds: dict[str, list[Sheet]], notices: Notices) -> Cohort:
    """Give each slide its side in each fold, and leave out those that no file lists."""
    rows = [slide.row for slide in cohort.slides]
    if any(row.is_placed for row in rows):
        log.info("The folds are those of --splits, and not the table's own split or fold column.")
    by_patient = defaultdict(list)
    for row in rows:
        if row.patient_id:
            by_patient[id_key(row.patient_id)].append(row.slide_id)
    by_whole = defaultdict(list)
    for row in rows:
        if row.whole:
            by_whole[id_key(row.whole)].append(row.slide_id)
    known = by_patient | by_whole | {id_key(row.slide_id): [row.slide_id] for row in rows}
    sides: dict[str, dict[str, str]] = defaultdict(dict)  # by slide, then by fold
    unknown: dict[str, None] = {}
    for fold, sheets in folds.items():
        source = " and ".join(sheet.path.name for sheet in sheets)
        listed = [pair for sheet in sheets for pair in _listed(sheet, notices)]
        for name, side in listed:
            key = id_key(without_suffix(name))
            if key not in known:
                unknown[name] = None
            for slide_id in known.get(key, ()):
                other = sides[slide_id].setdefault(fold, side)
                if other != side:
                    notices.fault(f"{source} has {slide_id} in both {other} and {side}. Keep one.")
        held_out = "test" if any(side == "test" for _, side in listed) else "val"
        if not any(by_fold.get(fold) == held_out for by_fold in sides.values()):
            raise PgcidlError(
                f"{source} has no test slide among the inputs, which have ids like "
                f"{some_of((row.slide_id for row in rows), 2)}. Check its ids, and that its "
                "held-out slides are named test."
            )
    notices.about("split_without_slide", list(unknown), "Names in --splits without a slide")
    unlisted = [row.slide_id for row in rows if row.line and row.slide_id not in sides]
    notices.about("no_split", unlisted, "Slides that are in no split are left out")
    placed = [row.with_sides(sides[row.slide_id]) for row in rows if row.slide_id in sides]
    return cohort.with_rows(with_val_tested(placed, notices)).only(sides)


def folds_of_run(paths: Paths) -> list[tuple[Fold, ...]]:
    """The folds of the run that `--splits` names, or of each of its models or targets."""
    found: dict[tuple[Fold, ...], None] = {}
    for folder in as_paths(paths):
        records = [*folder.glob("run.json"), *sorted(folder.glob("targets/*/run.json"))]
        if records and len(as_paths(paths)) > 1:
            raise PgcidlError(f"{folder} is a run, which gives all folds. Give it alone.")
        if (folder / "comparison.json").is_file():
            records = sorted(folder.glob("*/run.json"))
        for path in records:
            content = formats.RUN.read(path, dict[str, Any])
            with formats.blaming(path):
                folds = tuple(formats.as_record(fold, Fold) for fold in content["splits"])
            if folds:
                found[folds] = None
        if records and not found:
            raise PgcidlError(f"{folder} has no folds. Give --splits the folder of a training run.")
    return list(found)


def with_folds_of_run(cohort: Cohort, runs: list[tuple[Fold, ...]], notices: Notices) -> Cohort:
    """Give the slides of an earlier run their sides in it. The others are dealt in later.

    Its targets share their test slides, but not those that they set aside for validation.
    """
    sides: dict[str, dict[str, str]] = defaultdict(dict)  # by slide, then by fold
    names = {}
    for fold in chain(*runs):
        borrowed = BORROWED if len(runs) == 1 else "train"
        val = borrowed if fold.val_is_borrowed else "val"
        for side, slide_ids in (("train", fold.train), (val, fold.val), ("test", fold.test)):
            for slide_id in slide_ids:
                sides[id_key(slide_id)][fold.name] = side
                names[id_key(slide_id)] = slide_id
    rows = [slide.row for slide in cohort.slides]
    present = {id_key(row.slide_id) for row in rows}
    if present.isdisjoint(sides):
        raise PgcidlError(
            "The run in --splits has none of these slides. It has ids like "
            f"{some_of(names.values(), 2)}, and the inputs {some_of(cohort.by_id, 2)}."
        )
    gone = [name for key, name in names.items() if key not in present]
    notices.about("split_without_slide", gone, "Slides of the run in --splits are not here")
    test_split = next((found for found in sides.values() if {*found.values()} == {"test"}), {})
    placed = []
    for row in rows:
        unknown = test_split if row.split == "test" else {}
        placed.append(row.with_sides(sides.get(id_key(row.slide_id), unknown)))
    return cohort.with_rows(placed)


def has_given_folds(cohort: Cohort) -> bool:
    """Whether `--splits` or the table gave each slide its side in each fold."""
    return any(slide.row.sides for slide in cohort.discovered)


def _listed(sheet: Sheet, notices: Notices) -> list[tuple[str, str]]:
    """The slides or patients in a file, each with its side."""
    names = sheet.cells["slide_id" if "slide_id" in sheet.cells else "patient_id"]
    listed = []
    faults = []
    for line, name, text in zip(sheet.cells.index, names, sheet.cells["split"], strict=True):
        try:
            side = parse_split(text)
            if side and not is_empty_mark(name):  # R pads the shorter columns with NA
                listed.append((name, side))
        except PgcidlError as fault:
            faults.append(f"line {line}: {fault}")
    sheet.log_faults(faults, notices)
    return listed


def labels_of(folds: dict[str, list[Sheet]]) -> list[Sheet]:
    """The labels that TransMIL's files have beside their slides, as tables of their own."""
    sheets = {sheet.path: sheet for sheet in chain(*folds.values())}
    return [
        Sheet(path, sheet.cells.filter(["slide_id", "label", "patient_id"]), sheet.header)
        for path, sheet in sheets.items()
        if {"slide_id", "label"} <= set(sheet.cells)
    ]
