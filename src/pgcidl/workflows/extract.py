"""`pgcidl extract`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pgcidl._console import log
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import FEATURE_SUFFIX, safe_name
from pgcidl._notices import Notices
from pgcidl._options import as_path, as_paths, command
from pgcidl.compute.runtime import Runtime, on_first_rank, running_on
from pgcidl.dataset.check import check, choose_space, encode
from pgcidl.dataset.cohort import SlideInput
from pgcidl.dataset.discover import discover
from pgcidl.dataset.select import shard_of
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.features.bags import BagFile
from pgcidl.features.space import FeatureSpace
from pgcidl.settings import ExtractSettings, OutcomeSettings
from pgcidl.workflows.results import Result


@command(ExtractSettings)
@on_first_rank
def extract(settings: ExtractSettings) -> Result:
    """Write a feature file `<slide_id>.h5` for each slide, keeping those that `out` already has.

    With `regions`, each region gets a file, such as `array%2FA-1.h5` for `array/A-1`.

    Returns
    -------
    Result
        With `out`, and in `failed` a message for each slide that failed.

    Examples
    --------
    >>> result = pgcidl.extract("new-slides/new.tiff", "features")
    >>> [path.name for path in result.out.iterdir()]
    ['new.h5']
    """
    out = as_path(settings.out)
    notices = Notices()
    spec = ColumnSpec.of(settings.table, OutcomeSettings())
    cohort = discover(settings, spec, notices, prefer_pixels=True)
    if cohort.are_features:
        raise PgcidlError("The input is already feature files. Give slides to extract.")
    cohort = shard_of(cohort, settings.shard)
    if not cohort.slides:
        return Result(out=out)
    with running_on(settings.compute, as_paths(settings.inputs)) as runtime:
        cohort, space = choose_space(cohort, settings.encoder, settings.tiles, runtime, notices)
        cohort = check(cohort, space, runtime, notices)
        if settings.tiles.fine and cohort.usable and not _stores_cells(cohort.usable[0], space):
            log.warning(
                "The files will give maps of whole tiles only. Fine maps need slides, and an "
                "encoder that pools a grid of tokens."
            )
        pending = [
            s.slide_id for s in cohort.usable if not _is_done(s, out, space, runtime, notices)
        ]
        notices.stop_on_faults()
        if pending:
            out.mkdir(parents=True, exist_ok=True)
        cohort = cohort.updated(encode(cohort.only(pending), space.extractor, runtime).slides)
        for slide_id, file in cohort.features.items():
            slide = cohort.by_id[slide_id]
            header = slide.own_header(file)
            if not _stores_cells(slide, space):  # `predict --fine` may have left some in the cache
                header = replace(header, cells=None)
            if slide.tileset:
                header = replace(header, tiles_sha256=slide.tileset.sha256)
            file.copy(_path(out, slide_id), header)
    if not cohort.usable:
        raise PgcidlError(f"No slide could be extracted. {cohort.slides[0].error}")
    return Result(out=out, failed=cohort.failures)


def _path(out: Path, slide_id: str) -> Path:
    return out / (safe_name(slide_id) + FEATURE_SUFFIX)


def _stores_cells(slide: SlideInput, space: FeatureSpace) -> bool:
    assert slide.tileset and space.extractor
    return space.extractor.layout_for(slide.tileset) is not None


def _is_done(
    slide: SlideInput, out: Path, space: FeatureSpace, runtime: Runtime, notices: Notices
) -> bool:
    """Whether these very features are there. Any other file in their place is a fault."""
    path = _path(out, slide.slide_id)
    if not path.exists() or not slide.tileset:
        return False
    wanted = space.identity, space.tiling, slide.fingerprint(runtime.cache), slide.tileset.sha256
    fault = "is not from this slide with these settings"
    with suppress(SlideError):
        file = BagFile.own(path)
        header = file.header
        found = header.encoder, header.tiling, file.fingerprint, header.tiles_sha256
        if found == wanted and runtime.precision in ("auto", header.precision):
            if header.cells or not _stores_cells(slide, space):
                return True
            fault = "has no cells for fine maps"
    notices.fault(f"{path} exists, and {fault}. Choose another --out.")
    return False
