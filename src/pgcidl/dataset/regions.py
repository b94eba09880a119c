"""`--regions`: naming a slide's regions as inputs, and giving each its part of the slide."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import slide_id_of, spelling_key, without_suffix
from pgcidl._notices import Notices
from pgcidl.dataset.cohort import SlideInput
from pgcidl.dataset.tables.matching import by_name as files_by_name
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.table import Table
from pgcidl.outlines.files import SUFFIXES, find_by_slide, read_shapes
from pgcidl.outlines.regions import Region, by_name, mostly_overlap, tiles_of
from pgcidl.outlines.shapes import Shape

RegionRows = dict[str, dict[str, Row]]  # by the keys of the slide's id and of the region's name

_NOTICES = {
    "no_regions": ("Slides without a file in --regions are each one case",),
    "unnamed_outlines": ("Slides with outlines that have no name, which are left out",),
    "missing_cores": ("Cores that are marked as missing are left out",),
    "joined_outlines": (
        "Outlines with one name are joined into one region",
        "If they are different cases, give each its own name.",
    ),
    "label_of_slide": (
        "Regions without a label of their own take their slide's",
        "If it does not hold for each, give them rows with the id <slide_id>/<name>.",
    ),
    "region_without_row": ("Regions without a row in the table",),
    "row_without_region": ("Rows without an outline of that name",),
}


def apart_from_regions(table: Table, files: Sequence[Path]) -> tuple[Table, RegionRows]:
    """The table with a row for each slide that it mentions, and the rows of their regions."""
    known = files_by_name(files).keys() | {spelling_key(row.slide_id) for row in table.rows}
    slides: dict[str, Row] = {}
    regions: RegionRows = defaultdict(dict)
    for row in table.rows:
        slide_id, name = _parted(row.slide_id, known)
        key = spelling_key(slide_id)
        if name:
            regions[key][spelling_key(name)] = row
            row = Row(slide_id, path=row.path, mpp=row.mpp, line=row.line)
        slides[key] = slides[key].filled_from(row) if key in slides else row
    return replace(table, rows=tuple(slides.values())), regions


def _parted(text: str, slide_keys: set[str]) -> tuple[str, str]:
    """A known slide's id and the name after it. Either may have a slash of its own."""
    parts = text.split("/")
    for count in range(1, len(parts)):
        slide_id = without_suffix("/".join(parts[:count]).strip())
        if spelling_key(slide_id) in slide_keys:
            return slide_id, "/".join(parts[count:])
    return text, ""


def as_regions(
    slides: Sequence[SlideInput], folder: Path, rows: RegionRows, notices: Notices
) -> list[SlideInput]:
    """Replace each slide that has a file in the folder by its regions."""
    if any(slide.is_feature_file and "/" in slide_id_of(slide.path.name) for slide in slides):
        raise PgcidlError("These feature files are already of regions. Leave out --regions.")
    ids = [slide.slide_id for slide in slides]
    files = find_by_slide(folder, ids, SUFFIXES, "--regions", "outline", with_regions=False)
    found: dict[str, list[str]] = defaultdict(list)  # the ids for each notice
    inputs = []
    for slide in slides:
        listed = dict(rows.get(spelling_key(slide.slide_id), {}))
        file = files.get(slide.slide_id)
        if not (file or listed):
            found["no_regions"].append(slide.slide_id)
        if slide.error or not (file or listed):
            inputs.append(slide)
            continue
        try:
            groups = _read(file, slide)
        except SlideError as error:
            failed = slide.failed(error, shown=notices.shown)
            cases = [_case(failed, key, row) for key, row in _names(listed, slide).items()]
            inputs += cases or [failed]
            continue
        if groups.pop("", None):
            found["unnamed_outlines"].append(slide.slide_id)
        has_rows = bool(listed)
        is_described = bool(slide.row.label or slide.row.patient_id) or not has_rows
        cases = []
        for name, shapes in groups.items():
            row = listed.pop(spelling_key(name), None)
            case = _case(replace(slide, regions_file=file), name, row)
            if all(shape.is_missing for shape in shapes):
                found["missing_cores"].append(case.slide_id)
                continue
            if len(shapes) > 1:
                found["joined_outlines"].append(case.slide_id)
            if slide.row.label and not (row and row.label):
                found["label_of_slide"].append(case.slide_id)
            if not (row or is_described):
                found["region_without_row"].append(case.slide_id)
                case = replace(case, row=replace(case.row, line=0))
            cases.append(case)
        found["row_without_region"] += [row.slide_id for row in listed.values()]
        inputs += _with_only_patient(cases)
    for code, words in _NOTICES.items():
        notices.about(code, found[code], *words)
    if not inputs:
        raise PgcidlError(f"Every core in {folder} is marked as missing. Export them again.")
    return sorted(inputs, key=lambda slide: spelling_key(slide.slide_id))


def _names(rows: Mapping[str, Row], slide: SlideInput) -> dict[str, Row]:
    keys = {spelling_key(slide.slide_id)}
    return {_parted(row.slide_id, keys)[1]: row for row in rows.values()}


