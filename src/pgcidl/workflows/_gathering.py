"""From the paths and tables that a user gives to one case for each slide."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import is_feature_file, slide_id_of, some_of, spelling_key
from pgcidl.dataset.files import find_files
from pgcidl.dataset.tables.class_folders import sheet_of_folders
from pgcidl.dataset.tables.matching import by_name, match_files, two_files
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.sheet import Sheet, read_sheet
from pgcidl.dataset.tables.table import Table, make_table
from pgcidl.reporting.contact_sheet import is_contact_sheet
from pgcidl.slides.filters.mask import find_masks
from pgcidl.slides.formats.dicom import one_path_per_slide
from pgcidl.workflows._arguments import FromArguments, Inputs, PathLike, as_path, as_paths
from pgcidl.workflows._cases import Case


@dataclass(frozen=True)
class Given(FromArguments):
    """The arguments, under the workflows' own names, that say what the input is."""

    inputs: Inputs = ()
    labels: Inputs | None = None
    slide_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    tile_folders: bool = False
    masks: PathLike | None = None
    slide_mpp: float | None = None
    out: PathLike | None = None

    def find(self, roots: Sequence[Path], warnings: Warnings) -> list[Path]:
        skip = [as_path(path) for path in (self.out, self.masks) if path]
        paths = find_files(roots, warnings, skip, tile_folders=self.tile_folders)
        return one_path_per_slide([p for p in paths if not is_contact_sheet(p)] or paths)


def gather(
    given: Given, warnings: Warnings, *, need_labels: bool = False, prefer_pixels: bool = False
) -> list[Case]:
    """Slides or feature files, each with its row. Given both, the slides are only drawn."""
    if given.masks and given.tile_folders:
        raise PgcidlError(
            "Tile images have no positions for --masks to choose from. Give one option."
        )
    roots = as_paths(given.inputs)
    files, slides = _bags_or_pixels(given.find(roots, warnings), prefer_pixels, warnings)
    if need_labels and not given.labels:
        log.info("There is no --labels, so each slide's folder is taken as its class.")
        table: Table | None = make_table(
            [sheet_of_folders(roots, files)], {}, warnings, need_labels=True
        )
    else:
        table = (
            table_of(given, warnings, need_labels=need_labels, known=files)
            if given.labels
            else None
        )
    cases = [
        Case(path, row, given.tile_folders, given.slide_mpp)
        for path, row in match_files(files, table, warnings)
    ]
    if slides:
        cases += _attach_slides(cases, slides, table, warnings)
    if given.masks:
        _attach_masks(cases, as_path(given.masks), warnings)
    return cases


def table_of(
    given: Given, warnings: Warnings, *, need_labels: bool, known: Sequence[Path] = ()
) -> Table:
    """Each of `given.labels` is a table, a split file, or a folder with a folder for each class."""
    names = given.slide_column, given.label_column, given.patient_column, given.site_column
    columns = zip(("slide_id", "label", "patient_id", "site"), names, strict=True)
    chosen = {column: name for column, name in columns if name}

    def sheet(path: Path) -> Sheet:
        if not path.is_dir():
            return read_sheet(path, chosen)
        inside = [file for file in known if path.absolute() in file.absolute().parents]
        return sheet_of_folders([path], inside or given.find([path], warnings))

    sheets = [sheet(path) for path in as_paths(given.labels or ())]
    return make_table(sheets, chosen, warnings, need_labels=need_labels)


def _bags_or_pixels(
    paths: list[Path], prefer_pixels: bool, warnings: Warnings
) -> tuple[list[Path], list[Path]]:
    """The inputs, and the slides that are only drawn."""
    bags = [path for path in paths if is_feature_file(path.name) and not path.is_dir()]
    slides = sorted(set(paths) - set(bags))
    if not bags or not slides:
        return paths, []
    if prefer_pixels or not by_name(bags).keys() & by_name(slides).keys():
        warnings.add(
            f"The input has both slides and feature files. The {len(bags)} feature files are "
            "left out; to use them, name their folder alone."
        )
        return slides, []
    log.info("The feature files are the input, and their maps are drawn over the slides.")
    return bags, slides


def _attach_slides(
    cases: list[Case], slides: list[Path], table: Table | None, warnings: Warnings
) -> list[Case]:
    """Returns a failed case for each slide that has no feature file."""
    unused = by_name(slides)
    for case in cases:
        namesakes = unused.pop(spelling_key(slide_id_of(case.path.name)), [])
        case.slide = next(iter(namesakes), None)
        if len(namesakes) > 1:
            warnings.fault(two_files(case.slide_id, *namesakes[:2]))
    rows = {spelling_key(row.slide_id): row for row in (table.rows if table else [])}
    failed = []
    for key, (path, *_) in unused.items():
        error = SlideError("no_features", f"{path.name} has no feature file. Extract it too.")
        failed.append(Case(path, rows.get(key) or Row(slide_id_of(path.name)), error=error))
        if warnings.shown:
            log.warning(error.message)
    return failed


def _attach_masks(cases: list[Case], folder: Path, warnings: Warnings) -> None:
    if any(case.is_feature_file for case in cases):
        raise PgcidlError("Feature files already have their tiles. Leave out --masks.")
    masks = find_masks(folder, {case.slide_id: case.path for case in cases})
    for case in cases:
        case.mask = masks.get(case.slide_id)
    if without := [case.slide_id for case in cases if not case.mask]:
        warnings.add(
            f"Slides without a mask go to the tissue detector ({len(without)}): {some_of(without)}."
        )
