"""Opening each input once: choosing a slide's tiles, or reading a feature file."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pgcidl._console import Warnings, progress
from pgcidl._errors import SlideError, out_of_memory
from pgcidl._names import MAX_ID_BYTES, safe_name, some_of
from pgcidl._units import Tiling
from pgcidl.compute.memory import Memory
from pgcidl.dataset.cohort import Cohort, Facts, SlideInput
from pgcidl.features.bags import BagFile
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.scale import resolve_mpp
from pgcidl.slides.stream import stain_of
from pgcidl.slides.tiling import tile_folder, tile_slide

_BLURRY_ENLARGEMENT = 1.5
_SIZE_TOLERANCE = 0.1  # of a tile image on the glass


def examine(
    cohort: Cohort, tiling: Tiling, workers: int, warnings: Warnings, memory: Memory | None = None
) -> Cohort:
    """Give each input that is not examined yet its tiles or its features, or else an error.

    A command that will use the features gives its `memory`.
    """

    def examined(slide: SlideInput) -> SlideInput:
        try:
            _check_id(slide.slide_id)
            if slide.is_feature_file:
                return _with_features(slide, memory)
            if slide.is_tile_folder:
                tileset = tile_folder(slide.path, tiling)
                mpp = slide.row.mpp or slide.fallback_mpp
                side_px = tileset.side_px
                slide = replace(slide, facts=Facts("tiles", side_px, side_px, mpp, len(tileset)))
                _check_tile_size(slide.path, mpp and side_px * mpp, tiling.tile_um)
            else:
                with SlideReader(slide.path) as reader:
                    facts = Facts(reader.format, reader.width_px, reader.height_px)
                    slide = replace(slide, facts=facts)  # these stay if the next step fails
                    mpp = _mpp_of(reader, slide)
                    slide = replace(slide, facts=replace(facts, mpp=mpp))
                    tileset = tile_slide(reader, mpp, tiling, slide.mask)
            if tiling.stain:
                tileset = replace(tileset, stain=stain_of(tileset.tiles, tiling.stain))
            return replace(slide, tileset=tileset, facts=replace(slide.facts, tiles=len(tileset)))
        except SlideError as error:
            return slide.failed(error, shown=warnings.shown)
        except MemoryError:
            return slide.failed(out_of_memory(slide.path.name), shown=warnings.shown)

    pending = [slide for slide in cohort.usable if not (slide.tileset or slide.features)]
    done = []
    with progress("Checking slides", len(pending)) as advance, ThreadPoolExecutor(workers) as pool:
        for slide in pool.map(examined, pending):
            done.append(slide)
            advance(1)
    cohort = cohort.updated(done)
    _warn(cohort.usable, tiling, warnings)
    return cohort


def _check_id(slide_id: str) -> None:
    if len(os.fsencode(safe_name(slide_id))) > MAX_ID_BYTES:
        cause = f"The id {slide_id[:40]}… is too long to name a file."
        raise SlideError("long_id", f"{cause} Shorten it to {MAX_ID_BYTES} bytes.")


def _mpp_of(reader: SlideReader, slide: SlideInput) -> float:
    return resolve_mpp(reader.path.name, reader.stated_mpp, slide.row.mpp, slide.fallback_mpp)


def _check_tile_size(folder: Path, side_um: float | None, tile_um: float | None) -> None:
    if side_um and tile_um and not math.isclose(side_um, tile_um, rel_tol=_SIZE_TOLERANCE):
        raise SlideError(
            "bad_scale",
            f"The images in {folder.name} are {side_um:.4g} µm across, and the tiles must be "
            f"{tile_um:g} µm. Cut them again, or check their scale.",
        )


def _with_features(slide: SlideInput, memory: Memory | None) -> SlideInput:
    if slide.backdrop:
        bag = _placed_on(slide.backdrop, slide, memory)
    else:
        bag = BagFile.checked(slide.path, slide.row.mpp or slide.fallback_mpp, memory)
    facts = Facts(bag.tool, tiles=bag.header.tiles)
    geometry = bag.header.geometry
    if geometry and not geometry.in_microns:
        facts = replace(facts, width=geometry.width_px, height=geometry.height_px, mpp=geometry.mpp)
    return replace(slide, features=bag, facts=facts)


def _placed_on(backdrop: Path, slide: SlideInput, memory: Memory | None) -> BagFile:
    """Read a feature file with the scale and size of its slide, and check that the two fit."""
    with SlideReader(backdrop) as reader:
        try:
            mpp = _mpp_of(reader, slide)
        except SlideError as error:
            mpp = None
            no_scale = error  # which matters only if the positions are in µm
    bag = BagFile.checked(slide.path, mpp, memory)
    geometry = bag.header.geometry
    if geometry is None:
        return bag
    if geometry.in_microns:
        raise no_scale
    reach = 0 if bag.is_own else 2 * geometry.side_px  # tiles may overhang the edge
    beyond = geometry.width_px - reader.width_px, geometry.height_px - reader.height_px
    if max(beyond) > reach or bag.is_moved or (bag.is_own and any(beyond)):
        raise SlideError(
            "other_features",
            f"The tiles of {slide.path.name} span {geometry.width_px} × {geometry.height_px} px, "
            f"and {backdrop.name} has {reader.width_px} × {reader.height_px}. Check that they "
            "belong together, and the slide's scale.",
        )
    geometry = replace(geometry, width_px=reader.width_px, height_px=reader.height_px)
    header = replace(bag.header, geometry=geometry, bounds_origin=reader.bounds_origin)
    return replace(bag, header=replace(header, source=str(backdrop.absolute())))


def _warn(slides: Sequence[SlideInput], tiling: Tiling, warnings: Warnings) -> None:
    names = defaultdict(list)
    for slide in slides:
        for notice in _notices(slide, tiling):
            names[notice].append(slide.slide_id)
    for (what, remedy), slide_ids in names.items():
        warnings.about(slide_ids, what, remedy)
    sides = Counter(s.facts.width for s in slides if s.is_tile_folder and not s.facts.mpp)
    if len(sides) > 1:
        counts = some_of(f"{side} px ({count})" for side, count in sides.most_common())
        warnings.add(
            f"The folders' images differ in size: {counts}. All are taken to show the same area. "
            "To check that, give their scales in an mpp column."
        )
    if sides and tiling.tile_um:
        warnings.add(f"Tile images without a scale are taken to be {tiling.tile_um:g} µm across.")


def _notices(slide: SlideInput, tiling: Tiling) -> Iterator[tuple[str, str]]:
    """What the user should know about a usable input, and the remedy for each."""
    if slide.tileset:
        mpp = (tiling.tile_um or math.inf) / tiling.tile_px
        if (slide.facts.mpp or 0) > _BLURRY_ENLARGEMENT * mpp:
            what = f"Slides scanned much coarser than {mpp:.3g} µm/px give enlarged, blurred tiles"
            yield what, ""
        yield from slide.tileset.notices
    if slide.features and slide.features.is_moved:
        yield "Feature files with negative positions, which are moved to start at 0", ""
    tiles = slide.features.header if slide.features else slide.tileset
    if not (tiles and tiles.geometry):
        yield "Inputs without tile positions get a prediction but no map", ""
    elif tiles.geometry.in_microns:
        what = "Feature files whose positions stay in µm, because they state no scale"
        yield what, "For pixels, give the slides too, or --slide-mpp."
