"""`pgcidl extract`."""

import dataclasses
from pathlib import Path

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import FEATURE_SUFFIX, safe_name
from pgcidl.features.file import copy_feature_file, read_header
from pgcidl.workflows._arguments import (
    Count,
    Inputs,
    Mpp,
    PathLike,
    TileSide,
    TileUm,
    as_path,
    checked,
)
from pgcidl.workflows._cases import Case, failures, gather, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._result import Result
from pgcidl.workflows._runtime import Runtime, running_on
from pgcidl.workflows._source import Source, open_source
from pgcidl.workflows._torchrun import shared


@checked
@shared
def extract(
    inputs: Inputs,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    encoder: PathLike | None = None,
    tile_um: TileUm | None = None,
    tile_px: TileSide | None = None,
    slide_mpp: Mpp | None = None,
    device: str = "auto",
    workers: Count | None = None,
    cache: PathLike | None = None,
) -> Result:
    """Write `<slide_id>.h5` for each slide, keeping the files that `out` already has.

    The arguments are the options of `pgcidl extract`.
    """
    out, warnings = as_path(out), Warnings()
    cases = gather(inputs, labels, warnings, out=out)
    if cases[0].is_feature_file:
        raise PgcidlError("The input is already feature files. Give slides to extract.")
    with running_on(device, workers, cache) as runtime:
        source = open_source(cases, encoder, tile_um, tile_px, runtime)
        source.survey(cases, slide_mpp, runtime, warnings)
        pending = [case for case in usable(cases) if not _is_done(case, out, source, runtime)]
        if pending:
            out.mkdir(parents=True, exist_ok=True)
        files = feature_files(pending, source.extractor)
        for case in usable(pending):
            copy_feature_file(files[case.slide_id], _target(case, out), str(case.path.absolute()))
    if not usable(cases):
        raise PgcidlError(f"No slide could be extracted. {cases[0].error}")
    return Result(out=out, failed=failures(cases))


def _target(case: Case, out: Path) -> Path:
    return out / (safe_name(case.slide_id) + FEATURE_SUFFIX)


def _is_done(case: Case, out: Path, source: Source, runtime: Runtime) -> bool:
    """Whether these very features are there. Any other file in their place is an error."""
    target = _target(case, out)
    if not target.exists():
        return False
    refusal = PgcidlError(
        f"{target} exists, and is not from this slide with these settings. "
        "Choose another --out, or delete that file."
    )
    try:
        header = read_header(target)
    except SlideError as error:
        raise refusal from error
    wanted = dataclasses.replace(
        header,
        encoder=source.identity,
        tiling=source.tiling,
        slide_sha256=runtime.cache.content_hash(case.path),
    )
    if header != wanted or header.geometry.mpp != case.facts.mpp:
        raise refusal
    return True
