"""`pgcidl explore`."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

from pgcidl import formats
from pgcidl._atomic import write_bytes
from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._notices import Notices
from pgcidl._options import as_path, as_paths, command
from pgcidl.compute.runtime import Runtime, on_first_rank, running_on
from pgcidl.dataset.check import check, choose_space, encode, read_summaries
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.dataset.discover import discover
from pgcidl.dataset.survey import survey
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.dataset.tile_sample import TileSample
from pgcidl.features.space import FeatureSpace
from pgcidl.features.tissue_types import TissueTypes
from pgcidl.reporting.slide_files import pixels_of, thumbnail_jpeg
from pgcidl.reporting.tissue_types import write_explore_report
from pgcidl.reporting.type_gallery import write_gallery, write_type_map
from pgcidl.runs import layout
from pgcidl.runs.explored import Explored, ExploredSlide
from pgcidl.runs.resume import inputs_digest, lock_folder
from pgcidl.runs.slides import SlideOrigin, position_columns, write_origins, write_tiles
from pgcidl.runs.tissue_types import start_names, write_shares, write_vectors
from pgcidl.settings import ExploreSettings, OutcomeSettings
from pgcidl.workflows.results import Exploration

_STARTED_FILE = ".exploring"


@command(ExploreSettings)
@on_first_rank
def explore(settings: ExploreSettings) -> Exploration:
    """Find a cohort's tissue types, outliers and copies, without any label; write a report.

    The same call again only writes the report anew, with any names that the types have been given.

    Returns
    -------
    Exploration
        With `out`, `report` and `failed`, and each slide's `shares` of the types as a DataFrame.

    Examples
    --------
    >>> shares = pgcidl.explore("slides", out="explored").shares
    >>> shares.filter(like="type_").sum(axis=1).round(6).unique().tolist()
    [1.0]
    """
    out = as_path(settings.out)
    earlier = Explored.read(out)
    layout.refuse_other_files(out, is_ours=bool(earlier) or (out / _STARTED_FILE).is_file())
    notices = Notices()
    cohort = discover(settings, ColumnSpec.of(settings.table, OutcomeSettings()), notices)
    with running_on(settings.compute, as_paths(settings.inputs)) as runtime:
        cohort, space = choose_space(cohort, settings.encoder, settings.tiles, runtime, notices)
        cohort = check(cohort, space, runtime, notices)
        notices.stop_on_faults()
        inputs = inputs_digest(cohort, runtime.cache, space.identity.weights_sha256, False)
        digest = formats.digest(inputs, str(space))
        if earlier and earlier.digest != digest:
            raise PgcidlError(
                f"{out} holds the types of other slides or settings. Choose another --out; cached "
                "features are reused there."
            )
        if earlier:
            log.info(f"{out} already holds these types. Its report is written anew.")
        explored = earlier or _explored(cohort, space, digest, out, runtime, notices)
        write_explore_report(out, explored)
    return Exploration(out=out, report=out / layout.REPORT_FILE, failed=explored.failed)


def _explored(
    cohort: Cohort, space: FeatureSpace, digest: str, out: Path, runtime: Runtime, notices: Notices
) -> Explored:
    cohort = encode(cohort, space.extractor, runtime)
    if not cohort.usable:
        raise PgcidlError(f"No slide can be used. {cohort.slides[0].error}")
    summaries = read_summaries(cohort, runtime.memory)
    sample = TileSample.of(cohort.usable, runtime.memory)
    types = sample.tissue_types()
    if types is None:
        raise PgcidlError(
            "Tissue types need at least 40 tiles that differ, and several tiles of a slide. Add "
            "slides, or give features of tiles and not of whole slides."
        )
    lock_folder(out, runtime)
    (out / _STARTED_FILE).touch()
    slides = {}
    with progress("Mapping the types", len(cohort.usable)) as advance:
        for slide in cohort.usable:
            try:
                slides[slide.slide_id] = _write_slide(out, slide, types, runtime)
            except SlideError as error:
                cohort = cohort.updated([slide.failed(error)])
            advance(1)
    if not slides:
        raise PgcidlError(f"No slide can be used. {cohort.slides[0].error}")
    origins = {
        name: SlideOrigin.of(pixels_of(cohort.by_id[name], runtime.cache, "all"), {0: file})
        for name, file in cohort.features.items()
    }
    write_origins(out, None, origins, {})
    write_shares(out, {(name, s.patient_id, s.site): s.tiles for name, s in slides.items()})
    write_gallery(out, types, sample, runtime)
    start_names(out)
    explored = Explored(
        digest=digest,
        features=str(space),
        version=version("pgcidl"),
        slides=slides,
        failed=cohort.failures,
        survey=survey(cohort.usable, {name: summaries[name] for name in slides}, sample),
        notices=tuple(notices),
    )
    explored.write(out)  # last, because it marks the folder as whole
    (out / _STARTED_FILE).unlink()
    return explored


def _write_slide(
    out: Path, slide: SlideInput, types: TissueTypes, runtime: Runtime
) -> ExploredSlide:
    assert slide.features
    folder = layout.slide_folder(out, slide.slide_id)
    geometry = slide.features.header.geometry
    arrays = slide.features.read(runtime.memory)
    coords = arrays.coords
    typed = types.of(arrays.features)
    table = position_columns(coords, geometry) | {"tissue_type": typed.types}
    write_tiles(folder / layout.TILES_FILE, pd.DataFrame(table))
    if geometry and coords is not None:
        write_vectors(folder, typed.vectors)
        write_bytes(folder / layout.THUMBNAIL_FILE, thumbnail_jpeg(slide, slide.features, coords))
        write_type_map(folder, geometry, coords, typed.types)
    row = slide.row
    counts = np.bincount(typed.types - 1, minlength=types.count).tolist()
    return ExploredSlide(row.patient_id, row.site, row.label, geometry, counts)
