"""`pgcidl inspect`."""

import dataclasses
from typing import Any

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError
from pgcidl.cohort.splits import check_assignments
from pgcidl.evaluation.predictions import OK
from pgcidl.workflows._arguments import (
    Count,
    Inputs,
    Mpp,
    PathLike,
    TileSide,
    TileUm,
    checked,
    tiling_from,
    worker_count,
)
from pgcidl.workflows._cases import Case, failures, gather, survey
from pgcidl.workflows._encoder_choice import choose_encoder
from pgcidl.workflows._study import DEFAULT_FOLDS, participants, plan_study


@checked
def inspect(
    inputs: Inputs,
    labels: PathLike | None = None,
    *,
    encoder: PathLike | None = None,
    tile_um: TileUm | None = None,
    tile_px: TileSide | None = None,
    slide_mpp: Mpp | None = None,
    workers: Count | None = None,
) -> dict[str, Any]:
    """Say what would be used, as `pgcidl inspect --json` does. Needs no weights, writes nothing."""
    warnings = Warnings(shown=False)
    tiling = tiling_from(choose_encoder(encoder).tiling, tile_um, tile_px)
    cases = gather(inputs, labels, warnings)
    check_assignments([case.row for case in cases if case.row.label or case.row.split == "test"])
    if not cases[0].is_feature_file:
        log.info(f"Tiles of {tiling}.")
    survey(cases, tiling, slide_mpp, worker_count(workers), warnings)
    if len({(case.header.encoder, case.header.tiling) for case in cases if case.header}) > 1:
        warnings.add("The feature files differ in encoder or tiling. Extract them all alike.")
    if labels:
        try:
            plan_study(participants(cases, None, warnings), None, None, DEFAULT_FOLDS, 0, warnings)
        except PgcidlError as error:
            warnings.add(f"Training with the default settings would stop: {error}")
    return {
        "slides": [_describe(case) for case in cases],
        "problems": [*failures(cases).values(), *warnings],
    }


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
