"""Discovering the inputs: from the paths and tables that a user gives to a cohort."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pgcidl._console import log
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import is_contact_sheet, is_feature_file, slide_id_of, spelling_key
from pgcidl._notices import Notices
from pgcidl._options import Frame, as_path, as_paths, as_tables
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.dataset.files import find_files
from pgcidl.dataset.regions import RegionRows, apart_from_regions, as_regions
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.dataset.tables.frames import holds_numbers, with_leading_zeros
from pgcidl.dataset.tables.matching import by_name, match_files, two_files
from pgcidl.dataset.tables.numbers import NumberCheck
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.sheet import Sheet, read_header, read_sheet, sheet_of_folders
from pgcidl.dataset.tables.table import Table, make_table
from pgcidl.settings import (
    ExploreSettings,
    ExtractSettings,
    InspectSettings,
    PredictSettings,
    StudySettings,
    Tables,
)
from pgcidl.slides.filters.mask import find_masks
from pgcidl.slides.formats.dicom import one_path_per_slide


def discover(
    settings: StudySettings | PredictSettings | ExtractSettings | ExploreSettings | InspectSettings,
    spec: ColumnSpec,
    notices: Notices,
    *,
    need_labels: bool = False,
    prefer_pixels: bool = False,
    split_labels: Sequence[Sheet] = (),
) -> Cohort:
    """Find the slides or feature files, and give each its row of the table.

    Given both, the feature files are the input and the slides are only drawn, unless
    `prefer_pixels` is set. `split_labels` stand in for a table, before the folders' names do.
    """
    masks = settings.slides.masks
    are_tiles = settings.table.tile_folders
    if masks and are_tiles:
        raise PgcidlError(
            "Tile images have no positions for --masks to choose from. Give one option."
        )
    regions = settings.slides.regions
    if regions and are_tiles:
        raise PgcidlError(
            "Tile images have no positions for --regions to choose from. Give one option."
        )
    roots = as_paths(settings.inputs)
    if not roots:
        raise PgcidlError("The list of inputs is empty. Give slides or feature files.")
    # The command's own output and its masks are no inputs.
    folders = [settings.options().get(name) for name in ("out", "masks", "outlines")]
    found = _find(roots, notices, are_tiles, [as_path(folder) for folder in folders if folder])
    files, backdrops = _choose_kind(found, prefer_pixels, notices)
    table = None
    if settings.labels:
        table = read_table(
            settings.labels,
            spec,
            notices,
            need_labels=need_labels,
            known=files,
            slide_ids=[slide_id_of(file.name) for file in files],
            are_tiles=are_tiles,
        )
    elif need_labels:
        if spec.event or spec.targets or spec.covariates:
            raise PgcidlError("The options name columns of a table. Give it with --labels.")
        source = "the split files" if split_labels else "the slides' folders"
        log.info(f"There is no --labels, so the classes are taken from {source}.")
        spec = replace(spec, named={})
        sheets = split_labels or [sheet_of_folders(roots, files)]
        table = make_table(sheets, spec, notices, need_labels=True)
    region_rows: RegionRows = {}
    if table and regions:
        table, region_rows = apart_from_regions(table, files)
    elif table:  # `extract --regions` wrote a file for each
        table = table.for_regions(slide_id_of(path.name) for path in files)
    slides = [
        SlideInput(path, row, are_tiles, settings.slides.slide_mpp)
        for path, row in match_files(files, table, notices)
    ]
    if backdrops:
        slides = _with_backdrops(slides, backdrops, table, notices)
    if masks:
        slides = _with_masks(slides, as_path(masks), notices)
    if regions:
        slides = as_regions(slides, as_path(regions), region_rows, notices)
    if table:
        rows = [slide.row for slide in slides if not slide.error]
        NumberCheck(spec, notices, is_strict=need_labels).covariates(rows)
    return Cohort(tuple(slides), tuple(slides))


def read_table(
    labels: Tables,
    spec: ColumnSpec,
    notices: Notices,
    *,
    need_labels: bool,
    known: Sequence[Path] = (),
    slide_ids: Sequence[str] = (),
    are_tiles: bool = False,
) -> Table:
    """Join tables, split files and folders of class folders.

    `known` has the files that are already found, and `slide_ids` the slides that are meant.
    """
    if not labels:
        raise PgcidlError("--labels is empty. Give a table with slide_id and label.")
    paths = as_tables(labels)
    if spec.remembered:
        spec = spec.for_header([name for path in paths for name in read_header(path, spec)])
    sheets = []
    for path in paths:
        if isinstance(path, Path) and path.is_dir():
            inside = [file for file in known if path.absolute() in file.absolute().parents]
            sheets.append(sheet_of_folders([path], inside or _find([path], notices, are_tiles)))
        else:
            sheets.append(read_sheet(path, spec.chosen))
    sheets = [
        _with_ids_as_known(source, sheet, sheets, slide_ids) if isinstance(source, Frame) else sheet
        for source, sheet in zip(paths, sheets, strict=True)
    ]
    return make_table(sheets, spec, notices, need_labels=need_labels)


def _with_ids_as_known(
    frame: Frame, sheet: Sheet, sheets: Sequence[Sheet], slide_ids: Sequence[str]
) -> Sheet:
    """Spell the ids that are numbers in a DataFrame as the slides and the other tables do."""
    patients = [name for other in sheets for name in other.cells.get("patient_id", ())]
    known = {"slide_id": slide_ids, "patient_id": [name for name in patients if name[:1] == "0"]}
    cells = sheet.cells.copy()
    for column, ids in known.items():
        if column in sheet.names and holds_numbers(frame, sheet.names[column]):
            cells.loc[:, column] = with_leading_zeros(frame, cells[column], ids)
    return replace(sheet, cells=cells)


def _find(
    roots: Sequence[Path], notices: Notices, are_tiles: bool, skip: Sequence[Path] = ()
) -> list[Path]:
    paths = find_files(roots, notices, skip, tile_folders=are_tiles)
    return one_path_per_slide([path for path in paths if not is_contact_sheet(path)] or paths)


def _choose_kind(
    paths: list[Path], prefer_pixels: bool, notices: Notices
) -> tuple[list[Path], list[Path]]:
    """Divide the paths into the inputs, and the slides that are only drawn."""
    bags = [path for path in paths if is_feature_file(path.name) and not path.is_dir()]
    slides = sorted(set(paths) - set(bags))
    if not bags or not slides:
        return paths, []
    if prefer_pixels or not by_name(bags).keys() & by_name(slides).keys():
        notices.note(
            "features_left_out",
            f"The input has both slides and feature files. The {len(bags)} feature files are "
            "left out; to use them, name their folder alone.",
        )
        return slides, []
    log.info("The feature files are the input, and any maps are drawn over the slides.")
    return bags, slides


def _with_backdrops(
    bags: list[SlideInput], slides: list[Path], table: Table | None, notices: Notices
) -> list[SlideInput]:
    """Give each feature file its slide. A slide without a feature file becomes a failed input."""
    unused = by_name(slides)
    inputs = []
    for bag in bags:
        namesakes = unused.pop(spelling_key(slide_id_of(bag.path.name)), [])
        inputs.append(replace(bag, backdrop=next(iter(namesakes), None)))
        if len(namesakes) > 1:
            notices.fault(two_files(bag.slide_id, *namesakes[:2]))
    rows = {spelling_key(row.slide_id): row for row in table.rows} if table else {}
    for key, (path, *_) in unused.items():
        error = SlideError("no_features", f"{path.name} has no feature file. Extract it too.")
        slide = SlideInput(path, rows.get(key) or Row(slide_id_of(path.name)))
        inputs.append(slide.failed(error, shown=notices.shown))
    return inputs


def _with_masks(slides: list[SlideInput], folder: Path, notices: Notices) -> list[SlideInput]:
    if any(slide.is_feature_file for slide in slides):
        raise PgcidlError("Feature files already have their tiles. Leave out --masks.")
    masks = find_masks(folder, {slide.slide_id: slide.path for slide in slides})
    without = [slide.slide_id for slide in slides if slide.slide_id not in masks]
    notices.about("no_mask", without, "Slides without a mask go to the tissue detector")
    return [replace(slide, mask=masks.get(slide.slide_id)) for slide in slides]
