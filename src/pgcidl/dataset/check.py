"""Opening each input once, and checking it against the wanted features, before any long work."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError, SlideError, out_of_memory
from pgcidl._names import MAX_ID_BYTES, safe_name, some_of
from pgcidl._notices import Notice, Notices
from pgcidl._units import NEWEST_FILTERS, OTHER_TOOLS_TILING, Microns, Tiling
from pgcidl.compute.cache import states_of, unchanged
from pgcidl.compute.memory import Memory
from pgcidl.dataset.cohort import Cohort, Facts, SlideInput
from pgcidl.dataset.embeddings import refuse_mixed, with_embeddings
from pgcidl.dataset.regions import divided, warn_of_regions
from pgcidl.encoders.spec import EMBEDDINGS
from pgcidl.features.bags import BagFile, rows_at
from pgcidl.features.foreign import UNNAMED
from pgcidl.features.space import FeatureSpace, choose_encoder, choose_tiling
from pgcidl.models.training_set import BagSummary
from pgcidl.outlines.regions import shares_tissue
from pgcidl.settings import EncoderChoice, TileSettings
from pgcidl.slides.reader import SlideReader, resolve_mpp
from pgcidl.slides.stream import TileFolder, stain_of
from pgcidl.slides.tiling import tile_folder, tile_slide

_BLURRY_ENLARGEMENT = 1.5
_SIZE_TOLERANCE = 0.1  # of a tile image on the glass


def examine(
    cohort: Cohort,
    tiling: Tiling,
    workers: int,
    notices: Notices,
    memory: Memory | None = None,
    wants_embeddings: bool | None = None,
) -> Cohort:
    """Give each input that is not examined yet its tiles or its features, or else an error.

    A command that will use the features gives its `memory`.
    """

    def examined(slide: SlideInput) -> SlideInput:
        try:
            if slide.is_feature_file:
                return _with_features(slide, memory)
            states = states_of(slide.path, slide.mask)
            with unchanged(states):
                if slide.is_tile_folder:
                    tileset = tile_folder(slide.path, tiling)
                    mpp = slide.row.mpp or slide.fallback_mpp
                    side_px = tileset.side_px
                    facts = Facts("tiles", side_px, side_px, mpp, len(tileset))
                    slide = replace(slide, facts=facts)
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
            tileset = replace(tileset, states=states)
            return replace(slide, tileset=tileset, facts=replace(slide.facts, tiles=len(tileset)))
        except SlideError as error:
            return slide.failed(error, shown=notices.shown)
        except MemoryError:
            return slide.failed(out_of_memory(slide.path.name), shown=notices.shown)

    cohort = cohort.failing(_too_long, shown=notices.shown)
    pending = [slide for slide in cohort.usable if not (slide.tileset or slide.features)]
    by_path = defaultdict(list)  # a slide is opened once for all its regions
    for slide in pending:
        by_path[slide.path].append(slide)
    done = []
    overlapping = []
    with progress("Checking slides", len(by_path)) as advance, ThreadPoolExecutor(workers) as pool:
        for slide in pool.map(examined, (first for first, *_ in by_path.values())):
            parts = [slide]
            if slide.region_name:
                parts, pairs = divided(slide, by_path[slide.path], notices.shown)
                overlapping += pairs
            done += parts
            advance(1)
    cohort = with_embeddings(cohort.updated(done), wants_embeddings, notices)
    _warn(cohort.usable, tiling, notices)
    warn_of_regions(done, overlapping, notices)
    return cohort


def _too_long(slide: SlideInput) -> SlideError | None:
    if len(os.fsencode(safe_name(slide.slide_id))) <= MAX_ID_BYTES:
        return None
    cause = f"The id {slide.slide_id[:40]}… is too long to name a file."
    return SlideError("long_id", f"{cause} Shorten it to {MAX_ID_BYTES} bytes.")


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
    if region := bag.header.region:  # it is from `extract --regions`
        whole = slide.slide_id.removesuffix(f"/{region.name}")
        if whole == slide.slide_id:  # the file was renamed
            whole = Path(bag.header.source).name
        slide = replace(slide, row=replace(slide.row, whole=whole))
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
    header = replace(header, source=str(backdrop.absolute()))
    right, bottom = bag.last_corner
    has_tiles_outside = right >= reader.width_px or bottom >= reader.height_px
    return replace(bag, header=header, has_tiles_outside=has_tiles_outside)


def _warn(slides: Sequence[SlideInput], tiling: Tiling, notices: Notices) -> None:
    names = defaultdict(list)
    for slide in slides:
        for notice in _notices(slide, tiling):
            names[notice].append(slide.slide_id)
    for notice, slide_ids in names.items():
        notices.add(replace(notice, slides=tuple(slide_ids)))
    sides = Counter(s.facts.width for s in slides if s.is_tile_folder and not s.facts.mpp)
    if len(sides) > 1:
        counts = some_of(f"{side} px ({count})" for side, count in sides.most_common())
        notices.note(
            "mixed_tile_sizes",
            f"The folders' images differ in size: {counts}. All are taken to show the same area. "
            "To check that, give their scales in an mpp column.",
        )
    if sides and tiling.tile_um:
        notices.note(
            "unscaled_tiles",
            f"Tile images without a scale are taken to be {tiling.tile_um:g} µm across.",
        )


def _notices(slide: SlideInput, tiling: Tiling) -> Iterator[Notice]:
    """What the user should know about a usable input."""
    if slide.tileset:
        mpp = (tiling.tile_um or math.inf) / tiling.tile_px
        if (slide.facts.mpp or 0) > _BLURRY_ENLARGEMENT * mpp:
            what = f"Slides scanned much coarser than {mpp:.3g} µm/px give enlarged, blurred tiles"
            yield Notice("coarse_scan", what)
        yield from slide.tileset.notices
    if slide.features and slide.features.is_moved:
        yield Notice(
            "moved_positions",
            "Feature files with negative positions, which are moved to start at 0",
        )
    if slide.features and slide.features.has_tiles_outside:
        yield Notice(
            "tiles_outside",
            "Feature files with tiles that lie outside their slide",
            "Check that each belongs to its slide, has x before y, and has the right scale.",
        )
    if slide.features and slide.features.header.encoder.is_embedding:
        return
    tiles = slide.features.header if slide.features else slide.tileset
    if not (tiles and tiles.geometry):
        yield Notice("no_map", "Inputs without tile positions get a prediction but no map")
    elif tiles.geometry.in_microns:
        what = "Feature files whose positions stay in µm, because they state no scale"
        yield Notice(
            "positions_in_microns", what, "For pixels, give the slides too, or --slide-mpp."
        )


if TYPE_CHECKING:  # they import PyTorch, which `inspect` must not wait for
    from pgcidl.compute.runtime import Runtime
    from pgcidl.features.extractor import Extractor


def choose_space(
    cohort: Cohort,
    encoder: EncoderChoice | None,
    settings: TileSettings,
    runtime: Runtime,
    notices: Notices,
) -> tuple[Cohort, FeatureSpace]:
    """The wanted space for slides. Feature files are read, and give the space that most have."""
    if not cohort.are_features:
        spec = choose_encoder(encoder)
        if spec.licence:
            log.info(f"The weights of {spec.name} have their own licence: {spec.licence}.")
        if spec.scale_note and not (settings.tile_um or cohort.slides[0].is_tile_folder):
            log.warning(spec.scale_note)
        return cohort, FeatureSpace.load(spec, tiling_for(cohort, spec.tiling, settings), runtime)
    cohort = examine(cohort, OTHER_TOOLS_TILING, runtime.workers, notices, runtime.memory)
    refuse_mixed(cohort)
    space = FeatureSpace.commonest(file.header for file in cohort.features.values())
    if not space:
        raise PgcidlError(f"No feature file can be used. {cohort.slides[0].error}")
    if settings.fine:
        check_stored_cells(cohort)
    return cohort, space.confirmed(encoder, settings, runtime)


def check_stored_cells(cohort: Cohort) -> None:
    """Refuse feature files that cannot give a fine map."""
    lacking = [file.path.name for file in cohort.features.values() if not file.header.cells]
    if lacking:
        raise PgcidlError(
            f"--fine needs the cells within each tile, and {len(lacking)} of the feature files "
            f"have none: {some_of(lacking, 3)}. Make them again in a new folder with "
            "`pgcidl extract --fine`, give the slides alone, or leave out --fine."
        )


def tiling_for(cohort: Cohort, default: Tiling, settings: TileSettings) -> Tiling:
    """The wanted tiling. Tile images have the size that is given or their scale implies, if any."""
    # A stored encoder's default may name older filters.
    tiling = replace(choose_tiling(default, settings), filters=NEWEST_FILTERS)
    if settings.tile_um or not cohort.slides[0].is_tile_folder:
        return tiling
    for slide in cohort.slides:
        if mpp := slide.row.mpp or slide.fallback_mpp:
            with suppress(SlideError):  # `examine` reports it
                side_um = Microns(round(TileFolder(slide.path).side_px() * mpp, 6))
                return replace(tiling, tile_um=side_um)
    return replace(tiling, tile_um=None)


def check(cohort: Cohort, space: FeatureSpace, runtime: Runtime, notices: Notices) -> Cohort:
    """Examine the inputs. Feature files from other weights, tiles or slides fail."""
    is_embedding = space.identity.is_embedding
    log.info(f"{space.announced}; computing on {runtime}.")
    cohort = examine(cohort, space.tiling, runtime.workers, notices, runtime.memory, is_embedding)
    cohort = check_space(cohort, space, notices)
    runtime.hash_ahead(list(dict.fromkeys(slide.path for slide in cohort.usable)))

    def is_stale(slide: SlideInput) -> SlideError | None:
        made_from = slide.features and slide.features.header.slide_sha256
        backdrop = slide.backdrop
        if not (backdrop and made_from) or made_from == runtime.cache.content_hash(backdrop):
            return None
        cause = f"{backdrop.name} has changed since {slide.path.name} was made from it."
        return SlideError("other_features", f"{cause} Extract it again.")

    return cohort.failing(is_stale)


def check_space(cohort: Cohort, wanted: FeatureSpace, notices: Notices) -> Cohort:
    """Fail feature files of another space. Of an unnamed encoder, only the width is checked."""
    unchecked = []

    def differs(slide: SlideInput) -> SlideError | None:
        if not slide.features:
            return None
        found = FeatureSpace(slide.features.header.encoder, slide.features.header.tiling)
        alike = found.tiling == wanted.tiling and found.identity.width == wanted.identity.width
        names = [space.identity.name.removeprefix(EMBEDDINGS) for space in (found, wanted)]
        if found.identity.is_embedding != wanted.identity.is_embedding:
            cause = f"{slide.path.name} has {found.kind}, but this model takes {wanted.kind}."
            return SlideError("other_features", f"{cause} Give files of {wanted}.")
        if alike and UNNAMED in names:
            unchecked.append(slide.slide_id)
        elif found != wanted:
            cause = f"{slide.path.name} has features of {found}, but this model takes {wanted}."
            return SlideError("other_features", f"{cause} Extract it again with those settings.")
        return None

    cohort = cohort.failing(differs, shown=notices.shown)
    precisions = {file.header.precision for file in cohort.features.values()}
    if len(precisions) > 1:
        notices.note(
            "mixed_precisions",
            f"The feature files were made in {' and '.join(sorted(precisions))}. They differ "
            "little; to have them all alike, extract them with one --precision.",
        )
    if unchecked:
        notices.note(
            "unchecked_features",
            f"For {len(unchecked)} feature files the encoder and tile size cannot be checked, "
            f"because they or the model's own do not state them: {some_of(unchecked, 3)}. "
            "Make sure that all were extracted alike.",
        )
    return cohort


def too_large(bag: Sequence[SlideInput], model: str, limit: int) -> SlideError | None:
    """The error for a bag that has more tiles than the model takes."""
    tiles = sum(slide.facts.tiles for slide in bag)
    if tiles <= limit:
        return None
    name = bag[0].path.name if len(bag) == 1 else f"The patient {bag[0].row.patient_id}"
    cause = f"{name} has {tiles:,} tiles, and {model} takes {limit:,}."
    return SlideError("too_large", f"{cause} Use a larger --tile-um, or another model.")


def encode(cohort: Cohort, extractor: Extractor | None, runtime: Runtime) -> Cohort:
    """Give each usable slide this extractor's features, from the cache where it has them."""
    if extractor is None or cohort.are_features:
        return cohort
    # Whole slides are encoded, so that the cache serves any regions of them.
    wholes = {s.path: s.tileset.whole or s.tileset for s in cohort.usable if s.tileset}
    files = dict(zip(wholes, extractor.files([*wholes.values()], runtime), strict=True))
    return cohort.updated(_encoded(slide, files[slide.path], extractor) for slide in cohort.usable)


