"""Checking a cohort against its feature space before any long work, and then encoding it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from pgcidl._console import Warnings, log, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import some_of
from pgcidl._units import NEWEST_FILTERS, OTHER_TOOLS_TILING, Microns, Tiling
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.dataset.examine import examine
from pgcidl.features.bags import BagFile
from pgcidl.features.foreign import UNNAMED
from pgcidl.features.space import FeatureSpace, choose_encoder, choose_tiling
from pgcidl.settings import EncoderChoice, TileSettings
from pgcidl.slides.tile_folder import TileFolder

if TYPE_CHECKING:  # they import PyTorch, which `inspect` must not wait for
    from pgcidl.compute.runtime import Runtime
    from pgcidl.features.extractor import Extractor


def choose_space(
    cohort: Cohort,
    encoder: EncoderChoice | None,
    settings: TileSettings,
    runtime: Runtime,
    warnings: Warnings,
) -> tuple[Cohort, FeatureSpace]:
    """The wanted space for slides. Feature files are read, and give the space that most have."""
    if not cohort.are_features:
        if (spec := choose_encoder(encoder)).licence:
            log.info(f"The weights of {spec.name} have their own licence: {spec.licence}.")
        if spec.scale_note and not (settings.tile_um or cohort.slides[0].is_tile_folder):
            log.warning(spec.scale_note)
        return cohort, FeatureSpace.load(spec, tiling_for(cohort, spec.tiling, settings), runtime)
    cohort = examine(cohort, OTHER_TOOLS_TILING, runtime.workers, warnings, runtime.memory)
    if not (space := FeatureSpace.commonest(file.header for file in cohort.features.values())):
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


def check(cohort: Cohort, space: FeatureSpace, runtime: Runtime, warnings: Warnings) -> Cohort:
    """Examine the inputs. Feature files from other weights, tiles or slides fail."""
    log.info(f"Features of {space}; computing on {runtime}.")
    cohort = examine(cohort, space.tiling, runtime.workers, warnings, runtime.memory)
    cohort = check_space(cohort, space, warnings)
    if runtime.cluster:  # this reads every byte, and the cache remembers the result
        paths = [slide.path for slide in cohort.usable]
        with progress("Fingerprinting slides", len(paths)) as advance:
            list(runtime.each(lambda on, path, _: on.cache.content_hash(path), paths, advance))

    def is_stale(slide: SlideInput) -> SlideError | None:
        made_from, backdrop = slide.features and slide.features.header.slide_sha256, slide.backdrop
        if not (backdrop and made_from) or made_from == runtime.cache.content_hash(backdrop):
            return None
        cause = f"{backdrop.name} has changed since {slide.path.name} was made from it."
        return SlideError("other_features", f"{cause} Extract it again.")

    return cohort.failing(is_stale)


def check_space(cohort: Cohort, wanted: FeatureSpace, warnings: Warnings) -> Cohort:
    """Fail feature files of another space. Of an unnamed encoder, only the width is checked."""
    unchecked = []

    def differs(slide: SlideInput) -> SlideError | None:
        if not slide.features:
            return None
        found = FeatureSpace(slide.features.header.encoder, slide.features.header.tiling)
        alike = found.tiling == wanted.tiling and found.identity.width == wanted.identity.width
        if alike and UNNAMED in (found.identity.name, wanted.identity.name):
            unchecked.append(slide.slide_id)
        elif found != wanted:
            cause = f"{slide.path.name} has features of {found}, but this model takes {wanted}."
            return SlideError("other_features", f"{cause} Extract it again with those settings.")
        return None

    cohort = cohort.failing(differs, shown=warnings.shown)
    if len(precisions := {file.header.precision for file in cohort.features.values()}) > 1:
        warnings.add(
            f"The feature files were made in {' and '.join(sorted(precisions))}. They differ "
            "little; to have them all alike, extract them with one --precision."
        )
    if unchecked:
        warnings.add(
            f"For {len(unchecked)} feature files the encoder and tile size cannot be checked, "
            f"because they or the model's own do not state them: {some_of(unchecked, 3)}. "
            "Make sure that all were extracted alike."
        )
    return cohort


def too_large(bag: Sequence[SlideInput], model: str, limit: int) -> SlideError | None:
    """The error for a bag that has more tiles than the model takes."""
    if (tiles := sum(slide.facts.tiles for slide in bag)) <= limit:
        return None
    name = bag[0].path.name if len(bag) == 1 else f"The patient {bag[0].row.patient_id}"
    cause = f"{name} has {tiles:,} tiles, and {model} takes {limit:,}."
    return SlideError("too_large", f"{cause} Use a larger --tile-um, or another model.")


def encode(cohort: Cohort, extractor: Extractor | None, runtime: Runtime) -> Cohort:
    """Give each usable slide this extractor's features, from the cache where it has them."""
    if extractor is None or cohort.are_features:
        return cohort
    encoded, tilesets = [], [slide.tileset for slide in cohort.usable if slide.tileset]
    with closing(extractor.files(tilesets, runtime)) as files:
        for slide, file in zip(cohort.usable, files, strict=True):
            if isinstance(file, SlideError):
                encoded.append(slide.failed(file))
                continue
            encoded.append(slide := replace(slide, features=BagFile.own(file)))
            if slide.damaged_tiles:
                log.warning(f"{slide.path.name}: {slide.message}")
    return cohort.updated(encoded)


def warn_of_damage(cohort: Cohort, warnings: Warnings) -> None:
    if damaged := [f"{s.slide_id} ({s.damaged_tiles})" for s in cohort.usable if s.damaged_tiles]:
        warnings.add(f"Damaged tiles are skipped in {some_of(damaged)}.")
