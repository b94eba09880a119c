"""`pgcidl extract`."""

import contextlib
from pathlib import Path

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import FEATURE_SUFFIX, safe_name
from pgcidl._units import StainMethod
from pgcidl.features.file import copy_feature_file, read_header
from pgcidl.training.recipes import Precision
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
)
from pgcidl.workflows._cases import Case, are_features, failures, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._gathering import Given, gather
from pgcidl.workflows._result import Result
from pgcidl.workflows._runtime import Machine, Runtime, running_on
from pgcidl.workflows._shards import shard_of
from pgcidl.workflows._source import Source, open_source
from pgcidl.workflows._torchrun import shared


@checked
@shared
def extract(
    inputs: Inputs,
    out: PathLike,
    *,
    labels: Inputs | None = None,
    slide_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    tile_folders: bool = False,
    masks: PathLike | None = None,
    keep_ink: bool = False,
    stain: StainMethod | None = None,
    encoder: EncoderChoice | None = None,
    tile_um: TileUm | None = None,
    tile_px: TileSide | None = None,
    slide_mpp: Mpp | None = None,
    precision: Precision | None = None,
    device: str = "auto",
    workers: Count | None = None,
    cache: PathLike | None = None,
    ray: str | None = None,
    shard: str | None = None,
) -> Result:
    """Write `<slide_id>.h5` for each slide, keeping the files that `out` already has.

    The arguments are the options of `pgcidl extract`.
    """
    given, tiles = Given.among(locals()), TileOptions(tile_um, tile_px, keep_ink, stain)
    out, warnings, machine = as_path(out), Warnings(), Machine.among(locals())
    cases = gather(given, warnings, prefer_pixels=True)
    if are_features(cases):
        raise PgcidlError("The input is already feature files. Give slides to extract.")
    if not (cases := shard_of(cases, shard)):
        log.info(f"Part {shard} has no slide.")
        return Result(out=out)
    with running_on(machine, inputs) as runtime:
        source = open_source(cases, encoder, tiles, runtime, warnings)
        source.survey(cases, runtime, warnings)
        pending = [c for c in usable(cases) if not _is_done(c, out, source, runtime, warnings)]
        warnings.stop_on_faults()
        if pending:
            out.mkdir(parents=True, exist_ok=True)
        files = feature_files(pending, source.extractor, runtime)
        for case in usable(pending):
            copy_feature_file(
                files[case.slide_id].path, _target(case, out), str(case.path.absolute())
            )
    if not usable(cases):
        raise PgcidlError(f"No slide could be extracted. {cases[0].error}")
    return Result(out=out, failed=failures(cases))


def _target(case: Case, out: Path) -> Path:
    return out / (safe_name(case.slide_id) + FEATURE_SUFFIX)


def _is_done(case: Case, out: Path, source: Source, runtime: Runtime, warnings: Warnings) -> bool:
    """Whether these very features are there. Any other file in their place is a fault."""
    target = _target(case, out)
    if not target.exists() or not case.tiled:
        return False
    wanted = (
        source.identity,
        source.tiling,
        runtime.cache.content_hash(case.path),
        case.tiled.sha256,
    )
    with contextlib.suppress(SlideError):
        header = read_header(target)
        found = header.encoder, header.tiling, header.slide_sha256, header.tiles_sha256
        if found == wanted and runtime.precision in ("auto", header.precision):
            return True
    warnings.fault(
        f"{target} exists, and is not from this slide with these settings. "
        "Choose another --out, or delete that file."
    )
    return False