def _encoded(slide: SlideInput, file: BagFile | SlideError, extractor: Extractor) -> SlideInput:
    """The input with its slide's features, or with its region's part of them."""
    if isinstance(file, SlideError):
        return replace(slide, error=file)
    if not (slide.tileset and slide.region):
        return replace(slide, features=file)
    coords = file.read_coords()
    rows = rows_at(coords, slide.tileset.coords)
    if not len(rows):
        cause = f"All tiles of {slide.slide_id} are damaged."
        return slide.failed(SlideError("corrupt", f"{cause} Copy or scan the slide again."))
    part = file.part(slide.region, rows, coords)
    header = replace(
        part.header,
        damaged_tiles=slide.tileset.damaged + len(slide.tileset) - len(rows),
        encoder_saw_slide=shares_tissue(part.fingerprint, extractor.encoder.spec.trained_on),
    )
    return replace(slide, features=replace(part, header=header))


def warn_of_damage(cohort: Cohort, notices: Notices) -> None:
    if damaged := [f"{s.slide_id} ({s.damaged_tiles})" for s in cohort.usable if s.damaged_tiles]:
        notices.note("damaged_tiles", f"Damaged tiles are skipped in {some_of(damaged)}.")


def read_summaries(cohort: Cohort, memory: Memory) -> dict[str, BagSummary]:
    """The summary of each slide that has features."""
    files = cohort.features
    summaries = {}
    with progress("Reading features", len(files)) as advance:
        for slide_id, file in files.items():
            summaries[slide_id] = file.statistics(memory).summary
            advance(1)
    return summaries
