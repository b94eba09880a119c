"""`pgcidl inspect`."""

import dataclasses
from typing import Any

from PIL import Image

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import some_of
from pgcidl.dataset.splits import check_assignments
from pgcidl.evaluation.predictions import OK
from pgcidl.reporting.contact_sheet import (
    PANEL_PX,
    Panel,
    contact_sheet_paths,
    write_contact_sheets,
)
from pgcidl.slides.reader import SlideReader
from pgcidl.workflows._arguments import (
    Count,
    EncoderChoice,
    Inputs,
    Mpp,
    PathLike,
    TileOptions,
    TileSide,
    TileUm,
    as_path,
    checked,
    worker_count,
)
from pgcidl.workflows._cases import Case, are_features, failures
from pgcidl.workflows._encoder_choice import choose_encoder
from pgcidl.workflows._gathering import Given, gather
from pgcidl.workflows._kinds import commonest_kind, refuse_other_kinds
from pgcidl.workflows._study import Design, participants
from pgcidl.workflows._survey import survey, tiling_of_folders, warn_of_damage


@checked
def inspect(
    inputs: Inputs,
    labels: Inputs | None = None,
    *,
    preview: PathLike | None = None,
    slide_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    tile_folders: bool = False,
    masks: PathLike | None = None,
    keep_ink: bool = False,
    encoder: EncoderChoice | None = None,
    tile_um: TileUm | None = None,
    tile_px: TileSide | None = None,
    slide_mpp: Mpp | None = None,
    workers: Count | None = None,
) -> dict[str, Any]:
    """Say what would be used, as `pgcidl inspect --json` does. Needs no weights.

    It writes nothing but the contact sheet of tissue that `preview` asks for.
    """
    given, warnings = Given.among(locals()), Warnings(shown=False)
    tiling = TileOptions(tile_um, tile_px, keep_ink).over(choose_encoder(encoder).tiling)
    cases = gather(given, warnings)
    tiling = tiling_of_folders(cases, tiling, tile_um)
    pages = contact_sheet_paths(as_path(preview), len(cases)) if preview else []
    with warnings.noting_fault():
        check_assignments([c.row for c in cases if c.row.label or c.row.split == "test"])
    if not are_features(cases):
        log.info(f"Tiles of {tiling}.")
    survey(cases, tiling, worker_count(workers), warnings)
    if kind := commonest_kind(cases):
        log.info(f"Features of {kind}.")
        refuse_other_kinds(cases, kind, warnings)
    warn_of_damage(cases, warnings)
    if any(case.row.label for case in cases) and not warnings.faults:
        try:
            Design().plan(participants(cases, None, warnings), warnings)
        except PgcidlError as error:
            warnings.add(f"Training with the default settings would stop: {error}")
    if pages:
        write_contact_sheets(pages, len(cases), map(_panel, cases))
        log.info(f"The tiles are drawn in {some_of(map(str, pages), 3)}.")
    return {
        "slides": [_describe(case) for case in cases],
        "problems": [*warnings.faults, *failures(cases).values(), *warnings],
        "usable": not warnings.faults,
    }


def _panel(case: Case) -> Panel:
    caption = case.error.status if case.error else f"{case.facts.tiles:,} tiles"
    slide = case.slide if case.is_feature_file else None if case.is_tile_folder else case.path
    if slide is None:
        return Panel(case.slide_id, caption)
    try:
        with SlideReader(slide) as reader:
            image = Image.fromarray(reader.thumbnail(PANEL_PX))
    except SlideError:
        return Panel(case.slide_id, caption)
    if case.tiled:
        return Panel(case.slide_id, caption, image, case.tiled.geometry, case.tiled.coords)
    if case.bag:
        return Panel(
            case.slide_id, caption, image, case.bag.header.geometry, case.bag.read().coords
        )
    return Panel(case.slide_id, caption, image)


def _describe(case: Case) -> dict[str, Any]:
    return {
        "slide_id": case.slide_id,
        "path": str(case.path),
        "status": case.error.status if case.error else OK,
        **dataclasses.asdict(case.facts),
        "label": case.row.label or None,
        "patient_id": case.row.patient_id or None,
        "split": case.row.split or None,
    }
