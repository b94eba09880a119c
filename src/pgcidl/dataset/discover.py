"""Discovering the inputs: from the paths and tables that a user gives to a cohort."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import is_contact_sheet, is_feature_file, slide_id_of, spelling_key
from pgcidl._options import as_path, as_paths
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.dataset.files import find_files
from pgcidl.dataset.tables.class_folders import sheet_of_folders
from pgcidl.dataset.tables.matching import by_name, match_files, two_files
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.sheet import Sheet, read_sheet
from pgcidl.dataset.tables.table import Table, make_table
from pgcidl.dataset.tables.wanted import Wanted
from pgcidl.settings import Paths, SlideSettings, TableSettings
from pgcidl.slides.filters.mask import find_masks
from pgcidl.slides.formats.dicom import one_path_per_slide


def discover(
    inputs: Paths,
    labels: Paths | None,
    settings: SlideSettings,
    warnings: Warnings,
    *,
    need_labels: bool = False,
    prefer_pixels: bool = False,
    wanted: Wanted | None = None,
    own_labels: Sequence[Sheet] = (),
) -> Cohort:
    """Find the slides or feature files, and give each its row of the table.

    Given both, the feature files are the input and the slides are only drawn, unless
    `prefer_pixels` is set. `own_labels` stand in for a table, before the folders' names do.
    """
    if settings.masks and settings.tile_folders:
        raise PgcidlError(
            "Tile images have no positions for --masks to choose from. Give one option."
        )
    roots, table, wanted = as_paths(inputs), None, wanted or Wanted.of(settings)
    files, backdrops = _choose_kind(_find(roots, settings, warnings), prefer_pixels, warnings)
    if labels:
        table = read_table(labels, settings, warnings, wanted, need_labels=need_labels, known=files)
    elif need_labels:
        if wanted.event or wanted.targets or wanted.covariates:
            raise PgcidlError("The options name columns of a table. Give it with --labels.")
        source = "the split files" if own_labels else "the slides' folders"
        log.info(f"There is no --labels, so the classes are taken from {source}.")
        wanted = Wanted(are_numbers=wanted.are_numbers)
        sheets = own_labels or [sheet_of_folders(roots, files)]
        table = make_table(sheets, wanted, warnings, need_labels=True)
    slides = [
        SlideInput(path, row, settings.tile_folders, settings.slide_mpp)
        for path, row in match_files(files, table, warnings)
    ]
    if backdrops:
        slides = _with_backdrops(slides, backdrops, table, warnings)
    if settings.masks:
        slides = _with_masks(slides, as_path(settings.masks), warnings)
    return Cohort(tuple(slides), tuple(slides))


def read_table(
    labels: Paths,
    settings: TableSettings,
    warnings: Warnings,
    wanted: Wanted | None = None,
    *,
    need_labels: bool,
    known: Sequence[Path] = (),
) -> Table:
    """Join tables, split files and folders of class folders. `known` has files already found."""
    wanted = wanted or Wanted.of(settings)

    def sheet(path: Path) -> Sheet:
        if not path.is_dir():
            return read_sheet(path, wanted.chosen)
        inside = [file for file in known if path.absolute() in file.absolute().parents]
        return sheet_of_folders([path], inside or _find([path], settings, warnings))

    return make_table([*map(sheet, as_paths(labels))], wanted, warnings, need_labels=need_labels)


def _find(roots: Sequence[Path], settings: TableSettings, warnings: Warnings) -> list[Path]:
    """Search for inputs, but not in the command's own output folder or among its masks."""
    skip = [
        as_path(path)
        for name in ("out", "masks", "outlines")
        if (path := getattr(settings, name, None))
    ]
    paths = find_files(roots, warnings, skip, tile_folders=settings.tile_folders)
    return one_path_per_slide([path for path in paths if not is_contact_sheet(path)] or paths)


def _choose_kind(
    paths: list[Path], prefer_pixels: bool, warnings: Warnings
) -> tuple[list[Path], list[Path]]:
    """Divide the paths into the inputs, and the slides that are only drawn."""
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


def _with_backdrops(
    bags: list[SlideInput], slides: list[Path], table: Table | None, warnings: Warnings
) -> list[SlideInput]:
    """Give each feature file its slide. A slide without a feature file becomes a failed input."""
    unused, inputs = by_name(slides), []
    for bag in bags:
        namesakes = unused.pop(spelling_key(slide_id_of(bag.path.name)), [])
        inputs.append(replace(bag, backdrop=next(iter(namesakes), None)))
        if len(namesakes) > 1:
            warnings.fault(two_files(bag.slide_id, *namesakes[:2]))
    rows = {spelling_key(row.slide_id): row for row in (table.rows if table else [])}
    for key, (path, *_) in unused.items():
        error = SlideError("no_features", f"{path.name} has no feature file. Extract it too.")
        slide = SlideInput(path, rows.get(key) or Row(slide_id_of(path.name)))
        inputs.append(slide.failed(error, shown=warnings.shown))
    return inputs


def _with_masks(slides: list[SlideInput], folder: Path, warnings: Warnings) -> list[SlideInput]:
    if any(slide.is_feature_file for slide in slides):
        raise PgcidlError("Feature files already have their tiles. Leave out --masks.")
    masks = find_masks(folder, {slide.slide_id: slide.path for slide in slides})
    without = [slide.slide_id for slide in slides if slide.slide_id not in masks]
    warnings.about(without, "Slides without a mask go to the tissue detector")
    return [replace(slide, mask=masks.get(slide.slide_id)) for slide in slides]