def _case(slide: SlideInput, name: str, row: Row | None) -> SlideInput:
    row = row.filled_from(slide.row) if row else slide.row
    row = replace(row, slide_id=f"{slide.slide_id}/{name}", whole=slide.slide_id, mpp=slide.row.mpp)
    return replace(slide, row=row, region_name=name)


def _with_only_patient(cases: list[SlideInput]) -> list[SlideInput]:
    """If a slide's regions name one patient, those that name none must not part from them."""
    patients = {case.row.patient_id for case in cases} - {""}
    if len(patients) != 1:
        return cases
    (patient,) = patients
    return [replace(c, row=replace(c.row, patient_id=patient)) if c.row.line else c for c in cases]


def _read(
    file: Path | None, slide: SlideInput, origin: tuple[int, int] = (0, 0)
) -> dict[str, list[Shape]]:
    if not file:
        cause = f"The table names regions of {slide.slide_id}, and --regions has no file for it."
        raise SlideError("bad_regions", f"{cause} Export its outlines under its name.")
    try:
        groups = by_name(read_shapes(file, origin, slide.backdrop or slide.path))
    except (PgcidlError, OSError) as error:
        raise SlideError("bad_regions", str(error)) from error
    if not any(groups):
        cause = f"{file.name} has no outline with a name."
        raise SlideError("bad_regions", f"{cause} Name each region, and export them again.")
    return groups


def divided(
    whole: SlideInput, cases: Sequence[SlideInput], shown: bool
) -> tuple[list[SlideInput], list[tuple[SlideInput, SlideInput]]]:
    """Give each region its part of the examined slide. Also return the pairs that share tiles."""
    try:
        if whole.error:
            raise whole.error
        regions, corners, rows = _placed(whole)
    except SlideError as error:
        whole = whole if whole.error else whole.failed(error, shown=shown)
        return [replace(case, facts=whole.facts, error=whole.error) for case in cases], []
    parts = []
    for case in cases:
        name = case.region_name
        inside = rows.get(name, np.empty(0, np.intp))
        case = replace(case, facts=replace(whole.facts, tiles=len(inside)))
        if not len(inside):
            cause = f"{case.slide_id} has no tile of tissue that is at least half inside it."
            empty = SlideError("no_tissue", f"{cause} Check it with `inspect --preview`.")
            parts.append(case.failed(empty, shown=shown))
        elif whole.tileset:
            tileset = whole.tileset.within(regions[name], corners[inside])
            parts.append(replace(case, tileset=tileset))
        elif whole.features:
            parts.append(
                replace(case, features=whole.features.part(regions[name], inside, corners))
            )
    usable = [part for part in parts if not part.error]
    areas = [regions[part.region_name].area for part in usable]
    touching = shapely.STRtree(areas).query(areas).T if areas else ()
    pairs = [(usable[one], usable[other]) for one, other in touching if one < other]
    return parts, [
        (one, other)
        for one, other in pairs
        if np.isin(rows[one.region_name], rows[other.region_name]).any()
    ]


def _placed(whole: SlideInput) -> tuple[dict[str, Region], np.ndarray, dict[str, np.ndarray]]:
    """The slide's regions, the corners of its tiles, and the rows that each region has of those."""
    placed = whole.tileset or (whole.features and whole.features.header)
    if not placed or not placed.geometry or placed.geometry.in_microns:
        raise SlideError(
            "bad_regions",
            f"{whole.path.name} has no positions in pixels for --regions to choose from. Give the "
            "slide, alone or beside a feature file with positions.",
        )
    groups = _read(whole.regions_file, whole, placed.bounds_origin)
    regions = {}
    for name, shapes in groups.items():
        present = [shape for shape in shapes if not shape.is_missing]
        if name and present:
            regions[name] = Region.of(name, present)
    tiles = whole.tileset or (whole.features and whole.features.read())
    assert tiles and tiles.coords is not None
    return regions, tiles.coords, tiles_of(regions, tiles.coords, placed.geometry)


def warn_of_regions(
    slides: Sequence[SlideInput], pairs: Sequence[tuple[SlideInput, SlideInput]], notices: Notices
) -> None:
    """Name the `pairs` that share tiles, and the regions that only their slide keeps together."""
    names = [f"{one.slide_id} and {other.region_name}" for one, other in pairs]
    notices.about("overlapping_regions", names, "Regions that overlap both have the shared tiles")
    for one, other in pairs:
        assert one.region and other.region
        are_strangers = one.row.line and other.row.line and one.row.patient != other.row.patient
        if are_strangers and mostly_overlap(one.region.area, other.region.area):
            notices.fault(
                f"{one.slide_id} and {other.slide_id} are mostly the same tissue, but not the same "
                "patient. Correct the outlines, or give them one patient_id."
            )
    unknown = [s.row.whole for s in slides if s.row.whole and s.row.label and not s.row.patient_id]
    notices.about(
        "regions_without_patient",
        dict.fromkeys(unknown),
        "Slides whose regions have no patient_id are never divided by a split, but each region "
        "counts as a patient in the intervals",
        "Give each core or level its patient_id.",
    )
