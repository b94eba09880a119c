"""Checking every input before any long work: choosing its tiles, or reading its features."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pgcidl._console import Warnings, progress
from pgcidl._errors import SlideError
from pgcidl._names import some_of
from pgcidl._units import Microns, Tiling
from pgcidl.features.bags import BagFile
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.scale import resolve_mpp
from pgcidl.slides.stream import stain_of
from pgcidl.slides.tile_folder import TileFolder
from pgcidl.slides.tiling import tile_folder, tile_slide
from pgcidl.workflows._cases import Case, Facts, usable

_BLURRY_ENLARGEMENT = 1.5
_SIZE_TOLERANCE = 0.1  # of a tile image on the glass


def survey(cases: Sequence[Case], tiling: Tiling, workers: int, warnings: Warnings) -> None:
    def examine(case: Case) -> None:
        with case.keeping_failure(shown=warnings.shown):
            if case.is_feature_file:
                _examine_features(case)
            elif case.is_tile_folder:
                _examine_tile_folder(case, tiling)
            else:
                _examine_slide(case, tiling)
            if case.tiled and tiling.stain:
                stain = stain_of(case.tiled.tiles, tiling.stain)
                case.tiled = dataclasses.replace(case.tiled, stain=stain)

    pending = [case for case in usable(cases) if not (case.tiled or case.bag)]
    with progress("Checking slides", len(pending)) as advance, ThreadPoolExecutor(workers) as pool:
        for _ in pool.map(examine, pending):
            advance(1)
    _warn_of_slides(usable(cases), tiling, warnings)
    _warn_of_tile_folders(usable(cases), tiling, warnings)


def tiling_of_folders(cases: Sequence[Case], tiling: Tiling, tile_um: float | None) -> Tiling:
    """Tile images have the size that the user gives or their scale implies, or else none."""
    if tile_um or not cases[0].is_tile_folder:
        return tiling
    for case in cases:
        if mpp := case.row.mpp or case.fallback_mpp:
            try:
                side_um = Microns(round(TileFolder(case.path).side_px() * mpp, 6))
            except SlideError:  # the survey reports it
                continue
            return dataclasses.replace(tiling, tile_um=side_um)
    return dataclasses.replace(tiling, tile_um=None)


def warn_of_damage(cases: Sequence[Case], warnings: Warnings) -> None:
    if damaged := [f"{c.slide_id} ({c.damaged_tiles})" for c in usable(cases) if c.damaged_tiles]:
        warnings.add(f"Damaged tiles are skipped in {some_of(damaged)}.")


def _examine_slide(case: Case, tiling: Tiling) -> None:
    with SlideReader(case.path) as reader:
        case.facts = facts = Facts(reader.format, reader.width_px, reader.height_px)
        facts.mpp = resolve_mpp(case.path.name, reader.stated_mpp, case.row.mpp, case.fallback_mpp)
        case.tiled = tile_slide(reader, facts.mpp, tiling, case.mask)
    facts.tiles, case.damaged_tiles = len(case.tiled), case.tiled.damaged


def _examine_tile_folder(case: Case, tiling: Tiling) -> None:
    tiled, mpp = tile_folder(case.path, tiling), case.row.mpp or case.fallback_mpp
    case.facts = Facts("tiles", tiled.side_px, tiled.side_px, mpp, len(tiled))
    wanted = tiling.tile_um
    if mpp and wanted and not math.isclose(tiled.side_px * mpp, wanted, rel_tol=_SIZE_TOLERANCE):
        raise SlideError(
            "bad_scale",
            f"The images in {case.path.name} are {tiled.side_px * mpp:.4g} µm across, and the "
            f"tiles must be {wanted:g} µm. Cut them again, or check their scale.",
        )
    case.tiled = tiled


def _examine_features(case: Case) -> None:
    if case.slide:
        bag = _over_its_slide(case, case.slide)
    else:
        bag = BagFile.checked(case.path, case.row.mpp or case.fallback_mpp)
    case.facts = Facts(bag.tool, tiles=bag.header.tiles)
    if (geometry := bag.header.geometry) and not geometry.in_microns:
        case.facts = Facts(
            bag.tool, geometry.width_px, geometry.height_px, geometry.mpp, bag.header.tiles
        )
    case.bag, case.damaged_tiles = bag, bag.header.damaged_tiles


def _over_its_slide(case: Case, slide: Path) -> BagFile:
    with SlideReader(slide) as reader:
        try:
            mpp = resolve_mpp(slide.name, reader.stated_mpp, case.row.mpp, case.fallback_mpp)
        except SlideError as error:
            mpp, no_scale = None, error
    bag = BagFile.checked(case.path, mpp)
    if (geometry := bag.header.geometry) is None:
        return bag
    if geometry.in_microns:
        raise no_scale
    reach = 0 if bag.is_own else 2 * geometry.side_px  # tiles may overhang the edge
    beyond = geometry.width_px - reader.width_px, geometry.height_px - reader.height_px
    if max(beyond) > reach or (bag.is_own and any(beyond)):
        raise SlideError(
            "other_features",
            f"The tiles of {case.path.name} span {geometry.width_px} × {geometry.height_px} px, "
            f"and {slide.name} has {reader.width_px} × {reader.height_px}. Check that they "
            "belong together, and the slide's scale.",
        )
    header = dataclasses.replace(
        bag.header,
        geometry=dataclasses.replace(
            geometry, width_px=reader.width_px, height_px=reader.height_px
        ),
        source=str(slide.absolute()),
        bounds_origin=reader.bounds_origin,
    )
    return dataclasses.replace(bag, header=header)


def _warn_of_slides(cases: Sequence[Case], tiling: Tiling, warnings: Warnings) -> None:
    def warn(what: str, remedy: str, applies: Callable[[Case], object]) -> None:
        if names := [case.slide_id for case in cases if applies(case)]:
            warnings.add(f"{what} ({len(names)}): {some_of(names)}. {remedy}".strip())

    if tiling.tile_um:
        mpp = tiling.tile_um / tiling.tile_px
        warn(
            f"Slides scanned much coarser than {mpp:.3g} µm/px give enlarged, blurred tiles",
            "",
            lambda case: case.tiled and (case.facts.mpp or 0) > _BLURRY_ENLARGEMENT * mpp,
        )
    notices = {case.slide_id: case.tiled.notices for case in cases if case.tiled}
    for notice in dict.fromkeys(notice for found in notices.values() for notice in found):
        names = [slide_id for slide_id, found in notices.items() if notice in found]
        warnings.add(f"{notice[0]} ({len(names)}): {some_of(names)}. {notice[1]}".strip())
    warn(
        "Inputs without tile positions get a prediction but no map",
        "",
        lambda c: c.is_tile_folder or (c.bag and not c.bag.header.geometry),
    )
    warn(
        "Feature files whose positions stay in µm, because they state no scale",
        "For pixels, give the slides too, or --slide-mpp.",
        lambda c: c.bag and c.bag.header.geometry and c.bag.header.geometry.in_microns,
    )


def _warn_of_tile_folders(cases: Sequence[Case], tiling: Tiling, warnings: Warnings) -> None:
    sides = Counter(c.facts.width for c in cases if c.is_tile_folder and not c.facts.mpp)
    if len(sides) > 1:
        counts = some_of(f"{side} px ({count})" for side, count in sides.most_common())
        warnings.add(
            f"The folders' images differ in size: {counts}. All are taken to show the same area. "
            "To check that, give their scales in an mpp column."
        )
    if sides and tiling.tile_um:
        warnings.add(f"Tile images without a scale are taken to be {tiling.tile_um:g} µm across.")
