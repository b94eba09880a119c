"""From checked inputs to feature files."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from pgcidl._console import Advance, log, progress
from pgcidl.features.bags import BagFile
from pgcidl.features.extractor import Extractor
from pgcidl.slides.tileset import TileSet
from pgcidl.workflows._cases import Case, usable
from pgcidl.workflows._runtime import Runtime, succeeded


def feature_files(
    cases: Sequence[Case], extractor: Extractor | None, runtime: Runtime
) -> dict[str, BagFile]:
    """Each usable input's features by slide id. With no extractor, the inputs are the features."""
    if extractor is None:
        return {case.slide_id: case.bag for case in usable(cases) if case.bag}
    slides = [(case, case.tiled) for case in usable(cases) if case.tiled]
    cached = {}
    with progress("Searching the cache", len(slides)) as advance:
        for case, slide in slides:
            cached[case.slide_id] = extractor.cached(slide)
            advance(1)
    pending = [slide for case, slide in slides if not cached[case.slide_id]]
    tiles = sum(map(len, pending))
    log.info(
        f"Features in {extractor.precision}: {len(slides) - len(pending)} slides cached, "
        f"{len(pending)} to encode ({tiles:,} tiles)."
    )
    files = {}
    with progress("Encoding", tiles) as advance:
        if runtime.cluster:
            made = runtime.each(partial(_extract_one, extractor), pending, advance, len)
        else:
            made = extractor.extract(pending, runtime.worker, runtime.devices, advance)
        with closing(made):
            for case, _ in slides:
                with case.keeping_failure():
                    file = BagFile.own(cached[case.slide_id] or succeeded(next(made)))
                    files[case.slide_id], case.damaged_tiles = file, file.header.damaged_tiles
                    if case.damaged_tiles:
                        log.warning(f"{case.path.name}: {case.message}")
    return files


def _extract_one(extractor: Extractor, runtime: Runtime, slide: TileSet, _: Advance) -> Path:
    (outcome,) = extractor.extract([slide], runtime.worker, runtime.devices)
    return succeeded(outcome)
