"""From checked inputs to feature files."""

from collections.abc import Sequence

from pgcidl._console import log, progress
from pgcidl.features.bags import BagFile
from pgcidl.features.extractor import Extractor
from pgcidl.workflows._cases import Case, usable


def feature_files(cases: Sequence[Case], extractor: Extractor | None) -> dict[str, BagFile]:
    """Each usable input's features by slide id. With no extractor, the inputs are the features."""
    if extractor is None:
        return {case.slide_id: case.bag for case in usable(cases) if case.bag}
    slides = [(case, case.tiled) for case in usable(cases) if case.tiled]
    pending = []
    with progress("Searching the cache", len(slides)) as advance:
        for _, slide in slides:
            if not extractor.cached(slide):
                pending.append(slide)
            advance(1)
    tiles = sum(map(len, pending))
    log.info(
        f"Features: {len(slides) - len(pending)} slides cached, {len(pending)} to encode "
        f"({tiles:,} tiles)."
    )
    files = {}
    with progress("Encoding", tiles) as advance:
        for case, slide in slides:
            with case.keeping_failure():
                files[case.slide_id] = file = BagFile.own(extractor.features_of(slide, advance))
                case.damaged_tiles = file.header.damaged_tiles
                if case.damaged_tiles:
                    log.warning(f"{case.path.name}: {case.message}")
    return files
